#pragma once

#include "align/params.h"
#include "gate/params.h"

namespace moegraph::detail {

struct RouteParams {
  GateParams gate;
  AlignParams align;  // reads the ids that the gate writes
};

inline void run_on_cpu(const RouteParams& params, const Threads& threads) {
  run_on_cpu(params.gate, threads);
  run_on_cpu(params.align, threads);
}

void run_on_gpu(const RouteParams& params, Stream stream);

}  // namespace moegraph::detail
