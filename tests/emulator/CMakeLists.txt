# Stands in for the CUDA runtime library. Whatever links it gets its cuda_runtime.h.
add_library(moegraph_emulator STATIC
  api_device.cpp api_memory.cpp api_stream.cpp fault.cpp guarded_memory.cpp machine.cpp
  scheduler.cpp)
target_include_directories(moegraph_emulator BEFORE PUBLIC include)
target_link_libraries(moegraph_emulator
  PUBLIC ${CMAKE_DL_LIBS} moegraph_runtime_host
  PRIVATE moegraph_flags Boost::context fmt::fmt-header-only)
# The scheduler is the inner loop of every emulated test, whatever the build type.
target_compile_options(moegraph_emulator PRIVATE -O2)

# Every .cu file once more, as C++. A source's language holds for one directory, hence this one.
set(kernels ${test_cuda_sources})
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/tests/)
list(APPEND kernels kernel_checks_test.cu runtime_rules_test.cu)
foreach(host ${host_objects})
  get_property(layer_kernels TARGET ${host} PROPERTY MOEGRAPH_CUDA_SOURCES)
  list(APPEND kernels ${layer_kernels})
endforeach()
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

add_library(moegraph_emulated_kernels OBJECT ${kernels})
target_link_libraries(moegraph_emulated_kernels
  PUBLIC moegraph_emulator
  PRIVATE moegraph_test_settings ${host_objects})
# x86 forgives a misaligned access and a GPU does not, so the compiler adds that check.
target_compile_options(moegraph_emulated_kernels PRIVATE
  -fno-strict-aliasing -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
