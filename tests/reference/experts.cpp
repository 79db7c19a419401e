#include "reference/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace moegraph::reference {
namespace {

Doubles apply(const Linear& linear, std::int64_t id, const Doubles& x) {
  Doubles y;
  for (std::int64_t row = id * linear.outputs; row < (id + 1) * linear.outputs; ++row) {
    y.push_back(std::inner_product(x.begin(), x.end(), linear.weights.begin() + row * std::ssize(x),
                                   linear.bias.empty() ? 0.0 : double{linear.bias[row]}));
  }
  return y;
}

double activated(double g, const ExpertsOptions& options) {
  g = std::min<double>(g, options.gate_limit);
  if (options.activation == Activation::kRelu2) return std::pow(std::max(g, 0.0), 2);
  if (options.activation == Activation::kSilu) return g / (1 + std::exp(-options.alpha * g));
  return g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g)));
}

}  // namespace

double e4m3(int code) {
  if (code % 128 == 127) return std::nan("");
  const int exponent = code / 8 % 16;
  const double size =
      exponent == 0 ? std::ldexp(code % 8, -9) : std::ldexp(8 + code % 8, exponent - 10);
  return code < 128 ? size : -size;
}

double e2m1(int code) {
  const double size = std::array{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}[code % 8];
  return code < 8 ? size : -size;
}

double e8m0(int code) { return code == 255 ? std::nan("") : std::ldexp(1, code - 127); }

Doubles expert(const Linear* gate, const Linear& up, const Linear& down,
               const ExpertsOptions& options, std::int64_t id, const Doubles& x) {
  Doubles hidden = apply(gate != nullptr ? *gate : up, id, x);
  const Doubles ups = apply(up, id, x);
  for (std::size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] = activated(hidden[i], options);
    if (gate == nullptr) continue;
    hidden[i] *=
        std::clamp<double>(ups[i], -options.up_limit, options.up_limit) + options.up_offset;
  }
  return apply(down, id, hidden);
}

}  // namespace moegraph::reference
