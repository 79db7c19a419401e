#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "gate/team.cuh"
#include "run.cuh"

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

// A row in a team's registers, N consecutive experts a lane. Each lane sorts its own; then k rounds
// pop the best head. An expert is popped once at most and the row has k or more, so the picks are
// distinct and in range whatever the logits are.
template <int N>
class RegisterRow {
 public:
  MOEGRAPH_DEVICE RegisterRow(const GateParams& params, Team team, std::int64_t source,
                              Key* /*scratch*/)
      : p_(params), team_(team), first_(team.lane() * N) {
    const int size = source < 0 ? 0 : p_.experts;
    const std::int64_t row = source < 0 ? 0 : source;
    if (p_.logits.dtype == DType::kBFloat16) {
      logits_ = load(p_.logits.address<BFloat16>(row), p_.logits.layout.column_stride, size);
    } else if (p_.logits.dtype == DType::kFloat16) {
      logits_ = load(p_.logits.address<Float16>(row), p_.logits.layout.column_stride, size);
    } else {
      logits_ = load(p_.logits.address<float>(row), p_.logits.layout.column_stride, size);
    }
  }

  template <class Visit>
  MOEGRAPH_DEVICE void for_each_own_logit(const Visit& visit) const {
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) visit(logits_[i]);
  }

  MOEGRAPH_DEVICE void pick_best(const Scorer& scorer, int* picks) const {
    std::array<float, N> scores{};
    if (p_.ranks_by_score()) scores = biased_scores(scorer);

    std::array<std::uint64_t, N> sorted;
    BestTwo best;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      const ExpertKeys keys = keys_of_expert(p_, logits_[i], scores[i]);
      const Key rank = first_ + i < p_.experts ? keys.rank : kNoKey;
      sorted[i] = std::uint64_t{rank} << 32 | static_cast<unsigned>(N - 1 - i);
      best.add({keys.group});
    }
    const bool eligible = p_.groups == 1 || is_group_kept(best);
    sort_descending<N>(sorted);

    std::array<Key, N> queue;
    std::uint64_t places = 0;  // four bits an entry, so that a pop is one shift
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      queue[i] = static_cast<Key>(sorted[i] >> 32);
      places |= (sorted[i] & 15) << (4 * i);
    }
    if (!eligible) queue[0] = kNoKey;

    for (int pick = 0; pick < p_.k; ++pick) {
      const Key top = warp_max(queue[0], team_.width);
      if (lowest_bit(team_.ballot(queue[0] == top)) != team_.lane()) continue;
      picks[pick] = first_ + N - 1 - static_cast<int>(places & 15);
      places >>= 4;
      MOEGRAPH_UNROLL
      for (int i = 0; i + 1 < N; ++i) queue[i] = queue[i + 1];
      queue[N - 1] = kNoKey;
    }
  }

 private:
  template <class T>
  MOEGRAPH_DEVICE std::array<float, N> load(const T* row, std::int64_t stride, int size) const {
    Run<T, N> run;
    run.load(row, stride, first_, size);
    return run.values();
  }

  MOEGRAPH_OUT_OF_LINE static std::array<float, N> converted_bias(AnyStrided bias, int first,
                                                                  int size) {
    std::array<float, N> values;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) values[i] = first + i < size ? bias.real(first + i) : 0.0F;
    return values;
  }

  MOEGRAPH_DEVICE std::array<float, N> biased_scores(const Scorer& scorer) const {
    std::array<float, N> scores{};
    if (p_.bias && p_.bias.dtype == DType::kFloat32) {
      scores = load(p_.bias.address<float>(0), p_.bias.layout.row_stride, p_.experts);
    } else if (p_.bias) {
      scores = converted_bias(p_.bias, first_, p_.experts);
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) scores[i] += scorer.score(logits_[i]);
    return scores;
  }

  MOEGRAPH_DEVICE bool is_group_kept(BestTwo own) const {
    const int lanes = p_.group_size() / N;
    const int own_group = team_.lane() / lanes;
    const Key worth = merge_best_two(own, lanes).worth(p_.group_score);
    int ahead = 0;
    for (int group = 0; group < p_.groups; ++group) {
      const Key other = __shfl_sync(kFullWarp, worth, group * lanes, team_.width);
      ahead += rank_of(other, group) > rank_of(worth, own_group) ? 1 : 0;
    }
    return ahead < p_.top_groups;
  }

  const GateParams& p_;
  Team team_;
  int first_;
  std::array<float, N> logits_;
};

}  // namespace moegraph::detail
