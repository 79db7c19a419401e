# The same test objects link into two programs: moegraph_tests, on the CPU and a real GPU, and
# moegraph_tests_emulated, in which the emulator stands in for nvcc and the CUDA runtime.

set(layers runtime ops capture)
set(test_sources
  capture/breaks_test.cpp
  capture/failures_test.cpp
  capture/manager_test.cpp
  capture/staging_test.cpp
  ops/align_test.cpp
  ops/case_file.cpp
  ops/cases_test.cpp
  ops/cpu_variants_test.cpp
  ops/dispatch_test.cpp
  ops/gate_test.cpp
  ops/math_test.cpp
  ops/route_test.cpp
  ops/routing_calls.cpp
  ops/routing_refusals_test.cpp
  ops/sample_distribution_test.cpp
  ops/sample_test.cpp
  ops/sampling_calls.cpp
  ops/sampling_refusals_test.cpp
  ops/stage.cpp
  ops/wide_offsets_test.cpp
  reference/align.cpp
  reference/gate.cpp
  reference/sample.cpp
  reference/values.cpp
  runtime/checker_test.cpp
  runtime/float16_test.cpp
  runtime/tensor_test.cpp
  support/backend_test.cpp
  support/rig.cpp
)
set(test_cuda_sources
  capture/add.cu
  runtime/simt_test.cu
  support/cuda_calls.cu
)

add_library(moegraph_test_settings INTERFACE)
target_include_directories(moegraph_test_settings INTERFACE .)
target_link_libraries(moegraph_test_settings INTERFACE moegraph_flags GTest::gmock_main)
foreach(layer ${layers})
  list(APPEND host_objects moegraph_${layer}_host)
  list(APPEND libraries moegraph::${layer})
  target_include_directories(moegraph_test_settings INTERFACE ${PROJECT_SOURCE_DIR}/${layer})
endforeach()

add_library(moegraph_test_objects OBJECT ${test_sources})
target_link_libraries(moegraph_test_objects
  PUBLIC moegraph_test_settings fmt::fmt-header-only
  PRIVATE ${host_objects} nlohmann_json::nlohmann_json)
target_compile_definitions(moegraph_test_objects PRIVATE
  MOEGRAPH_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")

function(moegraph_add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE moegraph_test_objects)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "Running 0 tests; 0 tests from")
endfunction()

moegraph_add_test_program(moegraph_tests support/real_backends.cpp)
target_link_libraries(moegraph_tests PRIVATE ${libraries})

if(MOEGRAPH_CUDA)
  target_sources(moegraph_tests PRIVATE ${test_cuda_sources})

  # The emulator needs the toolkit's headers.
  add_subdirectory(emulator)
  moegraph_add_test_program(moegraph_tests_emulated support/emulated_backends.cpp)
  target_link_libraries(moegraph_tests_emulated PRIVATE moegraph_emulated_kernels ${host_objects})
endif()
