# CUDA's runtime and the scheduler of kernels, for the C++ tests and for the stand-in.
add_library(moegraph_emulator_core OBJECT
  address_space.cpp api_device.cpp api_event.cpp api_graph.cpp api_memory.cpp api_stream.cpp
  approximate.cpp fault.cpp guarded_memory.cpp launch.cpp machine.cpp scheduler.cpp work.cpp)
target_include_directories(moegraph_emulator_core BEFORE PUBLIC include)
target_link_libraries(moegraph_emulator_core
  PUBLIC ${CMAKE_DL_LIBS} moegraph_runtime_host
  PRIVATE moegraph_flags Boost::context fmt::fmt-header-only)
# The scheduler is the inner loop of every emulated test, whatever the build type.
target_compile_options(moegraph_emulator_core PRIVATE -O2)

# Takes the place of the CUDA runtime library. Whatever links it gets its cuda_runtime.h.
add_library(moegraph_emulator STATIC standalone.cpp)
target_link_libraries(moegraph_emulator PUBLIC moegraph_emulator_core PRIVATE moegraph_flags)
# The product looks the driver's functions up by name.
target_link_options(moegraph_emulator INTERFACE LINKER:--export-dynamic-symbol=cu[A-Z]*)

# Builds .cu files as C++. A source's language holds for one directory, hence this one.
function(moegraph_emulate name)
  add_library(${name} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_link_libraries(${name}
    PUBLIC moegraph_emulator
    PRIVATE moegraph_test_settings ${host_objects})
  target_compile_options(${name} PRIVATE -fno-strict-aliasing)
endfunction()

foreach(host ${host_objects})
  get_property(layer_kernels TARGET ${host} PROPERTY MOEGRAPH_CUDA_SOURCES)
  list(APPEND kernels ${layer_kernels})
endforeach()
set(support ../support/cuda_calls.cu ../support/emulated_backends.cpp)
list(TRANSFORM test_cuda_sources PREPEND ../)
list(REMOVE_ITEM test_cuda_sources ${support})

moegraph_emulate(moegraph_emulated_kernels ${kernels})
moegraph_emulate(moegraph_emulated_support ${support})
moegraph_emulate(moegraph_emulated_tests
  ${test_cuda_sources} ../runtime/gpu_support_test.cu
  counts_test.cpp kernel_checks_test.cu runtime_rules_test.cu)
target_link_libraries(moegraph_emulated_tests PRIVATE fmt::fmt-header-only)
target_compile_options(moegraph_emulated_tests PRIVATE $<$<CONFIG:Release>:-O1>)
# x86 forgives a misaligned access and a GPU does not, so the compiler adds that check.
foreach(objects moegraph_emulated_kernels moegraph_emulated_tests)
  target_compile_options(${objects} PRIVATE
    -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
endforeach()

function(moegraph_emulate_sanitized name checks broken_kernels)
  moegraph_emulate(${name} ${kernels} ${support} ../capture/add.cu ${broken_kernels})
  target_compile_options(${name} PRIVATE -O1 -g1 -fsanitize=${checks} -fno-sanitize-recover=all)
  target_link_options(${name} INTERFACE -fsanitize=${checks})
endfunction()

moegraph_emulate_sanitized(moegraph_asan_kernels address,undefined,float-cast-overflow
  address_sanitizer_test.cu)
moegraph_emulate_sanitized(moegraph_tsan_kernels thread thread_sanitizer_test.cu)
