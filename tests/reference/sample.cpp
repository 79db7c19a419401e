#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "reference/reference.h"

namespace moegraph::reference {

Kept kept(std::span<const float> logits, const Filter& filter, TopPOver over, double slack) {
  Ints order;
  for (std::int64_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > -std::numeric_limits<float>::infinity()) order.push_back(token);
  }
  if (order.empty()) return {};
  std::ranges::stable_sort(order, outranks, [&](std::int64_t i) { return capped(logits[i]); });
  if (!(filter.temperature >= 1e-5F)) return {{order[0]}, {1}};

  const double temperature = std::min(filter.temperature, 1e30F);
  const auto exponent = [&](std::int64_t token) {
    return (capped(logits[token]) - capped(logits[order[0]])) / temperature;
  };
  std::vector<double> masses;
  for (const std::int64_t token : order) masses.push_back(flushed_exp(exponent(token)));
  const auto mass_of_first = [&](std::int64_t count) {
    return std::accumulate(masses.begin(), masses.begin() + count, 0.0);
  };

  const std::int64_t all = std::ssize(order);
  const std::int64_t by_top_k = filter.top_k > 0 ? std::min(filter.top_k, all) : all;
  std::int64_t count = by_top_k;
  if (filter.min_p > 0) {
    // By the exponents, since at a high temperature every mass rounds to 1.
    const double least = std::log(std::min<double>(filter.min_p, 1)) * (1 + slack);
    while (exponent(order[count - 1]) < least) --count;
  }
  if (filter.top_p < 1) {
    const std::int64_t base = over == TopPOver::kAll    ? all
                              : over == TopPOver::kTopK ? by_top_k
                                                        : count;
    const double limit = filter.top_p * (1 + slack) * mass_of_first(base);
    std::int64_t within = 1;
    double ahead = masses[0];
    while (within < count && ahead < limit) ahead += masses[within++];
    count = within;
  }

  const double total = mass_of_first(count);
  order.resize(count);
  masses.resize(count);
  for (double& mass : masses) mass /= total;
  return {order, masses};
}

}  // namespace moegraph::reference
