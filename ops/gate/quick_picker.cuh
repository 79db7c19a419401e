#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "common/packed.cuh"
#include "gate/keys.cuh"
#include "gate/plan.h"
#include "gate/quick_keys.cuh"

namespace moegraph::detail {

// A warp's lanes, shared out among `Rows` rows and within each among its picks.
template <int Rows>
struct RowLanes {
  static constexpr int kWidth = kWarpSize / Rows;

  MOEGRAPH_DEVICE static int row() { return Rows > 1 ? lane_id() / kWidth : 0; }
  MOEGRAPH_DEVICE static int pick() { return lane_id() % kWidth; }

  MOEGRAPH_DEVICE static int of_row(int row, int own) {
    return __shfl_sync(kFullWarp, own, row * kWidth);
  }
  MOEGRAPH_DEVICE static float of_pick(int pick, float own) {
    return __shfl_sync(kFullWarp, own, pick, kWidth);
  }
};

struct QuickPicks {
  int id;              // of this lane's row and pick; in range even if that row is open
  unsigned open_rows;  // a bit for each row that this lane has a doubt about
};

// Picks the experts of `Rows` rows by their quick keys. Nothing is sorted: each pop asks the warp
// for the greatest key below the last.
template <int N, int Rows>
class QuickPicker {
 public:
  MOEGRAPH_DEVICE QuickPicker(const DenseGate& call, int first_expert)
      : d_(call), first_expert_(first_expert) {}

  // `scratch` is the warp's kPoppedWords.
  MOEGRAPH_DEVICE QuickPicks pick(const std::array<Packed<N>, Rows>& logits, const Packed<N>& bias,
                                  Key* scratch) {
    const Key margin = make_keys(unpack(logits), bias);
    if (d_.has(kGroups)) drop_groups(margin_of_groups(margin));

    // The k + 1 best, or one more: the one after the picks shows how close the cut is.
    auto* popped = reinterpret_cast<Packet<Rows>*>(scratch);
    Packet<Rows> tops{};
    const auto pop = [&](int place) {
      MOEGRAPH_UNROLL
      for (int r = 0; r < Rows; ++r) tops.words[r] += warp_max(step_down(keys_[r], tops.words[r]));
      if (lane_id() == 0) popped[place] = tops;
    };
    pop(0);
    MOEGRAPH_UNROLL
    for (int place = 1; place < Lanes::kWidth; place += 2) {
      pop(place);
      pop(place + 1);
      if (place + 1 >= d_.k) break;
    }
    __syncwarp();

    const int place = std::min(Lanes::pick(), d_.k - 1);
    const Key key = popped[place].words[Lanes::row()];
    const Key lead = key - popped[place + 1].words[Lanes::row()];
    __syncwarp();
    if (lead < (d_.has(kBias) ? margin : margin_of_logit(key, d_.has(kFloat32))))
      open_rows_ |= 1U << Lanes::row();
    return {std::min(expert_in(key), d_.last_run + N - 1), open_rows_};
  }

 private:
  using enum DenseGate::Trait;
  using Lanes = RowLanes<Rows>;
  using Values = std::array<std::array<float, N>, Rows>;

  static_assert((Lanes::kWidth + 1) * Rows <= kPoppedWords);

  MOEGRAPH_DEVICE Values unpack(const std::array<Packed<N>, Rows>& logits) const {
    const auto as = [&](DType dtype) {
      Values values;
      MOEGRAPH_UNROLL
      for (int r = 0; r < Rows; ++r) values[r] = logits[r].unpack(dtype);
      return values;
    };
    if (d_.has(kFloat32)) return as(DType::kFloat32);
    return d_.has(kFloat16) ? as(DType::kFloat16) : as(DType::kBFloat16);
  }

  // Returns their margin.
  MOEGRAPH_DEVICE Key make_keys(const Values& logits, const Packed<N>& biases) {
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r) open_rows_ |= are_quick(logits[r]) ? 0 : 1U << r;
    const auto fill = [&](const auto& in_binade) {
      MOEGRAPH_UNROLL
      for (int r = 0; r < Rows; ++r) {
        MOEGRAPH_UNROLL
        for (int i = 0; i < N; ++i)
          keys_[r][i] = quick_key(in_binade(logits[r][i], i), first_expert_ + i);
      }
    };
    if (!d_.has(kBias)) {
      fill([](float logit, int) { return logit_in_binade(logit); });
      return kStep;
    }
    const QuickBias<N> bias(d_.scoring(), biases.unpack(d_.bias_dtype()));
    if (d_.has(kSigmoid)) {
      fill([&](float logit, int i) { return bias.in_binade(quick_sigmoid(logit), i); });
    } else {
      fill([&](float logit, int i) { return bias.in_binade(quick_sqrt_softplus(logit), i); });
    }
    if (!bias.is_usable()) open_rows_ = ~0U;
    return bias.margin();
  }

  MOEGRAPH_DEVICE void drop_groups(Key margin) {
    std::array<BestTwo, Rows> best;
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Key first = step_down(keys_[r], 0);
      best[r] = {first, first + step_down(keys_[r], first)};
    }
    MOEGRAPH_UNROLL
    for (int step = 1; step < kWarpSize && step < d_.lanes_per_group; step *= 2) {
      MOEGRAPH_UNROLL
      for (int r = 0; r < Rows; ++r) best[r].add(of_other_lane(best[r], step));
    }

    std::array<Key, Rows> worths;
    std::array<Key, Rows> last_kept;
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Key worth = quick_worth(best[r], d_.has(kSumsGroups), lane_id() & -d_.lanes_per_group);
      worths[r] = lane_id() * N <= d_.last_run ? worth : 0;
      last_kept[r] = warp_max(worths[r]);
    }
    MOEGRAPH_NO_UNROLL
    for (int kept = 1; kept < d_.top_groups; ++kept) {
      MOEGRAPH_UNROLL
      for (int r = 0; r < Rows; ++r) last_kept[r] += warp_max(worths[r] - last_kept[r]);
    }
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if (worths[r] >= last_kept[r]) continue;
      keys_[r] = {};
      if (last_kept[r] - worths[r] < margin) open_rows_ |= 1U << r;
    }
  }

  const DenseGate& d_;
  int first_expert_;
  std::array<std::array<Key, N>, Rows> keys_;
  unsigned open_rows_ = 0;
};

}  // namespace moegraph::detail
