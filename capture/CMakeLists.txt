moegraph_add_layer(capture
  SOURCES
    backend.cpp buckets.cpp call.cpp churn.cpp extent.cpp graph.cpp graph_table.cpp manager.cpp
    policy.cpp step_checks.cpp
    backends/arena.cpp backends/host.cpp backends/recycler.cpp backends/release.cpp
    backends/stream_backend.cpp
    staging/cpu.cpp staging/pad.cpp staging/stager.cpp staging/transfer.cpp
  CUDA_SOURCES backends/cuda.cu staging/cuda.cu
  DEPENDS runtime)
