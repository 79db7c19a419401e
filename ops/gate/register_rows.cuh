#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "common/packed.cuh"
#include "gate/exact_row.cuh"
#include "gate/plan.h"
#include "gate/quick_picker.cuh"

namespace moegraph::detail {

// The pick that a lane has written, for an alignment in the same kernel.
struct OwnPick {
  int row = -1;  // if it has none
  int pick = 0;
  int id = 0;
  bool padded = false;
};

// `Rows` rows in a warp's registers. To pick, the whole warp works on each row, with N consecutive
// experts a lane. Then each row has a share of the lanes, one for each pick, so that the weights
// and stores of all are paid for once.
//
// Quick keys settle nearly every row. One that they leave open is picked again as an ExactRow.
template <int N, int Rows>
class RegisterRows {
 public:
  static constexpr int kRows = Rows;

  // The whole warp calls it, for the rows from `first` on and before `end`.
  MOEGRAPH_DEVICE static OwnPick gate(const GateLaunch& call, int first, int end, Key* scratch) {
    RegisterRows rows(call, first, end);
    const QuickPicks quick = QuickPicker<N, Rows>(call.dense, rows.first_expert_)
                                 .pick(rows.logits_, rows.bias_, scratch);
    rows.id_ = quick.id;
    const unsigned open_rows = call.dense.has(kNoQuickKeys) ? ~0U : quick.open_rows;
    if (__ballot_sync(kFullWarp, open_rows != 0 || call.dense.has(kNeedsTotal)) != 0) {
      rows.settle_exactly(open_rows);
    }
    return rows.write();
  }

 private:
  using enum DenseGate::Trait;
  using Lanes = RowLanes<Rows>;
  static constexpr int kUsualPicks = 8;

  // The logits, the bias and the padding are all asked for before any is needed.
  MOEGRAPH_DEVICE RegisterRows(const GateLaunch& call, int first, int end)
      : d_(call.dense),
        p_(call.params),
        // Spare lanes repeat the last experts, and equal keys are popped together.
        first_expert_(std::min(lane_id() * N, d_.last_run)),
        present_(Rows == 1 || first + Lanes::row() < end),
        row_(present_ ? first + Lanes::row() : first),
        source_(row_) {
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r) load(logits_[r], r == 0 ? first : std::min(first + r, end - 1));
    if (d_.has(kBias)) load_bias(bias_);
    const int live_rows = d_.device_count != nullptr ? *d_.device_count : d_.host_count;
    const std::uint8_t flag = d_.has(kFlagsPadding) ? d_.is_padding[row_] : 0;
    found_.padded = row_ >= live_rows || flag != 0;
    found_.status = found_.padded ? Status::kEmpty : Status::kOk;
    if (__ballot_sync(kFullWarp, found_.padded && d_.mirrors != 0) == 0) return;

    if (found_.padded) source_ = 0;
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r) load(logits_[r], Lanes::of_row(r, source_));
    const bool has_first_row = live_rows > 0 && !(d_.has(kFlagsPadding) && d_.is_padding[0] != 0);
    if (has_first_row) found_.status = Status::kOk;
  }

  MOEGRAPH_DEVICE const char* address_of(unsigned row, unsigned expert) const {
    const char* column = d_.logits + static_cast<std::size_t>(expert * (d_.has(kFloat32) ? 4 : 2));
    return column + std::size_t{row} * d_.row_bytes;
  }
  MOEGRAPH_DEVICE void load(Packed<N>& logits, int row) const {
    logits.load(address_of(row, first_expert_), d_.has(kFloat32), 0);
  }
  MOEGRAPH_DEVICE void load_bias(Packed<N>& bias) const {
    bias.load(d_.bias, d_.has(kFloat32Bias), first_expert_);
  }

  // Also finds the softmax's denominator, for which quick keys are no help.
  MOEGRAPH_DEVICE void settle_exactly(unsigned open_rows) {
    const bool has_source = present_ && found_.status == Status::kOk;
    MOEGRAPH_NO_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const int source = Lanes::of_row(r, has_source ? source_ : -1);
      const bool is_open = __ballot_sync(kFullWarp, (open_rows >> r & 1U) != 0) != 0;
      if (source < 0 || !(is_open || d_.has(kNeedsTotal))) continue;
      Packed<N> logits{};
      load(logits, source);
      const ExactRow<N> row(p_, logits.unpack(d_.dtype()));
      int id = id_;
      if (is_open) {
        Packed<N> bias{};
        if (d_.has(kBias)) load_bias(bias);
        id = row.pick_best(bias.unpack(d_.bias_dtype()), d_.lanes_per_group, Lanes::pick());
      }
      if (r != Lanes::row()) continue;
      id_ = id;
      found_.status = row.status();
      peak_ = row.scorer().softmax.peak;
      total_ = row.scorer().total;
    }
  }

  MOEGRAPH_DEVICE float numerator() const {
    const bool wanted = Lanes::kWidth == kUsualPicks || Lanes::pick() < d_.k;
    const float logit = read_float(address_of(source_, id_), d_.dtype(), wanted);
    if (d_.has(kSigmoid)) return sigmoid_by_fma(logit);
    if (!d_.has(kSoftmax)) return sqrt_softplus(logit);
    // Where quick keys settle a softmax, its first pick is the peak.
    const float first = Lanes::of_pick(0, logit);
    return Softmax{peak_ == -kInfinity ? first : peak_}.weight(logit);
  }

  // In the order of the picks. Lanes without one bring 0.
  MOEGRAPH_DEVICE float sum_over_picks(float own) const {
    float sum = Lanes::of_pick(0, own);
    MOEGRAPH_UNROLL
    for (int pick = 1; pick < kUsualPicks; ++pick) sum += Lanes::of_pick(pick, own);
    MOEGRAPH_NO_UNROLL
    for (int pick = kUsualPicks; Lanes::kWidth > kUsualPicks && pick < d_.k; pick += 2) {
      sum = sum + Lanes::of_pick(pick, own) + Lanes::of_pick(pick + 1, own);
    }
    return sum;
  }

  MOEGRAPH_DEVICE OwnPick write() const {
    const int pick = Lanes::pick();
    const float own = numerator();
    const float sum = sum_over_picks(pick < d_.k ? own : 0.0F);
    float weight = found_.weight(own, d_.has(kRenormalize) ? sum : total_, d_.scale);
    int id = found_.id(pick, id_);
    if (pick >= d_.k) {
      id = d_.last_run + N + pick - d_.k;
      weight = found_.padded ? 0.0F : d_.shared_weight;
    }
    if (!present_ || pick >= d_.picks) return {};

    const int at = row_ * d_.columns + pick;
    const int stored = found_.padded && d_.has(kSkip) ? -1 : id;
    if (d_.has(kWideIds)) {
      reinterpret_cast<std::int64_t*>(d_.ids)[at] = stored;
    } else {
      reinterpret_cast<std::int32_t*>(d_.ids)[at] = stored;
    }
    d_.weights[at] = weight;
    if (pick == 0) d_.status[row_] = found_.reported();
    if (d_.has(kTotals)) {
      if (!found_.padded && pick < d_.k) add_atomically(d_.pick_totals[id], 1);
      if (pick == 0) add_atomically(d_.row_totals[static_cast<int>(found_.reported())], 1);
    }
    return {row_, pick, id, found_.padded};
  }

  const DenseGate& d_;
  const GateParams& p_;
  int first_expert_;
  std::array<Packed<N>, Rows> logits_;
  Packed<N> bias_;

  // Of this lane's own row and pick.
  bool present_;
  int row_;
  int source_;
  Finding found_;
  int id_ = 0;
  float peak_ = -kInfinity;
  float total_ = 1.0F;
};

}  // namespace moegraph::detail
