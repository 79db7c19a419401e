#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "sample/policy.h"
#include "sample/radix_select.cuh"
#include "sample/shortlist.cuh"
#include "sample/tiles.cuh"

namespace moegraph::detail {

struct SampleShared {
  Crew::Shared crew;
  std::array<Key, kSampleMaxThreads> peaks;  // of each thread's tokens
  Gathered gathered;
  RadixHistogram histogram;
};

// The passes of policy.h for a crew. Every thread gets each result, so all take the same branches.
template <class T>
class DeviceRow {
 public:
  MOEGRAPH_DEVICE DeviceRow(const SampleParams& params, int row, Cluster cluster,
                            SampleShared& shared)
      : p_(params),

        shared_(shared),
        crew_(cluster, shared.crew),
        tiles_{params, row, crew_.warp(), crew_.warps()} {}

  MOEGRAPH_DEVICE bool is_writer() const { return crew_.thread() == 0; }
  MOEGRAPH_DEVICE float logit(int token) const { return tiles_.at(token); }
  MOEGRAPH_DEVICE void set_softmax(Softmax softmax) {
    softmax_ = softmax;
    raced_last_ = 0;
  }

  // The one pass that must come from memory. Top-k and greedy need no other over the whole row.
  MOEGRAPH_DEVICE Summary summarize(bool adjusted) {
    tiles_.adjusted = adjusted;
    Summary own;
    tiles_.template for_each_run<4>([&](int, const LaneLogits& run) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < kTokensPerLane; ++i) own.add(run[i]);
    });
    own_peak_ = own.peak();
    shared_.peaks[thread_id()] = key_of(own_peak_);
    if (thread_id() == 0) shared_.gathered.sizes = {};
    const auto all = crew_.max(Crew::Words<2>{key_of(own_peak_), own.non_finite() ? 1U : 0U});
    return {value_of(static_cast<Key>(all[0])), all[1] != 0};
  }

  MOEGRAPH_DEVICE Rank best() {
    const Key peak = key_of(softmax_.peak);
    Rank own = 0;
    tiles_.revisit(Prefix(rank_of(peak, kLastIndex)), own_peak_,
                   [&](int token, float) { own = std::max(own, rank_of(peak, token)); });
    return crew_.max(own);
  }

  MOEGRAPH_DEVICE Mass mass(Rank last) {
    if (last == raced_last_) return crew_.sum(raced_mass_);
    Mass own = 0;
    tiles_.for_each_in(Prefix(last), [&](int, float logit) { own += softmax_.mass(logit); });
    return crew_.sum(own);
  }

  MOEGRAPH_DEVICE Rank last_by_count(int k) {
    return radix_select(crew_, tiles_, shared_.histogram, kLastFinite, k, [](float) { return 1; });
  }

  MOEGRAPH_DEVICE Rank last_by_mass(Mass needed, Rank last) {
    return radix_select(crew_, tiles_, shared_.histogram, last, needed,
                        [&](float logit) { return softmax_.mass(logit); });
  }

  // Ties can put more above the bound than there are threads; then the exact cut is found first.
  MOEGRAPH_DEVICE DeviceShortlist shortlist(int k) {
    Rank last = bound_for(k);
    MOEGRAPH_NO_UNROLL
    while (true) {
      const int size = gather(last, attempts_++);
      if (size <= block_size()) return {crew_, shared_.gathered, size, k};
      last = last_by_count(k);
    }
  }

  MOEGRAPH_DEVICE Candidates race(Rank last, int races, const Noise& noise) {
    const Prefix prefix(last);
    raced_last_ = last;
    Candidates winners = crew_.max(race_tiles(prefix, races, noise));
    MOEGRAPH_UNROLL
    for (int race = 0; race < kRaces; ++race) {
      const int first = index_in(winners[race]) * kTileSize;
      const int end = race < races ? std::min(first + kTileSize, p_.vocabulary) : 0;
      winners[race] = 0;
      // Each race starts at other threads, so that they run side by side.
      const int own = (crew_.thread() + race * kTileSize) % crew_.threads();
      MOEGRAPH_NO_UNROLL
      for (int token = first + own; token < end; token += crew_.threads()) {
        const float logit = tiles_.at(token);
        const Mass mass = prefix.holds(logit, token) ? softmax_.mass(logit) : 0;
        winners[race] = std::max(winners[race], token_entry(race, noise, token, mass));
      }
    }
    winners = crew_.max(winners);
    MOEGRAPH_UNROLL
    for (int race = 0; race < kRaces; ++race) {
      const int token = index_in(winners[race]);
      if (race < races) winners[race] = rank_of(key_of(tiles_.at(token)), token);
    }
    return winners;
  }

  MOEGRAPH_DEVICE Rank first_within(const Candidates& candidates, Mass needed) {
    Rank worst = candidates[0];
    MOEGRAPH_UNROLL
    for (int race = 1; race < kRaces; ++race) worst = std::min(worst, candidates[race]);
    Crew::Words<kRaces> ahead{};
    tiles_.for_each_in(Prefix(worst), [&](int token, float logit) {
      const Rank rank = rank_of(key_of(logit), token);
      const Mass mass = softmax_.mass(logit);
      MOEGRAPH_UNROLL
      for (int race = 0; race < kRaces; ++race) ahead[race] += rank > candidates[race] ? mass : 0;
    });
    ahead = crew_.sum(ahead);
    Rank accepted = 0;
    MOEGRAPH_UNROLL
    for (int race = kRaces - 1; race >= 0; --race)
      accepted = ahead[race] < needed ? candidates[race] : accepted;
    return accepted;
  }

  MOEGRAPH_DEVICE void write_filtered(Rank last) const {
    const Prefix prefix(last);
    MOEGRAPH_NO_UNROLL
    for (std::int64_t i = crew_.thread(); i < p_.columns; i += crew_.threads()) {
      const auto token = static_cast<int>(i);
      const float value = i < p_.vocabulary ? logit(token) : -kInfinity;
      *p_.filtered.address<T>(tiles_.row, i) =
          stored_logit<T>(prefix.holds(value, token) ? value : -kInfinity);
    }
  }

 private:
  // A rank that k tokens reach, and few more: the threads of one index form a group, and a value
  // that k groups' peaks reach is found bit by bit.
  MOEGRAPH_DEVICE Rank bound_for(int k) const {
    Key group_peak = 0;
    for (int block = 0; block < crew_.cluster.size; ++block) {
      group_peak = std::max(group_peak, *crew_.cluster.peer(&shared_.peaks[thread_id()], block));
    }
    Key bound = 0;
    MOEGRAPH_NO_UNROLL
    for (Key bit = kKeySign; bit != 0; bit >>= 1) {
      const int reach = __syncthreads_count(group_peak >= (bound | bit) ? 1 : 0);
      if (reach < k) continue;
      bound |= bit;
      if (reach <= k + k / 4) break;
    }
    return std::max(rank_of(bound, kLastIndex), Rank{kLastFinite});
  }

  // Returns the size of the prefix, all of which was gathered if the first block has a thread for
  // each.
  MOEGRAPH_DEVICE int gather(Rank last, int attempt) {
    Gathered& gathered = *crew_.cluster.peer(&shared_.gathered, 0);
    tiles_.revisit(Prefix(last), own_peak_, [&](int token, float logit) {
      const int slot = atomicAdd(&gathered.sizes[attempt], 1);
      if (slot >= block_size()) return;
      gathered.ranks[slot] = rank_of(key_of(logit), token);
      gathered.masses[slot] = softmax_.mass(logit);
    });
    crew_.cluster.sync();
    return gathered.sizes[attempt];
  }

  // A warp sums a tile and leaves it with one lane, so noise is made for 32 tiles at once.
  MOEGRAPH_DEVICE Candidates race_tiles(const Prefix& prefix, int races, const Noise& noise) {
    Candidates leaders{};
    Mass held_mass = 0;
    int held_tile = 0;
    int turn = 0;
    raced_mass_ = 0;
    tiles_.template for_each_run<1>([&](int token, const LaneLogits& run) {
      Mass own = 0;
      MOEGRAPH_UNROLL
      for (int i = 0; i < kTokensPerLane; ++i)
        own += prefix.holds(run[i], token + i) ? softmax_.mass(run[i]) : 0;
      raced_mass_ += own;
      const Mass mass = warp_sum(own);
      const int tile = token / kTileSize;
      if (turn == lane_id()) {
        held_mass = mass;
        held_tile = tile;
      }
      turn = (turn + 1) % kWarpSize;
      if (turn != 0 && tile + tiles_.step < tiles_.count()) return;
      enter_tile(leaders, races, noise, held_tile, held_mass);
      held_mass = 0;
    });
    return leaders;
  }

  const SampleParams& p_;

  SampleShared& shared_;
  Crew crew_;
  Tiles<T> tiles_;
  float own_peak_ = -kInfinity;
  int attempts_ = 0;
  Softmax softmax_{};
  Rank raced_last_ = 0;  // a race sums its prefix on the way, and top-p often asks for that next
  Mass raced_mass_ = 0;  // this thread's share
};

}  // namespace moegraph::detail
