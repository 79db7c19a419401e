#pragma once

// Each runs a problem on a device, and expects what the reference gives.

#include "ops/routing_calls.h"
#include "ops/sampling_calls.h"

namespace moegraph::test {

// Against the reference within rounding, and on a GPU against the CPU bit for bit.
reference::Gated verify(Rig& rig, const GateProblem& problem);

void verify(Rig& rig, const AlignProblem& problem);

// filter_logits keeps the reference's prefix, sample draws from it, and both agree with the CPU.
Sampled verify(Rig& rig, const SampleProblem& problem);

// Random options of its own, and those that route shares with the gate.
AlignProblem alignment_for(Random& random, const GateProblem& gating);

// Route gives the bits of the CPU's gate, and the reference's alignment of them.
void verify_route(Rig& rig, const GateProblem& gating, const AlignProblem& aligning);

}  // namespace moegraph::test
