#pragma once

#include "simd/lanes.h"

namespace moegraph::detail::simd {
namespace {

// Philox as in math/noise.h, on the counter of Noise::words. Each 128 bits of a vector hold the
// four words of one counter, so one multiplication gives both products of a round.
inline void noise(const Noise& noise, Noise::Level level, int first, int size, RandomWords* out) {
  constexpr int kPerVector = kLanes / 4;
  constexpr int kRounds = 10;
  const auto repeated = [](std::uint64_t a, std::uint64_t b, std::uint64_t c, std::uint64_t d) {
    const Array<std::uint32_t, 4> words = {
        static_cast<std::uint32_t>(a), static_cast<std::uint32_t>(b), static_cast<std::uint32_t>(c),
        static_cast<std::uint32_t>(d)};
    return hn::LoadDup128(kU, words);
  };
  const Words multipliers = repeated(0xD2511F53U, 0, 0xCD9E8D57U, 0);
  const Words key_step = repeated(0x9E3779B9U, 0, 0xBB67AE85U, 0);
  const Words first_key = repeated(noise.seed, 0, noise.seed >> 32, 0);
  Words counters = repeated(first, 2 * noise.round + level, noise.position, noise.position >> 32) +
                   (hn::ShiftRight<2>(hn::Iota(kU, 0)) & repeated(~0U, 0, 0, 0));

  for (int i = 0; i < size; i += kLanes) {
    Array<Words, kLanes / kPerVector> states;
    for (Words& state : states) {
      state = counters;
      counters += repeated(kPerVector, 0, 0, 0);
    }
    Words key = first_key;
    for (int round = 0; round < kRounds; ++round, key += key_step) {
      for (Words& state : states) {
        const Words products = hn::BitCast(kU, hn::MulEven(state, multipliers));
        const auto odd_words = hn::ShiftRight<32>(hn::BitCast(kWide, state));
        state = hn::Shuffle0123(products) ^ (hn::BitCast(kU, odd_words) ^ key);
      }
    }
    for (int at = 0; at < kLanes; at += kPerVector) {
      hn::StoreU(states[at / kPerVector], kU, reinterpret_cast<std::uint32_t*>(out + i + at));
    }
  }
}

}  // namespace
}  // namespace moegraph::detail::simd
