#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <random>
#include <vector>

namespace moegraph::test {

// Seeded test data. The standard's distributions differ between libraries, so none is used.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t bits() { return engine_(); }
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }  // in [0, 1)
  bool chance(double probability) { return uniform() < probability; }

  // Both ends are included.
  int integer(int low, int high) {
    const auto count = static_cast<std::uint64_t>(std::int64_t{high} - low + 1);
    return static_cast<int>(low + static_cast<std::int64_t>(bits() % count));
  }

  float normal(float deviation = 1) {
    const double radius = std::sqrt(-2 * std::log1p(-uniform()));
    return static_cast<float>(deviation * radius * std::cos(2 * std::numbers::pi * uniform()));
  }

  std::vector<std::int32_t> integers(std::int64_t count, int low, int high) {
    std::vector<std::int32_t> values(count);
    for (std::int32_t& value : values) value = integer(low, high);
    return values;
  }

  std::vector<float> normals(std::int64_t count, float deviation = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = normal(deviation);
    return values;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace moegraph::test
