#include <algorithm>
#include <cmath>
#include <limits>

#include "reference/reference.h"

namespace moegraph::reference {

Status status_of(std::span<const float> logits) {
  const auto unusable = [](float x) { return std::isnan(x) || (std::isinf(x) && x < 0); };
  const auto repaired = [](float x) { return std::isnan(x) || (std::isinf(x) && x > 0); };
  if (std::ranges::all_of(logits, unusable)) return Status::kEmpty;
  return std::ranges::any_of(logits, repaired) ? Status::kNonFinite : Status::kOk;
}

double capped(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return value > kLargest ? kLargest : value;
}

double flushed_exp(double x) {
  const double result = std::exp(x);
  return result < 0x1p-126 ? 0 : result;
}

bool outranks(double a, double b) { return std::isnan(b) ? !std::isnan(a) : a > b; }

}  // namespace moegraph::reference
