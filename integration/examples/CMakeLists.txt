# A project of its own, as yours would be:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<where moegraph is installed> && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(decode_loop LANGUAGES CXX)

find_package(moegraph 0.1 REQUIRED)

add_executable(decode_loop decode_loop.cpp)
target_link_libraries(decode_loop PRIVATE moegraph::ops moegraph::capture)
