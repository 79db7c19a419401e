#include "ops/operands.h"

#include <algorithm>
#include <functional>
#include <map>

#include "moegraph/detail/checker.h"

namespace moegraph::python {
namespace {

constexpr int kUsualOperands = 6;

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

}  // namespace

// torch has no negative strides.
void Operands::add(std::string_view name, const TensorView& view, Use use) {
  if (view.data == nullptr || view.numel() == 0) return;
  std::int64_t elements = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    elements += view.strides[axis] * (view.shape[axis] - 1);
  }
  const auto first = reinterpret_cast<std::intptr_t>(view.data);
  if (operands_.empty()) operands_.reserve(kUsualOperands);
  operands_.push_back({name, view, use, first, first + elements * size_of(view.dtype) - 1});
}

void Operands::check_apart(std::string_view operation) const {
  for (const Operand& written : operands_) {
    if (written.use != Use::kWritten) continue;
    for (const Operand& other : operands_) {
      if (&other == &written || !share_a_byte(written, other)) continue;
      detail::Checker(operation, Device::cpu())
          .fail("{} overlaps {}; expected memory of its own", written.name, other.name);
    }
  }
}

// A walk up from a's first byte must meet a walk down from b's last.
bool Operands::share_a_byte(const Operand& a, const Operand& b) {
  if (a.last_byte < b.first_byte || b.last_byte < a.first_byte || a.view.device != b.view.device) {
    return false;
  }
  Steps steps;
  for (const TensorView* view : {&a.view, &b.view}) {
    const int bytes = size_of(view->dtype);
    steps[1] += bytes - 1;
    for (int axis = 0; axis < view->rank(); ++axis) {
      if (view->strides[axis] > 0) steps[view->strides[axis] * bytes] += view->shape[axis] - 1;
    }
  }
  return can_cover(steps.begin(), steps.end(), b.last_byte - a.first_byte,
                   a.last_byte - a.first_byte + b.last_byte - b.first_byte);
}

}  // namespace moegraph::python
