find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_path(MOEGRAPH_HIGHWAY_INCLUDE_DIR hwy/highway.h REQUIRED)
