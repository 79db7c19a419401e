set(simd_sources simd/portable.cpp simd/row_kernels.cpp)
set(simd_options "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Below -O2, g++ leaves out vzeroupper, and the scalar code around these loops crawls.
  set(simd_options -O3 -mavx2 -mfma -mf16c -mbmi -mbmi2 -maes -mpclmul)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Highway declares its NEON functions with +crypto, though those used here need none of it.
  # Naming the architecture also rules out SVE, whose vectors cannot be members of an array.
  set(simd_options -O3 -march=armv8-a+crypto)
endif()
if(simd_options)
  # Else the speed of the short loops depends on where the linker happens to put them.
  list(APPEND simd_options -falign-loops=64)
  list(APPEND simd_sources simd/vectorized.cpp)
  set_source_files_properties(simd/vectorized.cpp PROPERTIES COMPILE_OPTIONS "${simd_options}")
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512_options ${simd_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  list(APPEND simd_sources simd/avx512.cpp)
  set_source_files_properties(simd/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512_options}")
endif()

moegraph_add_layer(ops
  SOURCES
    common/checks.cpp common/describe_plan.cpp common/tuning.cpp ${simd_sources}
    gate/gate.cpp gate/cpu.cpp
    align/align.cpp align/cpu.cpp
    route/route.cpp
    dispatch/dispatch.cpp dispatch/cpu.cpp
    experts/experts.cpp experts/cpu.cpp experts/multiplier.cpp
    sample/sample.cpp sample/cpu/sample.cpp sample/cpu/mass.cpp sample/cpu/select.cpp
    verify/verify.cpp
    history/history.cpp
    tally/tally.cpp
    host/attention.cpp host/small_operators.cpp
  CUDA_SOURCES
    gate/cuda.cu align/cuda.cu route/cuda.cu dispatch/cuda.cu experts/cuda.cu
    sample/cuda/sample.cu verify/cuda.cu history/cuda.cu tally/cuda.cu
  DEPENDS runtime)
target_include_directories(moegraph_ops_host SYSTEM PRIVATE ${MOEGRAPH_HIGHWAY_INCLUDE_DIR})
