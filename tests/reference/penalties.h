#pragma once

#include <cstdint>

namespace moegraph::reference {

struct Penalty {
  float repetition = 1.0F;
  float frequency = 0.0F;
  float presence = 0.0F;
};

float biased(float logit, float bias);
double penalized(float logit, const Penalty& penalty, bool in_prompt, std::int64_t times_output);

}  // namespace moegraph::reference
