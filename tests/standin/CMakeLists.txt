# The stand-in for a GPU under torch. `run` builds and loads it.

moegraph_find_python_package(torch torch_directory)
file(STRINGS ${torch_directory}/version.py torch_cuda REGEX "^cuda[: ]")
# It takes the place of torch's CUDA runtime, whose ABI changes with each major version.
if(NOT CUDAToolkit_VERSION_MAJOR EQUAL 13 OR NOT torch_cuda MATCHES "'13\\.")
  string(REGEX REPLACE ".*= *'?([^']*)'?" "\\1" torch_cuda "${torch_cuda}")
  set(obstacle "No stand-in for a GPU: it needs nvcc and torch both for CUDA 13, \
not ${CUDAToolkit_VERSION} and ${torch_cuda}")
  message(STATUS ${obstacle})
  add_custom_target(moegraph_standin
    COMMAND ${CMAKE_COMMAND} -E echo ${obstacle} COMMAND ${CMAKE_COMMAND} -E false VERBATIM)
  set(MOEGRAPH_STANDIN OFF CACHE INTERNAL "For the Makefile")
  return()
endif()
set(MOEGRAPH_STANDIN ON CACHE INTERNAL "For the Makefile")

# Preloaded ahead of CUDA's runtime and cuBLAS. It also answers to the driver's name, libcuda.so.1.
add_library(moegraph_standin_cuda SHARED EXCLUDE_FROM_ALL
  blas.cpp devices.cpp launches.cpp virtual_memory.cpp ${PROJECT_SOURCE_DIR}/runtime/format.cpp)
target_include_directories(moegraph_standin_cuda PUBLIC ../emulator)
target_link_libraries(moegraph_standin_cuda
  PRIVATE moegraph_emulator_core moegraph_flags fmt::fmt-header-only)
set_target_properties(moegraph_standin_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(moegraph_standin_operators MODULE EXCLUDE_FROM_ALL operators.cpp)
target_include_directories(moegraph_standin_operators SYSTEM PRIVATE
  ${torch_directory}/include ${CUDAToolkit_INCLUDE_DIRS})
target_link_directories(moegraph_standin_operators PRIVATE ${torch_directory}/lib)
target_link_libraries(moegraph_standin_operators PRIVATE
  moegraph_standin_cuda moegraph_flags c10 c10_cuda torch_cpu torch_cuda)
target_compile_options(moegraph_standin_operators PRIVATE -O1)
set_target_properties(moegraph_standin_operators PROPERTIES OUTPUT_NAME operators)

# moegraph._native from the product's own objects, but for the kernels, which are the emulated ones.
get_target_property(libraries moegraph_native LINK_LIBRARIES)
list(FILTER libraries EXCLUDE REGEX "::")
add_library(moegraph_standin_native MODULE EXCLUDE_FROM_ALL
  $<TARGET_OBJECTS:moegraph_native> $<TARGET_OBJECTS:moegraph_emulated_kernels>)
target_link_libraries(moegraph_standin_native PRIVATE
  moegraph_standin_cuda ${host_objects} ${libraries})
# Its libraries are loaded before it, and CMake warns of an rpath that holds torch's libgomp.
set_target_properties(moegraph_standin_native PROPERTIES
  OUTPUT_NAME _native PREFIX "" LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON)

add_custom_target(moegraph_standin DEPENDS moegraph_standin_operators moegraph_standin_native)
