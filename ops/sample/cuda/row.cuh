#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "sample/cuda/filtered.cuh"
#include "sample/cuda/radix_select.cuh"
#include "sample/cuda/shortlist.cuh"
#include "sample/policy.h"

namespace moegraph::detail {

struct SampleShared {
  RowThreads::Shared threads;
  std::array<Key, kSampleMaxThreads> peaks;  // of each thread's tokens
  Gathered gathered;
  DeviceShortlist::Shared shortlist;
  RadixHistogram histogram;
};

// The passes of policy.h for a row's threads. Every thread gets each result, so all take the same
// branches. Those that the policy calls from many places are out of line, which keeps the kernel
// small.
class DeviceRow {
 public:
  MOEGRAPH_DEVICE DeviceRow(const SampleParams& params, int row, Cluster cluster)
      : threads_(cluster, shared().threads),
        tiles_{&params, LaneReader(params.logits, row, params.vocabulary), row,
               threads_.index() * kTokensPerLane, threads_.count() * kTokensPerLane} {
    if (thread_id() == 0) shared().gathered.sizes = {};
  }

  MOEGRAPH_DEVICE bool is_writer() const { return threads_.index() == 0; }
  MOEGRAPH_DEVICE float logit(int token) const { return tiles_.at(token); }
  MOEGRAPH_DEVICE void set_softmax(Softmax softmax) {
    softmax_ = softmax;
    raced_last_ = 0;
  }

  // Top-k and greedy need no other pass over the whole row.
  MOEGRAPH_DEVICE Summary summarize(bool adjusted) {
    tiles_.adjusts = adjusted;
    const OwnSummary own = own_summary(tiles_);
    tiles_.peaks = own.peaks;
    const Key peak = key_of(own.peaks.best);
    shared().peaks[thread_id()] = peak;
    const auto all = threads_.reduce<2>(std::array<Key, 2>{peak, own.non_finite ? 1U : 0U});
    const bool may_hold_infinity = value_of(all[0]) == kLargest;
    tiles_.plain_end = adjusted || may_hold_infinity ? 0 : tiles_.reader.dense();
    return {value_of(all[0]), all[1] != 0};
  }

  MOEGRAPH_DEVICE Rank best() {
    const Key peak = key_of(softmax_.peak);
    Rank own = 0;
    tiles_.for_each_in(Prefix(rank_of(peak, kLastIndex)),
                       [&](int token, float) { own = std::max(own, rank_of(peak, token)); });
    return threads_.max(own);
  }

  MOEGRAPH_DEVICE Mass mass(Rank last) {
    return last == raced_last_ ? raced_mass_ : threads_.sum(own_mass(tiles_, softmax_, last));
  }

  MOEGRAPH_DEVICE Rank last_by_count(int k) const {
    return select_cut(tiles_, threads_.cluster, softmax_, false, kLastFinite, k);
  }

  MOEGRAPH_DEVICE Rank last_by_mass(Mass needed, Rank last) const {
    return select_cut(tiles_, threads_.cluster, softmax_, true, last, needed);
  }

  // Ties can put more above the bound than there are threads; then the exact cut is found first.
  MOEGRAPH_DEVICE DeviceShortlist shortlist(int k) {
    Gathered& gathered = *threads_.cluster.peer(&shared().gathered, 0);
    if (attempts_ > 0) threads_.cluster.sync();  // another block may still be copying the last list
    Rank last = bound_for(k);
    MOEGRAPH_NO_UNROLL
    while (true) {
      int& size = gathered.sizes[attempts_++];
      tiles_.for_each_in(Prefix(last), [&](int token, float logit) {
        const int slot = atomicAdd(&size, 1);
        if (slot < block_size()) gathered.ranks[slot] = rank_of(key_of(logit), token);
      });
      threads_.cluster.sync();
      const Rank rank = gathered.ranks[thread_id()];
      if (size <= block_size()) return {shared().shortlist, softmax_, rank, size, k};
      last = last_by_count(k);
    }
  }

  MOEGRAPH_DEVICE Candidates race(Rank last, int races, const Noise& noise) {
    const TileRace own = race_tiles(tiles_, softmax_, last, noise);
    const auto tiles = threads_.reduce<kRaces>(by_race<kRaces + 1>(own.leader, own.mass));
    raced_last_ = last;
    raced_mass_ = tiles[kRaces];

    const Prefix prefix(last);
    const int first = index_in(select(tiles, own_race())) * kTileSize;
    const int end = own_race() < races ? std::min(first + kTileSize, tiles_.reader.size()) : 0;
    Rank leader = 0;
    MOEGRAPH_NO_UNROLL
    for (int token = first + threads_.index() / kRaces; token < end;
         token += threads_.count() / kRaces) {
      const float logit = tiles_.at(token);
      const Mass mass = prefix.holds(logit, token) ? softmax_.mass(logit) : 0;
      leader = std::max(leader, entry_of(noise, Noise::kToken, own_race(), token, mass));
    }
    const int token =
        index_in(select(threads_.reduce<kRaces>(by_race<kRaces>(leader)), own_race()));
    const Rank winner = own_race() < races ? rank_of(key_of(tiles_.at(token)), token) : 0;
    Candidates winners;
    MOEGRAPH_UNROLL
    for (int race = 0; race < kRaces; ++race) winners[race] = __shfl_sync(kFullWarp, winner, race);
    return winners;
  }

  MOEGRAPH_DEVICE Rank first_within(const Candidates& candidates, Mass needed) {
    Candidates just_above;
    MOEGRAPH_UNROLL
    for (int race = 0; race < kRaces; ++race) just_above[race] = candidates[race] + 1;
    const Rank own = select(candidates, own_race());
    const auto ahead = threads_.reduce<0>(own_masses(tiles_, softmax_, just_above));
    const unsigned within = __ballot_sync(kFullWarp, select(ahead, own_race()) < needed);
    return within != 0 ? __shfl_sync(kFullWarp, own, lowest_bit(within)) : 0;
  }

  MOEGRAPH_DEVICE void write_filtered(Rank last) const { write_filtered_runs(tiles_, last); }

 private:
  struct OwnSummary {
    RunPeaks peaks;
    bool non_finite;
  };

  MOEGRAPH_DEVICE static SampleShared& shared() {
    return *reinterpret_cast<SampleShared*>(shared_memory());
  }

  MOEGRAPH_OUT_OF_LINE static OwnSummary own_summary(Tiles tiles) {
    const Summary summary = tiles.summarize();
    return {tiles.peaks, summary.non_finite()};
  }

  MOEGRAPH_OUT_OF_LINE static Mass own_mass(Tiles tiles, Softmax softmax, Rank last) {
    return own_masses(tiles, softmax, std::array{last})[0];
  }

  MOEGRAPH_OUT_OF_LINE static Rank select_cut(Tiles tiles, Cluster cluster, Softmax softmax,
                                              bool by_mass, Rank last, std::uint64_t needed) {
    return radix_select(cluster, tiles, shared().histogram, last, needed,
                        [&](float logit) { return by_mass ? softmax.mass(logit) : 1; });
  }

  // This lane's entry in the place of its race, and `extra` after the races.
  template <int N>
  MOEGRAPH_DEVICE static std::array<Rank, N> by_race(Rank entry, std::uint64_t extra = 0) {
    std::array<Rank, N> words;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) words[i] = i == kRaces ? extra : (i == own_race() ? entry : 0);
    return words;
  }

  // A rank that k tokens reach, and few more: the threads of one index form a group, and a value
  // that k groups' peaks reach is found bit by bit.
  MOEGRAPH_DEVICE Rank bound_for(int k) const {
    Key group_peak = 0;
    MOEGRAPH_UNROLL
    for (int block = 0; block < kMaxClusterSize; ++block) {
      const int peer = block < threads_.cluster.size ? block : 0;  // no branch between the loads
      group_peak = std::max(group_peak, *threads_.cluster.peer(&shared().peaks[thread_id()], peer));
    }
    // 16-bit logits have nothing in the 13 low bits to tell ties apart by.
    const bool narrow = !tiles_.reader.holds(DType::kFloat32) && !tiles_.adjusts;
    const Key last_bit = narrow ? 1U << 13 : 1U;
    const Key peak = key_of(softmax_.peak);
    Key bound = 0;
    MOEGRAPH_NO_UNROLL
    for (Key bit = kKeySign; bit >= last_bit; bit >>= 1) {
      if ((bound | bit) > peak) continue;
      const int reach = __syncthreads_count(group_peak >= (bound | bit) ? 1 : 0);
      if (reach < k) continue;
      bound |= bit;
      if (reach <= k + k / 4) break;
    }
    return std::max(rank_of(bound, kLastIndex), Rank{kLastFinite});
  }

  RowThreads threads_;
  Tiles tiles_;
  int attempts_ = 0;
  Softmax softmax_{};
  Rank raced_last_ = 0;  // a race sums its prefix on the way, and top-p often asks for that next
  Mass raced_mass_ = 0;
};

}  // namespace moegraph::detail
