#include "moegraph/detail/checker.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "moegraph/detail/format.h"
#include "moegraph/detail/portable.h"

namespace moegraph::detail {
namespace {

std::string describe(Checker::DTypes dtypes) {
  std::string text;
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    if (i > 0) text += i + 1 == dtypes.size() ? " or " : ", ";
    text += name_of(dtypes[i]);
  }
  return text;
}

std::string describe(std::initializer_list<Axis> axes) {
  std::vector<std::string> parts;
  for (const Axis& axis : axes) {
    if (axis.size == Axis::kAny || axis.name.empty()) {
      parts.push_back(axis.name.empty() ? std::to_string(axis.size) : std::string(axis.name));
    } else {
      parts.push_back(formatted("{}{}{}", axis.name, axis.or_more ? ">=" : "=", axis.size));
    }
  }
  return formatted("[{}]", fmt::join(parts, ", "));
}

bool fits(const Dims& shape, std::initializer_list<Axis> axes) {
  return std::ranges::equal(shape, axes, [](std::int64_t size, const Axis& axis) {
    return axis.size == Axis::kAny || size == axis.size || (axis.or_more && size > axis.size);
  });
}

// True unless each axis steps over all that the narrower axes span.
bool may_overlap_itself(const TensorView& tensor) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] <= 1) continue;
    const std::int64_t step = std::abs(tensor.strides[axis]);
    std::int64_t span = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      const std::int64_t other_step = std::abs(tensor.strides[other]);
      if (other != axis && other_step <= step) span += other_step * (tensor.shape[other] - 1);
    }
    if (step <= span) return true;
  }
  return false;
}

}  // namespace

Checker::Checker(std::string_view operation, Device device)
    : operation_(operation), device_(device) {
  if (device.is_cuda() && !kWithCuda) {
    fail("the device is {}, but this build has the CPU path alone; build again with nvcc on PATH",
         to_string(device));
  }
}

void Checker::in_range(std::string_view name, std::int64_t value, std::int64_t low,
                       std::int64_t high) const {
  if (value < low || value > high) fail("{} is {}; expected {} to {}", name, value, low, high);
}

void Checker::on_device(std::string_view name, const TensorView& tensor) const {
  if (tensor.device != device_) {
    fail("{} is on {}; expected {}", name, to_string(tensor.device), to_string(device_));
  }
  if (tensor.strides.rank() != tensor.rank() ||
      std::ranges::any_of(tensor.shape, [](std::int64_t size) { return size < 0; })) {
    fail("{} has shape {} and strides {}; expected a stride for each size, and no negative size",
         name, to_string(tensor.shape), to_string(tensor.strides));
  }
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (tensor.numel() > 0 && (address == 0 || address % size_of(tensor.dtype) != 0)) {
    fail("{} is at address {:#x}; expected memory aligned for {}", name, address,
         name_of(tensor.dtype));
  }
}

void Checker::input(std::string_view name, const TensorView& tensor, DTypes dtypes,
                    std::initializer_list<Axis> axes) const {
  if (!dtypes.empty() && std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    fail("{} has dtype {}; expected {}", name, name_of(tensor.dtype), describe(dtypes));
  }
  if (!fits(tensor.shape, axes)) {
    fail("{} has shape {}; expected {}", name, to_string(tensor.shape), describe(axes));
  }
  on_device(name, tensor);
}

void Checker::output(std::string_view name, const TensorView& tensor, DTypes dtypes,
                     std::initializer_list<Axis> axes) const {
  input(name, tensor, dtypes, axes);
  if (tensor.numel() > 0 && may_overlap_itself(tensor)) {
    fail("{} has shape {} with strides {}; expected elements that do not overlap", name,
         to_string(tensor.shape), to_string(tensor.strides));
  }
}

}  // namespace moegraph::detail
