#include "moegraph/dispatch.h"
#include "ops/refusals.h"
#include "ops/routing_calls.h"

namespace moegraph::test {
namespace {

// All calls here have T = 3, E = 8, k = 2 and blocks of 4, so a capacity of 24.
GateProblem valid_gating() { return {{.experts = 8, .k = 2}, Floats(24)}; }
AlignProblem valid_alignment() { return {{.experts = 8, .k = 2, .block_size = 4}, Ints(6)}; }

std::vector<Refusal<GateCall>> gate_refusals() {
  using Call = GateCall;
  return {
      {[](Call& c) { c.logits.dtype = DType::kInt32; }, {"logits", "int32", "bfloat16"}},
      {[](Call& c) { c.logits = c.stage.floats(Floats(8), {8}); }, {"logits", "[8]"}},
      {[](Call& c) { c.logits.shape[1] = 4097; }, {"4097", "4096"}},
      {[](Call& c) { c.logits.shape[1] = 0; }, {"logits", "0"}},
      {[](Call& c) { c.logits.data = nullptr; }, {"logits"}},
      {[](Call& c) { move_elsewhere(c.logits); }, {"logits", "cpu", "cuda"}},
      {[](Call& c) { c.k = 0; }, {"k is 0"}},
      {[](Call& c) { c.k = 9; }, {"k is 9", "8"}},
      {[](Call& c) { c.k = 65, c.logits.shape[1] = 100; }, {"k is 65", "64"}},
      {[](Call& c) { c.options.scale = kNaN; }, {"scale", "nan"}},
      {[](Call& c) { c.options.scale = kInf; }, {"scale", "inf"}},
      {[](Call& c) { c.options.scale = -0x1p64F; }, {"scale"}},
      {[](Call& c) { c.options.bias = c.stage.floats(Floats(7), {7}); }, {"bias", "[7]", "8"}},
      {[](Call& c) { c.options.bias = c.stage.ints(Ints(8), {8}); }, {"bias", "int32"}},
      {[](Call& c) { c.options.shared_experts = -1; }, {"shared_experts is -1"}},
      {[](Call& c) { c.options.shared_experts = 63; }, {"shared_experts is 63", "62"}},
      {[](Call& c) { c.options.shared_experts = 1; }, {"ids", "[3, 2]", "k+shared_experts"}},
      {[](Call& c) { c.options.shared_weight = kNaN; }, {"shared_weight", "nan"}},
      {[](Call& c) {
         const auto zeros = [&](int size) {
           return c.stage.ints(Ints(size), {size}, DType::kInt64);
         };
         c.options.totals = {zeros(4), zeros(7), zeros(1)};
       },
       {"totals.picks", "[7]", "E=8"}},
      {[](Call& c) { c.options.groups = 0; }, {"groups", "0"}},
      {[](Call& c) { c.options.groups = 3; }, {"groups", "3", "8"}},
      {[](Call& c) { c.options.top_groups = 0; }, {"top_groups", "0"}},
      {[](Call& c) { c.options.top_groups = 2; }, {"top_groups", "2"}},
      {[](Call& c) { c.options = {.groups = 8, .top_groups = 4}; }, {"top2"}},
      {[](Call& c) { c.options = {.groups = 8, .top_groups = 1, .group_score = GroupScore::kMax}; },
       {"top_groups"}},
      {[](Call& c) { c.options.forced_ids = c.stage.ints(Ints(3), {3, 1}); },
       {"forced_ids", "[3, 1]"}},
      {[](Call& c) { c.options.forced_ids = c.out.weights; }, {"forced_ids", "float32"}},
      {[](Call& c) { c.options.padding.num_valid = c.stage.ints({1, 1}, {2}); }, {"num_valid"}},
      {[](Call& c) { c.options.padding.num_valid = c.stage.ints({1}, {1}, DType::kInt64); },
       {"num_valid", "int64", "int32"}},
      {[](Call& c) { c.options.padding.is_padding = c.out.status; }, {"is_padding", "bool"}},
      {[](Call& c) { c.options.padding = c.stage.padding({.is_padding = {0, 0}}); },
       {"is_padding", "[2]"}},
      {[](Call& c) { c.options.pad = Pad::kSkip, c.out.ids.dtype = DType::kUInt32; },
       {"skip", "uint32"}},
      {[](Call& c) { c.out.ids.dtype = DType::kInt16; }, {"ids", "int16", "int64"}},
      {[](Call& c) { c.out.ids.shape[0] = 2; }, {"ids", "[2, 2]"}},
      {[](Call& c) { c.out.ids.strides[0] = 1; }, {"ids", "overlap"}},
      {[](Call& c) { c.out.weights.dtype = DType::kFloat16; }, {"weights", "float16"}},
      {[](Call& c) { c.out.weights.shape[1] = 1; }, {"weights", "[3, 1]"}},
      {[](Call& c) { c.out.status.shape[0] = 2; }, {"status", "[2]"}},
      {[](Call& c) { move_elsewhere(c.out.status); }, {"status", "cpu", "cuda"}},
  };
}

// Those that route shares.
std::vector<Refusal<AlignCall>> alignment_refusals() {
  using Call = AlignCall;
  return {
      {[](Call& c) { c.options.dropped_first = true; }, {"dropped_first", "keep_dropped"}},
      {[](Call& c) { c.block_size = 0; }, {"block_size", "0"}},
      {[](Call& c) { c.block_size = 1025; }, {"block_size", "1025", "1024"}},
      {[](Call& c) { c.options.keep_dropped = true; }, {"keep_dropped", "skip"}},
      {[](Call& c) { c.options.expert_map = c.stage.ints(Ints(7), {7}); }, {"expert_map", "[7]"}},
      {[](Call& c) { c.options.expert_map = c.stage.floats(Floats(8), {8}); },
       {"expert_map", "float32"}},
      {[](Call& c) { c.out.sorted_ids.shape[0] = 23; }, {"sorted_ids", "[23]", "24"}},
      {[](Call& c) { c.out.sorted_ids.dtype = DType::kUInt32; }, {"sorted_ids", "uint32"}},
      {[](Call& c) { c.out.block_experts.shape[0] = 5; }, {"block_experts", "[5]", "6"}},
      {[](Call& c) { c.out.total.shape[0] = 0; }, {"total", "[0]"}},
      {[](Call& c) { c.out.counts.shape[0] = 7; }, {"counts", "[7]"}},
      {[](Call& c) { c.out.offsets.shape[0] = 8; }, {"offsets", "[8]", "9"}},
      {[](Call& c) { c.out.slots.shape[1] = 1; }, {"slots", "[3, 1]"}},
      {[](Call& c) { move_elsewhere(c.out.invalid); }, {"invalid", "cpu", "cuda"}},
      {[](Call& c) { --c.workspace.shape[0]; }, {"workspace"}},
      {[](Call& c) { c.workspace.strides[0] = 2; }, {"workspace"}},
      {[](Call& c) { c.workspace.dtype = DType::kUInt8; }, {"workspace", "uint8"}},
  };
}

struct RouteCall {
  RouteCall(Rig& rig, const GateProblem& problem)
      : gating(rig, problem), aligning(rig, valid_alignment()) {}
  void launch() const { launch_route(gating, aligning); }

  GateCall gating;
  AlignCall aligning;
  Stage& stage = gating.stage;  // the gate goes first, so it must wait for the alignment's checks
};

struct MoveCall {
  MoveCall(Rig& rig, bool combines)
      : stage(rig, Layout::kContiguous),
        in(combines ? stage.floats(Floats(120), {24, 5}) : stage.floats(Floats(15), {3, 5})),
        alignment{.sorted_ids = stage.ints(Ints(24), {24}), .slots = stage.ints(Ints(6), {3, 2})},
        weights(stage.floats(Floats(6), {3, 2})),
        out(stage.output(DType::kFloat32, {combines ? 3 : 24, 5})),
        is_combine(combines) {}

  void launch() const {
    if (is_combine) return combine(in, alignment, weights, out, stage.stream());
    dispatch(in, alignment, out, stage.stream());
  }

  Stage stage;
  TensorView in;
  Alignment alignment;
  TensorView weights;
  TensorView out;
  bool is_combine;
};

class RoutingRefusals : public BackendTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(RoutingRefusals);

TEST_P(RoutingRefusals, Gate) { expect_refusals(*this, "gate", valid_gating(), gate_refusals()); }

TEST_P(RoutingRefusals, Align) {
  using Call = AlignCall;
  expect_refusals(*this, "align", valid_alignment(), alignment_refusals());
  expect_refusals<Call>(
      *this, "align", valid_alignment(),
      {{[](Call& c) { c.ids.dtype = DType::kInt16; }, {"ids", "int16", "int64"}},
       {[](Call& c) { c.ids = c.out.total; }, {"ids", "[1]"}},
       {[](Call& c) { c.ids.shape[1] = 65; }, {"65", "64"}},
       {[](Call& c) { c.ids.shape[0] = 1 << 30; }, {"capacity"}},
       {[](Call& c) { move_elsewhere(c.ids); }, {"ids", "cpu", "cuda"}},
       {[](Call& c) { c.experts = 0; }, {"num_experts", "0"}},
       {[](Call& c) { c.experts = 4097; }, {"num_experts", "4097", "4096"}},
       {[](Call& c) { c.options.padding.num_valid = c.out.counts; }, {"num_valid", "[8]"}}});
}

TEST_P(RoutingRefusals, Route) {
  std::vector<Refusal<RouteCall>> refusals;
  for (const auto& refusal : gate_refusals()) {
    refusals.push_back({[=](RouteCall& c) { refusal.spoil(c.gating); }, refusal.parts});
  }
  for (const auto& refusal : alignment_refusals()) {
    refusals.push_back({[=](RouteCall& c) { refusal.spoil(c.aligning); }, refusal.parts});
  }
  expect_refusals(*this, "route", valid_gating(), refusals);
}

TEST_P(RoutingRefusals, DispatchAndCombine) {
  using Call = MoveCall;
  std::vector<Refusal<Call>> refusals{
      {[](Call& c) { c.in.shape[0] = 2; }, {"[2, 5]"}},
      {[](Call& c) { move_elsewhere(c.in); }, {"cpu", "cuda"}},
      {[](Call& c) { c.alignment.sorted_ids.dtype = DType::kInt16; }, {"sorted_ids", "int16"}},
      {[](Call& c) { c.alignment.slots = c.alignment.sorted_ids; }, {"slots", "[24]"}},
      {[](Call& c) { c.out.shape[0] = 1; }, {"out", "[1, 5]"}},
      {[](Call& c) { c.out.shape[1] = 4; }, {"out", "4]"}},
      {[](Call& c) { c.out.strides[0] = 0; }, {"out", "overlap"}},
      {[](Call& c) { c.out.dtype = DType::kFloat16; }, {"out", "float16", "float32"}}};
  expect_refusals(*this, "dispatch", false, refusals);
  refusals.push_back({[](Call& c) { c.in.dtype = c.out.dtype = DType::kInt32; }, {"y", "int32"}});
  refusals.push_back({[](Call& c) { c.weights.dtype = DType::kFloat16; }, {"weights", "float16"}});
  refusals.push_back({[](Call& c) { c.weights.shape[1] = 1; }, {"weights", "[3, 1]"}});
  expect_refusals(*this, "combine", true, refusals);
}

}  // namespace
}  // namespace moegraph::test
