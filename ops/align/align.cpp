#include "moegraph/align.h"

#include <limits>

#include "align/params.h"
#include "common/checks.h"
#include "common/submit.h"

namespace moegraph {
namespace detail {
namespace {

constexpr std::int64_t kMaxCapacity = std::numeric_limits<std::int32_t>::max();

std::int64_t check_capacity(const Checker& check, std::int64_t pairs, std::int64_t num_experts,
                            std::int64_t block_size, bool keep_dropped) {
  check.in_range("num_experts", num_experts, 1, kMaxExperts);
  check.in_range("block_size", block_size, 1, kMaxBlockSize);
  check.in_range("T * k, which the capacity of sorted_ids must hold,", pairs, 0, kMaxCapacity);
  const std::int64_t bins = std::min(num_experts + (keep_dropped ? 1 : 0), pairs);
  const std::int64_t capacity = (pairs + bins * (block_size - 1)) / block_size * block_size;
  check.in_range("the capacity of sorted_ids", capacity, 0, kMaxCapacity);
  return capacity;
}

}  // namespace

AlignParams check_align(const Checker& check, const TensorView& ids, std::int64_t num_experts,
                        std::int64_t block_size, const AlignOptions& options, const Alignment& out,
                        const TensorView& workspace) {
  check.input("ids", ids, kIdTypes, {{"T"}, {"k"}});
  const std::int64_t rows = ids.shape[0];
  const std::int64_t k = ids.shape[1];
  check.in_range("k, the number of ids in a row,", k, 1, kMaxPicks);
  const std::int64_t capacity =
      check_capacity(check, rows * k, num_experts, block_size, options.keep_dropped);
  const Axis experts{"E", num_experts};
  if (options.expert_map) check.input("expert_map", *options.expert_map, kIdTypes, {experts});
  if (options.keep_dropped && options.pad != Pad::kSkip) {
    check.fail("keep_dropped labels blocks -1, but pad is '{}'; expected pad='skip'",
               options.pad == Pad::kFirst ? "first" : "mirror");
  }
  if (options.dropped_first && !options.keep_dropped) {
    check.fail("dropped_first is set, but no dropped pair is listed; expected keep_dropped too");
  }
  const RowMask mask = check_padding(check, options.padding, rows);

  check.output("sorted_ids", out.sorted_ids, kInt32Type, {{"capacity", capacity, true}});
  check.output("block_experts", out.block_experts, kInt32Type,
               {{"blocks", capacity / block_size, true}});
  check.output("total", out.total, kInt32Type, {{"", options.dropped_first ? 2 : 1}});
  check.output("counts", out.counts, kInt32Type, {experts});
  check.output("offsets", out.offsets, kInt32Type, {{"E+1", num_experts + 1}});
  check.output("slots", out.slots, kInt32Type, {{"T", rows}, {"k", k}});
  check.output("invalid", out.invalid, kInt32Type, {{"", 1}});
  check.output("workspace", workspace, kInt32Type,
               {{"size", align_workspace_size(num_experts), true}});
  if (!workspace.is_contiguous()) {
    check.fail("workspace has strides {}; expected a contiguous one", to_string(workspace.strides));
  }

  const auto misaligned_words = -reinterpret_cast<std::uintptr_t>(workspace.data) % 16 / 4;
  using Ints = Strided<std::int32_t>;
  return {
      .rows = static_cast<int>(rows),
      .k = static_cast<int>(k),
      .experts = static_cast<int>(num_experts),
      .first_expert_bin = options.dropped_first ? 1 : 0,
      .dropped_bin = options.dropped_first ? 0 : static_cast<int>(num_experts),
      .keep_dropped = options.keep_dropped,
      .block_size = static_cast<int>(block_size),
      .unused_block = options.pad == Pad::kSkip ? -1 : 0,
      .chunk_counts = static_cast<std::int32_t*>(workspace.data) + misaligned_words,
      .slots = Ints(out.slots),
      .ids = AnyStrided(ids),
      .mask = mask,
      .expert_map = AnyStrided(options.expert_map),
      .sorted_size = out.sorted_ids.shape[0],
      .blocks_size = out.block_experts.shape[0],
      .sorted_ids = Ints(out.sorted_ids),
      .block_experts = Ints(out.block_experts),
      .total = Ints(out.total),
      .counts = Ints(out.counts),
      .offsets = Ints(out.offsets),
      .invalid = Ints(out.invalid),
  };
}

}  // namespace detail

std::int64_t align_capacity(std::int64_t pairs, std::int64_t num_experts, std::int64_t block_size,
                            bool keep_dropped) {
  return detail::check_capacity({"align", Device::cpu()}, pairs, num_experts, block_size,
                                keep_dropped);
}

std::int64_t align_workspace_size(std::int64_t num_experts) {
  detail::Checker("align", Device::cpu()).in_range("num_experts", num_experts, 1, kMaxExperts);
  const auto experts = static_cast<int>(num_experts);
  return std::int64_t{detail::max_align_chunks(experts)} * detail::align_columns(experts) +
         detail::kWorkspaceSlack;
}

void align(const TensorView& ids, std::int64_t num_experts, std::int64_t block_size,
           const AlignOptions& options, const Alignment& out, const TensorView& workspace,
           Stream stream) {
  const detail::Checker check("align", stream.device());
  detail::submit(detail::check_align(check, ids, num_experts, block_size, options, out, workspace),
                 stream);
}

}  // namespace moegraph
