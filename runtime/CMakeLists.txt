moegraph_add_layer(runtime
  SOURCES checker.cpp device.cpp dtype.cpp format.cpp memory.cpp openmp_threads.cpp
    team_threads.cpp tensor.cpp
  CUDA_SOURCES device_guard.cu gpu.cu gpu_support.cu)
target_link_libraries(moegraph_runtime_host PRIVATE OpenMP::OpenMP_CXX)
target_link_libraries(moegraph_runtime PRIVATE OpenMP::OpenMP_CXX)
