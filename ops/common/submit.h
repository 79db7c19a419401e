#pragma once

#include "moegraph/detail/portable.h"
#include "moegraph/stream.h"

namespace moegraph::detail {

// Hands a checked call to the stream's device. Each Params has its overloads of the two paths.
template <class Params>
void submit(const Params& params, Stream stream) {
  if (!stream.device().is_cuda()) {
    stream.host().submit(
        [params, &threads = stream.host().threads()] { run_on_cpu(params, threads); });
  } else if constexpr (kWithCuda) {
    run_on_gpu(params, stream);
  }
}

}  // namespace moegraph::detail
