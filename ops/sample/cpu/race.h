#pragma once

#include <cstdint>

#include "sample/race.h"

namespace moegraph::detail {

// Softmax::mass, given Softmax::weight. The signed conversion is a single instruction.
inline Mass mass_of_weight(float weight) {
  return static_cast<Mass>(static_cast<std::int64_t>(weight * kPeakMass));
}

// A race that takes no logarithm for an entrant that cannot take the lead, which is nearly all.
class HostRace {
 public:
  void enter(Mass mass, std::uint32_t word, int id) {
    // -log(1 - u) is at least u, and the margin is far beyond any rounding.
    if (static_cast<float>(static_cast<std::int64_t>(mass)) <= bar_ * static_cast<float>(word)) {
      return;
    }
    const Rank entry = race_entry(mass, word, id);
    if (entry <= leader_) return;
    leader_ = entry;
    bar_ = float_of(key_in(entry)) * (0.999F * 0x1p-32F);
  }

  int winner() const { return index_in(leader_); }

 private:
  Rank leader_ = 0;
  float bar_ = 0.0F;
};

}  // namespace moegraph::detail
