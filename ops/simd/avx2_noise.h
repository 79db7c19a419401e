#pragma once

#include "simd/avx2_lanes.h"

namespace moegraph::detail::avx2 {

// Philox as in math/noise.h, on the counter of Noise::words. Each 128 bits of a vector hold the
// four words of one counter, so one multiplication gives both products of a round.
inline void noise(const Noise& noise, Noise::Level level, int first, int size, RandomWords* out) {
  constexpr int kPerVector = 2;
  constexpr int kRounds = 10;
  const auto twice = [](std::uint64_t a, std::uint64_t b, std::uint64_t c, std::uint64_t d) {
    const Array<std::uint32_t, 4> words = {
        static_cast<std::uint32_t>(a), static_cast<std::uint32_t>(b), static_cast<std::uint32_t>(c),
        static_cast<std::uint32_t>(d)};
    return hn::LoadDup128(kU, words);
  };
  const Words multipliers = twice(0xD2511F53U, 0, 0xCD9E8D57U, 0);
  const Words key_step = twice(0x9E3779B9U, 0, 0xBB67AE85U, 0);
  const Words first_key = twice(noise.seed, 0, noise.seed >> 32, 0);
  Words counters = twice(first, 2 * noise.round + level, noise.position, noise.position >> 32) +
                   (hn::ShiftRight<2>(hn::Iota(kU, 0)) & twice(1, 0, 0, 0));

  for (int i = 0; i < size; i += kSpill) {
    Array<Words, kSpill / kPerVector> states;
    for (Words& state : states) {
      state = counters;
      counters += twice(kPerVector, 0, 0, 0);
    }
    Words key = first_key;
    for (int round = 0; round < kRounds; ++round, key += key_step) {
      for (Words& state : states) {
        const Words products = hn::BitCast(kU, hn::MulEven(state, multipliers));
        const auto odd_words = hn::ShiftRight<32>(hn::BitCast(kWide, state));
        state = hn::Shuffle0123(products) ^ (hn::BitCast(kU, odd_words) ^ key);
      }
    }
    for (int at = 0; at < kSpill; at += kPerVector) {
      hn::StoreU(states[at / kPerVector], kU, reinterpret_cast<std::uint32_t*>(out + i + at));
    }
  }
}

}  // namespace moegraph::detail::avx2
