#pragma once

#include <array>
#include <cstdint>

#include "support/rig.h"

namespace moegraph::test {

// Draws one operation's sizes, options and hostile input, and expects that `rig` gives the
// reference's result, that every SIMD target of the CPU gives the same bits on some number of
// threads, and that a row gives them alone too. `scale` multiplies the largest sizes.
struct RandomCase {
  const char* name;
  void (*check)(Rig& rig, std::uint64_t seed, int scale);
};

extern const std::array<RandomCase, 6> kRandomCases;

}  // namespace moegraph::test
