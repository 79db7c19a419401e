#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "sample/cpu/race.h"
#include "sample/policy.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {

// The best few ranks of a row, best first: the Shortlist of policy.h.
class HostShortlist {
 public:
  HostShortlist(std::span<Rank> ranks, Softmax softmax) : ranks_(ranks) {
    std::ranges::sort(ranks, std::greater<>());
    std::ranges::transform(ranks, weights_.begin(),
                           [](Rank rank) { return value_of(key_in(rank)); });
    row_kernels().softmax(weights_.data(), size(), softmax, 1.0F, weights_.data());
  }

  Mass mass(Rank last) const {
    Mass sum = 0;
    for (int i = 0; i < size() && ranks_[i] >= last; ++i) sum += mass_at(i);
    return sum;
  }

  void keep(Mass needed, Rank last) {
    int kept = 0;
    for (Mass ahead = 0; kept < size() && ahead < needed && ranks_[kept] >= last; ++kept) {
      ahead += mass_at(kept);
    }
    ranks_ = ranks_.first(kept);
  }

  std::span<const Rank> ranks() const { return ranks_; }
  Rank last() const { return ranks_.back(); }

  int race(const Noise& noise) const {
    HostRace race;
    for (int i = 0; i < size(); ++i) {
      const int token = index_in(ranks_[i]);
      race.enter(mass_at(i), noise.words(Noise::kToken, token)[0], token);
    }
    return race.winner();
  }

 private:
  int size() const { return static_cast<int>(ranks_.size()); }
  Mass mass_at(int place) const { return mass_of_weight(weights_[place]); }

  std::span<const Rank> ranks_;
  std::array<float, kMaxShortlist> weights_{};
};

}  // namespace moegraph::detail
