// The approximate functions, as wrong as the PTX ISA lets a GPU make them. As on a GPU, a result
// depends on the argument alone.

#include "moegraph/detail/approximate.cuh"

#include <cmath>
#include <cstdint>

#include "moegraph/detail/float16.h"
#include "scheduler.h"

namespace moegraph::detail {
namespace {

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x; }

// Up for about half of all arguments, and for another half under each MOEGRAPH_EMULATOR_SEED.
float direction_for(float x) {
  static const std::uint64_t seed = emulator::schedule_seed();
  std::uint64_t hash = (bits_of(x) + (seed << 32)) * 0x9E3779B97F4A7C15U;
  hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15U;
  return hash >> 63 != 0 ? kInfinity : -kInfinity;
}

float off_by_ulps(float x, double exact, int ulps) {
  auto result = static_cast<float>(exact);
  if (std::isnormal(result)) {
    for (int i = 0; i < ulps; ++i) result = std::nextafter(result, direction_for(x));
  }
  return flushed(result);
}

float off_by(float x, double exact, double error) {
  if (!std::isfinite(exact)) return static_cast<float>(exact);
  const auto result = static_cast<float>(exact + std::copysign(error, direction_for(x)));
  return std::abs(result - exact) > error ? std::nextafter(result, -direction_for(x)) : result;
}

}  // namespace

float approximate_exp2(float x) { return off_by_ulps(x, std::exp2(double{flushed(x)}), 2); }
float approximate_reciprocal(float x) { return off_by_ulps(x, 1.0 / flushed(x), 1); }

float approximate_sqrt(float x) {
  const double exact = std::sqrt(double{flushed(x)});
  return off_by(x, exact, exact * 0x1p-23);
}

float approximate_log2(float x) {
  const double exact = std::log2(double{flushed(x)});
  return off_by(x, exact, std::fmax(std::abs(exact), 1.0) * 0x1p-22);
}

}  // namespace moegraph::detail
