#pragma once

#include "moegraph/experts.h"
#include "reference/reference.h"

namespace moegraph::reference {

using Doubles = std::vector<double>;

// The values of codes, as the OCP's specifications define them.
double e4m3(int code);
double e2m1(int code);
double e8m0(int code);

struct Linear {
  Doubles weights;  // [E, out, in]
  Floats bias;      // [E, out]; empty: none
  std::int64_t outputs = 0;
};

// One expert's result for one row. Nothing is rounded. `gate` may be null.
Doubles expert(const Linear* gate, const Linear& up, const Linear& down,
               const ExpertsOptions& options, std::int64_t id, const Doubles& x);

}  // namespace moegraph::reference
