set(simd_sources simd/portable.cpp simd/row_kernels.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND simd_sources simd/avx2.cpp)
  # Below -O2, g++ leaves out vzeroupper, and the scalar code around these loops crawls.
  set_source_files_properties(simd/avx2.cpp PROPERTIES COMPILE_OPTIONS
    "-O3;-mavx2;-mfma;-mf16c;-mbmi;-mbmi2;-maes;-mpclmul")
  # Highway's assertions call into its library, which is not linked.
  set_source_files_properties(simd/avx2.cpp PROPERTIES COMPILE_DEFINITIONS HWY_IS_DEBUG_BUILD=0)
endif()

moegraph_add_layer(ops
  SOURCES
    common/checks.cpp common/describe_plan.cpp common/tuning.cpp ${simd_sources}
    gate/gate.cpp gate/cpu.cpp
    align/align.cpp align/cpu.cpp
    route/route.cpp
    dispatch/dispatch.cpp dispatch/cpu.cpp
    sample/sample.cpp sample/cpu/sample.cpp sample/cpu/mass.cpp sample/cpu/select.cpp
    history/history.cpp
    tally/tally.cpp
  CUDA_SOURCES
    gate/cuda.cu align/cuda.cu route/cuda.cu dispatch/cuda.cu sample/cuda/sample.cu
    history/cuda.cu tally/cuda.cu
  DEPENDS runtime)
target_include_directories(moegraph_ops_host SYSTEM PRIVATE ${MOEGRAPH_HIGHWAY_INCLUDE_DIR})
