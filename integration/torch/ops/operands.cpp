#include "ops/operands.h"

#include <algorithm>
#include <functional>
#include <map>

#include "moegraph/detail/checker.h"

namespace moegraph::python {
namespace {

// How often each step, in bytes, may be taken at most. Longest first.
using Steps = std::map<std::int64_t, std::int64_t, std::greater<>>;

// Whether the steps from `step` on, which reach `reach` in all, can add up to just `distance`.
bool can_cover(Steps::const_iterator step, Steps::const_iterator end, std::int64_t distance,
               std::int64_t reach) {
  if (step == end) return distance == 0;
  const auto [length, most] = *step;
  const std::int64_t rest = reach - length * most;
  for (std::int64_t taken = std::min(most, distance / length);
       taken >= 0 && distance - taken * length <= rest; --taken) {
    if (can_cover(std::next(step), end, distance - taken * length, rest)) return true;
  }
  return false;
}

// A walk up from a's first byte must meet a walk down from b's last. torch has no negative strides.
bool share_a_byte(const Operand& a, const Operand& b) {
  if (!a.extent.meets(b.extent) || a.view.device != b.view.device) return false;
  Steps steps;
  for (const TensorView* view : {&a.view, &b.view}) {
    const int bytes = size_of(view->dtype);
    steps[1] += bytes - 1;
    for (int axis = 0; axis < view->rank(); ++axis) {
      if (view->strides[axis] > 0) steps[view->strides[axis] * bytes] += view->shape[axis] - 1;
    }
  }
  const std::int64_t a_last = a.extent.high - 1, b_last = b.extent.high - 1;
  return can_cover(steps.begin(), steps.end(), b_last - a.extent.low,
                   a_last - a.extent.low + b_last - b.extent.low);
}

}  // namespace

void check_apart(std::string_view operation, std::span<const Operand> operands) {
  for (const Operand& written : operands) {
    if (written.use != Use::kWritten) continue;
    for (const Operand& other : operands) {
      if (&other == &written || !share_a_byte(written, other)) continue;
      detail::Checker(operation, Device::cpu())
          .fail("{} overlaps {}; expected memory of its own", written.name, other.name);
    }
  }
}

}  // namespace moegraph::python
