#include <algorithm>
#include <cmath>
#include <limits>

#include "reference/penalties.h"

namespace moegraph::reference {

float biased(float logit, float bias) {
  constexpr float kBan = -std::numeric_limits<float>::infinity();
  constexpr float kLargest = std::numeric_limits<float>::max();
  if (logit == kBan || bias == kBan) return kBan;
  const bool is_finite = std::isfinite(logit) && std::isfinite(bias);
  return is_finite ? std::clamp(logit + bias, -kLargest, kLargest) : logit + bias;
}

double penalized(float logit, const Penalty& penalty, bool in_prompt, std::int64_t times_output) {
  if (!std::isfinite(logit)) return logit;
  constexpr double kLargest = std::numeric_limits<float>::max();
  double value = logit;
  if ((in_prompt || times_output > 0) && std::isfinite(penalty.repetition) &&
      penalty.repetition > 0) {
    value = std::clamp(value > 0 ? value / penalty.repetition : value * penalty.repetition,
                       -kLargest, kLargest);
  }
  if (std::isfinite(penalty.frequency))
    value -= double{penalty.frequency} * static_cast<double>(times_output);
  if (std::isfinite(penalty.presence) && times_output > 0) value -= penalty.presence;
  return std::clamp(value, -kLargest, kLargest);
}

}  // namespace moegraph::reference
