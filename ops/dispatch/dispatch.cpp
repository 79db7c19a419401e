#include "moegraph/dispatch.h"

#include "common/checks.h"
#include "common/submit.h"
#include "dispatch/params.h"

namespace moegraph {
namespace {

using detail::AnyStrided;
using detail::Axis;
using detail::Strided;

struct Sizes {
  Axis slots, rows, picks;
};

Sizes check_alignment(const detail::Checker& check, const Alignment& alignment) {
  check.input("alignment.sorted_ids", alignment.sorted_ids, detail::kInt32Type, {{"capacity"}});
  check.input("alignment.slots", alignment.slots, detail::kInt32Type, {{"T"}, {"k"}});
  check.in_range("k, the width of alignment.slots,", alignment.slots.shape[1], 1, kMaxPicks);
  return {{"capacity", alignment.sorted_ids.shape[0]},
          {"T", alignment.slots.shape[0]},
          {"k", alignment.slots.shape[1]}};
}

}  // namespace

void dispatch(const TensorView& x, const Alignment& alignment, const TensorView& out,
              Stream stream) {
  const detail::Checker check("dispatch", stream.device());
  const auto [slots, rows, picks] = check_alignment(check, alignment);
  check.input("x", x, {}, {rows, {"H"}});
  check.output("out", out, std::array{x.dtype}, {slots, {"H", x.shape[1]}});
  if (out.numel() == 0) return;
  detail::submit(
      detail::DispatchParams{.x = AnyStrided(x),
                             .out = AnyStrided(out),
                             .sorted_ids = Strided<const std::int32_t>(alignment.sorted_ids),
                             .slots = slots.size,
                             .pairs = rows.size * picks.size,
                             .width = x.shape[1],
                             .k = static_cast<int>(picks.size),
                             .element_bytes = size_of(x.dtype)},
      stream);
}

void combine(const TensorView& y, const Alignment& alignment, const TensorView& weights,
             const TensorView& out, Stream stream) {
  const detail::Checker check("combine", stream.device());
  const auto [slots, rows, picks] = check_alignment(check, alignment);
  check.input("y", y, detail::kActivationTypes, {slots, {"H"}});
  check.in_range("H, the width of y,", y.shape[1], 0, std::numeric_limits<int>::max());
  check.input("weights", weights, detail::kFloat32Type, {rows, picks});
  check.output("out", out, std::array{y.dtype}, {rows, {"H", y.shape[1]}});
  if (out.numel() == 0) return;
  detail::submit(detail::CombineParams{.y = AnyStrided(y),
                                       .out = AnyStrided(out),
                                       .slots = Strided<const std::int32_t>(alignment.slots),
                                       .weights = Strided<const float>(weights),
                                       .rows = rows.size,
                                       .y_rows = slots.size,
                                       .width = y.shape[1],
                                       .k = static_cast<int>(picks.size)},
                 stream);
}

}  // namespace moegraph
