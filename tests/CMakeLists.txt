# The same test objects link into several programs: moegraph_tests, on the CPU and a real GPU, and
# those in which the emulator stands in for nvcc and the CUDA runtime.

set(layers runtime ops capture)
set(test_sources
  capture/breaks_test.cpp
  capture/failures_test.cpp
  capture/manager_test.cpp
  capture/operating_test.cpp
  capture/safety_test.cpp
  capture/serving_test.cpp
  capture/staging_test.cpp
  ops/adjusted_test.cpp
  ops/align_test.cpp
  ops/cases_test.cpp
  ops/close_calls_test.cpp
  ops/cpu_variants_test.cpp
  ops/dispatch_test.cpp
  ops/experts_test.cpp
  ops/gate_test.cpp
  ops/math_test.cpp
  ops/plans_test.cpp
  ops/random_test.cpp
  ops/route_test.cpp
  ops/routing_refusals_test.cpp
  ops/row_kernels_test.cpp
  ops/sample_distribution_test.cpp
  ops/sample_test.cpp
  ops/sampling_refusals_test.cpp
  ops/speculation_test.cpp
  ops/tally_test.cpp
  ops/thresholds_test.cpp
  ops/wide_offsets_test.cpp
  runtime/checker_test.cpp
  runtime/float16_test.cpp
  runtime/team_threads_test.cpp
  runtime/tensor_test.cpp
)
set(helper_sources
  ops/adjusted_calls.cpp
  ops/case_file.cpp
  ops/experts_calls.cpp
  ops/random_cases.cpp
  ops/routing_calls.cpp
  ops/sampling_calls.cpp
  ops/stage.cpp
  ops/verify.cpp
  ops/widths/widths.cpp
  reference/align.cpp
  reference/experts.cpp
  reference/gate.cpp
  reference/penalties.cpp
  reference/sample.cpp
  reference/values.cpp
  support/backend_test.cpp
  support/rig.cpp
)
set(test_cuda_sources
  capture/add.cu
  ops/quick_functions_test.cu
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

add_library(moegraph_test_helpers OBJECT ${helper_sources})
add_library(moegraph_test_objects OBJECT ${test_sources})
foreach(objects moegraph_test_helpers moegraph_test_objects)
  target_link_libraries(${objects}
    PUBLIC moegraph_test_settings fmt::fmt-header-only
    PRIVATE ${host_objects} nlohmann_json::nlohmann_json)
  target_compile_definitions(${objects} PRIVATE MOEGRAPH_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
endforeach()

# Optimising GoogleTest's templates any further takes longer than the tests do.
target_compile_options(moegraph_test_objects PRIVATE $<$<CONFIG:Release>:-O1>)

# The product's vector loops again, at the widths that it does not have on x86.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  get_directory_property(avx2 DIRECTORY ../ops DEFINITION simd_options)
  get_directory_property(avx512 DIRECTORY ../ops DEFINITION avx512_options)
  set_source_files_properties(ops/widths/four_lanes.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(ops/widths/sixteen_lanes.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  target_sources(moegraph_test_helpers PRIVATE
    ops/widths/four_lanes.cpp ops/widths/sixteen_lanes.cpp)
  target_include_directories(moegraph_test_helpers SYSTEM PRIVATE ${MOEGRAPH_HIGHWAY_INCLUDE_DIR})
endif()

# FILTER lists GoogleTest patterns. Of an inline function, the first object's copy is linked, so
# LINK comes first: its copy may be the one that a sanitizer watches.
function(moegraph_add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 program "" "" "SOURCES;LINK;FILTER")
  add_executable(${name} ${program_SOURCES})
  target_link_libraries(${name} PRIVATE ${program_LINK} moegraph_test_objects moegraph_test_helpers)
  list(JOIN program_FILTER ":" filter)
  add_test(NAME ${name} COMMAND ${name} --gtest_filter=$<IF:$<BOOL:${filter}>,${filter},*>)
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "Running 0 tests; 0 tests from")
endfunction()

moegraph_add_test_program(moegraph_tests
  SOURCES capture/heap_test.cpp soak/heap.cpp support/real_backends.cpp LINK ${libraries})

if(MOEGRAPH_CUDA)
  target_sources(moegraph_tests PRIVATE ${test_cuda_sources})

  # The emulator needs the toolkit's headers.
  add_subdirectory(emulator)
  moegraph_add_test_program(moegraph_tests_emulated
    LINK moegraph_emulated_kernels moegraph_emulated_support moegraph_emulated_tests
      ${host_objects})

  moegraph_add_test_program(moegraph_tests_asan
    LINK moegraph_asan_kernels ${host_objects}
    FILTER EmulatorDeathTest.* Plans.* RandomCases.* Dispatch.* Experts.* Staging.*
      Speculation.Wild* Tallies.*)
  moegraph_add_test_program(moegraph_tests_tsan
    LINK moegraph_tsan_kernels ${host_objects}
    FILTER EmulatorDeathTest.* Plans.* Dispatch.GathersElements* Dispatch.Wild* Staging.*_sm90
      Experts.Wild*_sm90 Experts.ARow*_sm90 Speculation.Wild*_sm90 Tallies.*_sm90)
  # Each takes another schedule. ThreadSanitizer cannot see the barriers of OpenMP.
  set_tests_properties(moegraph_tests_asan PROPERTIES ENVIRONMENT MOEGRAPH_EMULATOR_SEED=1)
  set_tests_properties(moegraph_tests_tsan PROPERTIES
    ENVIRONMENT "MOEGRAPH_EMULATOR_SEED=2;OMP_THREAD_LIMIT=1")

  # The programs above link the host code as it ships, where ThreadSanitizer sees no access.
  add_executable(moegraph_team_tsan runtime/team_threads_test.cpp ../runtime/team_threads.cpp)
  target_link_libraries(moegraph_team_tsan PRIVATE moegraph_test_settings)
  target_include_directories(moegraph_team_tsan PRIVATE ../runtime/include)
  target_compile_options(moegraph_team_tsan PRIVATE -O1 -g1 -fsanitize=thread)
  target_link_options(moegraph_team_tsan PRIVATE -fsanitize=thread)
  add_test(NAME moegraph_team_tsan COMMAND moegraph_team_tsan)

  add_executable(moegraph_soak EXCLUDE_FROM_ALL
    soak/growth_soak.cpp soak/heap.cpp soak/large_soak.cpp soak/random_soak.cpp)
  target_link_libraries(moegraph_soak PRIVATE
    moegraph_emulated_kernels moegraph_emulated_support moegraph_test_helpers ${host_objects})

  if(MOEGRAPH_PYTHON)
    add_subdirectory(standin)
  endif()
endif()

add_subdirectory(package)
