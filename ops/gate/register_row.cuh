#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "common/row_reader.cuh"
#include "gate/keys.cuh"
#include "gate/plan.h"
#include "gate/row_lanes.cuh"

namespace moegraph::detail {

// Batcher's odd-even merge sort for N values, as the pairs that it compares.
template <int N>
struct SortingNetwork {
  std::array<int, std::size_t{N} * N> low{}, high{};
  int size = 0;

  constexpr SortingNetwork() {
    for (int run = 1; run < N; run *= 2) {
      for (int gap = run; gap >= 1; gap /= 2) {
        for (int i = gap % run; i + gap < N; ++i) {
          if ((i - gap % run) / gap % 2 != 0 || i / (2 * run) != (i + gap) / (2 * run)) continue;
          low[size] = i;
          high[size++] = i + gap;
        }
      }
    }
  }
};

// Unrolled by the template, since one run-time index would move the array to local memory.
template <int N, int Step = 0>
MOEGRAPH_DEVICE void sort_descending(std::array<std::uint64_t, N>& values) {
  constexpr SortingNetwork<N> kNetwork;
  if constexpr (Step < kNetwork.size) {
    constexpr int kLow = kNetwork.low[Step];
    constexpr int kHigh = kNetwork.high[Step];
    const std::uint64_t a = values[kLow];
    const std::uint64_t b = values[kHigh];
    values[kLow] = a > b ? a : b;
    values[kHigh] = a > b ? b : a;
    sort_descending<N, Step + 1>(values);
  }
}

// A row in its lanes' registers, N consecutive experts a lane. Each lane sorts its own; then k
// rounds pop the best head. An expert is popped once at most and the row has k or more, so the
// picks are distinct and in range whatever the logits are.
template <int N>
class RegisterRow {
 public:
  MOEGRAPH_DEVICE static RowLanes row_lanes(const GatePlan& plan) { return {plan.lanes_per_row}; }

  // Waits for no load, so the logits and the bias arrive together.
  MOEGRAPH_DEVICE RegisterRow(const GateParams& params, const GatePlan& plan, std::int64_t row,
                              Key* /*scratch*/)
      : p_(params),
        plan_(plan),
        first_(row_lanes(plan).lane() * N),
        row_(reader_of<N>(params, row)),
        bias_(params.bias, params.bias ? params.experts : 0) {
    bias_.load(pending_bias_, first_);
    row_.load(pending_logits_, first_);
  }

  MOEGRAPH_DEVICE float logit(int expert) const { return row_.at(expert); }

  // Comes first.
  MOEGRAPH_DEVICE Summary own_summary() {
    logits_ = row_.values(pending_logits_, first_);
    return summary_of(logits_);
  }

  MOEGRAPH_DEVICE Mass own_mass(const Softmax& softmax) const {
    Mass mass = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) mass += softmax.mass(logits_[i]);
    return mass;
  }

  MOEGRAPH_DEVICE void pick_best(const Scorer& scorer, int* picks) const {
    const RowLanes lanes = row_lanes(plan_);
    BestTwo best;
    const std::array<Key, N> keys =
        keys_of_run(p_, scorer, first_, logits_,
                    p_.bias ? bias_.values(pending_bias_, first_) : Floats{}, best);
    const bool eligible = p_.groups == 1 || lanes.is_group_kept(p_, best, plan_.lanes_per_group);

    std::array<std::uint64_t, N> sorted;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i)
      sorted[i] = std::uint64_t{keys[i]} << 32 | static_cast<unsigned>(N - 1 - i);
    sort_descending<N>(sorted);

    std::array<Key, N> queue;
    std::uint64_t places = 0;  // four bits an entry, so that a pop is one shift
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      queue[i] = static_cast<Key>(sorted[i] >> 32);
      places |= (sorted[i] & 15) << (4 * i);
    }
    if (!eligible) queue[0] = kNoKey;

    MOEGRAPH_NO_UNROLL
    for (int pick = 0; pick < p_.k; ++pick) {
      const bool wins = lanes.is_first(queue[0] == warp_max(queue[0], lanes.width));
      if (wins) picks[pick] = first_ + N - 1 - static_cast<int>(places & 15);
      places >>= wins ? 4 : 0;
      MOEGRAPH_UNROLL
      for (int i = 0; i + 1 < N; ++i) queue[i] = wins ? queue[i + 1] : queue[i];
      queue[N - 1] = wins ? kNoKey : queue[N - 1];
    }
  }

 private:
  using Floats = std::array<float, N>;

  const GateParams& p_;
  const GatePlan& plan_;
  int first_;
  RowReader<N> row_, bias_;
  typename RowReader<N>::Pending pending_logits_{}, pending_bias_{};
  Floats logits_{};
};

}  // namespace moegraph::detail
