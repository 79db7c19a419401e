#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/row_reader.cuh"
#include "gate/keys.cuh"
#include "gate/plan.h"
#include "gate/row_lanes.cuh"

namespace moegraph::detail {

// A row in the fewest instructions: nothing is sorted. Each lane owns a column of 32 experts in
// shared memory and holds only its best key. To pop a winner, the lanes search that one column,
// clear the winner and find the column's next best, so picks are distinct and in range.
template <int Width>
class TournamentRow {
 public:
  MOEGRAPH_DEVICE static RowLanes row_lanes(const GatePlan& /*plan*/) { return {Width}; }

  MOEGRAPH_DEVICE TournamentRow(const GateParams& params, const GatePlan& plan, std::int64_t row,
                                Key* scratch)
      : p_(params), plan_(plan), logits_(reader_of<kRun>(params, row)), columns_(scratch) {
    // Neighbouring lanes load neighbouring runs.
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRuns; ++i)
      logits_.load(pending_[i], (i * Width + RowLanes{Width}.lane()) * kRun);
  }

  MOEGRAPH_DEVICE float logit(int expert) const { return logits_.at(expert); }

  // Comes first, and leaves the logits in their owners' columns.
  MOEGRAPH_DEVICE Summary own_summary() const {
    Summary summary;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const int run = i * Width + RowLanes{Width}.lane();
      const Floats values = logits_.values(pending_[i], run * kRun);
      summary.add(summary_of(values));
      part<kRun>(run / kRuns, run % kRuns) = std::bit_cast<Packet<kRun>>(values);
    }
    __syncwarp();
    return summary;
  }

  MOEGRAPH_DEVICE Mass own_mass(const Softmax& softmax) const {
    Mass mass = 0;
    MOEGRAPH_NO_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const auto logits = std::bit_cast<Floats>(part<kRun>(RowLanes{Width}.lane(), run));
      MOEGRAPH_UNROLL
      for (int i = 0; i < kRun; ++i) mass += softmax.mass(logits[i]);
    }
    return mass;
  }

  MOEGRAPH_DEVICE void pick_best(const Scorer& scorer, int* picks) const {
    constexpr int kShare = kColumnKeys / Width;  // of every column; no other lane touches it
    const RowLanes lanes{Width};
    Key head = store_keys(scorer);
    MOEGRAPH_NO_UNROLL
    for (int pick = 0; pick < p_.k; ++pick) {
      const Key top = warp_max(head, Width);
      const int owner = lowest_bit(lanes.ballot(head == top));
      Packet<kShare>& share = part<kShare>(owner, lanes.lane());
      const Packet<kShare> before = share;
      int place = -1;
      MOEGRAPH_UNROLL
      for (int i = kShare - 1; i >= 0; --i) place = before.words[i] == top ? i : place;
      if (lanes.is_first(place >= 0)) {
        share.words[place] = kNoKey;
        picks[pick] = owner * kColumnKeys + lanes.lane() * kShare + place;
      }
      const Key next = warp_max(largest(share), Width);
      if (lanes.lane() == owner) head = next;
    }
  }

 private:
  static constexpr int kRun = 8;
  static constexpr int kRuns = kColumnKeys / kRun;
  using Floats = std::array<float, kRun>;

  template <int N>
  MOEGRAPH_DEVICE Packet<N>& part(int column, int index) const {
    return *reinterpret_cast<Packet<N>*>(columns_ + column * kColumnWords + index * N);
  }

  template <int N>
  MOEGRAPH_DEVICE static Key largest(Packet<N> keys) {
    Key best = kNoKey;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) best = std::max(best, keys.words[i]);
    return best;
  }

  // Turns this lane's logits into keys, and returns the best that may be picked.
  MOEGRAPH_DEVICE Key store_keys(const Scorer& scorer) const {
    const RowLanes lanes{Width};
    const RowReader<kRun> bias(p_.bias, p_.experts);
    BestTwo best;
    Key head = kNoKey;
    MOEGRAPH_NO_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int first = lanes.lane() * kColumnKeys + run * kRun;
      Packet<kRun>& cell = part<kRun>(lanes.lane(), run);
      const Packet<kRun> keys{keys_of_run(p_, scorer, first, std::bit_cast<Floats>(cell),
                                          p_.bias ? bias.read(first) : Floats{}, best)};
      cell = keys;
      head = std::max(head, largest(keys));
    }
    __syncwarp();
    return p_.groups == 1 || lanes.is_group_kept(p_, best, plan_.lanes_per_group) ? head : kNoKey;
  }

  const GateParams& p_;
  const GatePlan& plan_;
  RowReader<kRun> logits_;
  Key* columns_;
  std::array<typename RowReader<kRun>::Pending, kRuns> pending_{};
};

}  // namespace moegraph::detail
