#pragma once

#if MOEGRAPH_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace moegraph::detail {

// A range on a profiler's timeline. It costs a few nanoseconds when none is attached.
class NvtxRange {
 public:
#if MOEGRAPH_WITH_CUDA
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  ~NvtxRange() { nvtxRangePop(); }
#else
  explicit NvtxRange(const char* /*name*/) {}
#endif
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
};

}  // namespace moegraph::detail
