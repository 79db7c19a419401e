#pragma once

// Counter-based noise: any thread can compute any draw, and no state is kept.

#include <array>
#include <cstdint>

#include "math/elementary.h"

namespace moegraph::detail {

using RandomWords = std::array<std::uint32_t, 4>;

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
MOEGRAPH_HD RandomWords philox(RandomWords counter, std::uint64_t key) {
  auto key_low = static_cast<std::uint32_t>(key);
  auto key_high = static_cast<std::uint32_t>(key >> 32);
  MOEGRAPH_UNROLL
  for (int round = 0; round < 10; ++round) {
    constexpr std::uint32_t kFirst = 0xD2511F53U;
    constexpr std::uint32_t kSecond = 0xCD9E8D57U;
    counter = {high_product(kSecond, counter[2]) ^ counter[1] ^ key_low, kSecond * counter[2],
               high_product(kFirst, counter[0]) ^ counter[3] ^ key_high, kFirst * counter[0]};
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return counter;
}

// An Exp(1) variate, -log(1 - u) with u = (word + 0.5) / 2^32. Small variates decide a race, and
// this form is precise there; 24-bit uniforms would starve the unlikely tokens.
MOEGRAPH_HD float exponential(std::uint32_t word) {
  const float u = (static_cast<float>(word) + 0.5F) * 0x1p-32F;
  const float rest = (static_cast<float>(~word) + 0.5F) * 0x1p-32F;
  return -log_one_plus(-u, rest);
}

}  // namespace moegraph::detail
