#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/packed.cuh"
#include "gate/exact_row.cuh"
#include "gate/plan.h"
#include "gate/quick_picker.cuh"

namespace moegraph::detail {

// `Rows` rows in a warp's registers. To pick, the whole warp works on each row, with N consecutive
// experts a lane. Then each row has a share of the lanes, one for each pick, so that the weights
// and stores of all are paid for once.
//
// Quick keys settle nearly every row. One that they leave open is picked again as an ExactRow.
template <int N, int Rows>
class RegisterRows {
 public:
  static constexpr int kRows = Rows;
  using Call = DenseGate;

  static Call call_for(const GateParams& params, int rows_per_block) {
    return dense_gate(params, N, rows_per_block);
  }

  // The whole warp calls it, for the rows from `first` on and before `end`. `scratch` is its
  // kPoppedWords. A kernel that has other work between the three steps takes them itself.
  MOEGRAPH_DEVICE static void gate(const DenseGate& call, int first, int end, Key* scratch) {
    RegisterRows rows(call, first, end);
    rows.start_loads();
    rows.pick(scratch);
    rows.write();
  }

  MOEGRAPH_DEVICE RegisterRows(const DenseGate& call, int first, int end)
      : d_(call),
        first_(first),
        end_(end),
        // Spare lanes repeat the last experts, and equal keys are popped together.
        first_expert_(std::min(lane_id() * N, d_.experts - N)),
        present_(Rows == 1 || first + Lanes::row() < end),
        row_(present_ ? first + Lanes::row() : first),
        source_(row_) {}

  // The logits, the bias and the padding are all asked for before any is needed.
  MOEGRAPH_DEVICE void start_loads() {
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r)
      load(logits_[r], r == 0 ? first_ : std::min(first_ + r, end_ - 1));
    if (d_.has(kBias)) load_bias(bias_);
    live_rows_ = d_.host_count;
    if (d_.has(kMayPad)) read_padding();
  }

  MOEGRAPH_DEVICE void pick(Key* scratch) {
    d_.traits = kept_in_register(d_.traits);
    d_.k = kept_in_register(d_.k);
    const QuickPicks quick = QuickPicker<N, Rows>(d_, first_expert_).pick(logits_, bias_, scratch);
    id_ = quick.id;
    logit_ = picked_logit();
    if (__ballot_sync(kFullWarp, quick.open_rows != 0 || d_.has(kNoQuickKeys | kNeedsTotal)) != 0)
      settle_exactly(d_.has(kNoQuickKeys) ? ~0U : quick.open_rows);
  }

  MOEGRAPH_DEVICE void write() const {
    const float own = numerator();
    const float sum = sum_over_picks(column() < d_.k ? own : 0.0F);
    if (!has_column()) return;
    if (d_.has(kPlain)) {  // what the rest comes to for such a call
      const Finding found{false, Status::kOk};
      return store(found, id_, found.weight(own, sum, d_.scale), false);
    }
    const Finding found{is_padded(), has_source() ? status_ : Status::kEmpty};
    const float routed = found.weight(own, d_.has(kRenormalize) ? sum : total_, d_.scale);
    const float shared = found.padded ? 0.0F : d_.shared_weight;
    const bool is_routed = column() < d_.k;
    const int id = is_routed ? found.id(column(), id_) : expert();
    store(found, found.padded && d_.has(kSkip) ? -1 : id, is_routed ? routed : shared,
          d_.has(kWideIds));
    if (!d_.has(kTotals)) return;
    if (!found.padded && is_routed) add_atomically(d_.pick_totals[id], 1);
    if (column() == 0) add_atomically(d_.row_totals[static_cast<int>(found.reported())], 1);
  }

  // This lane's entry of the results, known after pick(): its columns are the k picks, then the
  // shared experts.
  MOEGRAPH_DEVICE bool has_column() const { return present_ && column() < d_.picks; }
  MOEGRAPH_DEVICE int row() const { return row_; }
  MOEGRAPH_DEVICE static int column() { return Lanes::pick(); }
  MOEGRAPH_DEVICE bool is_padded() const { return row_ >= live_rows_ || flag_ != 0; }
  MOEGRAPH_DEVICE int expert() const {
    return column() < d_.k ? id_ : d_.experts - d_.k + column();
  }

 private:
  using enum DenseGate::Trait;
  using Lanes = RowLanes<Rows>;

  MOEGRAPH_DEVICE void read_padding() {
    if (d_.device_count != nullptr) live_rows_ = *d_.device_count;
    flag_ = flag_of(row_);
    if (!d_.has(kMirror) || __ballot_sync(kFullWarp, is_padded()) == 0) return;

    if (is_padded()) source_ = 0;
    MOEGRAPH_UNROLL
    for (int r = 0; r < Rows; ++r) load(logits_[r], Lanes::of_row(r, source_));
  }

  MOEGRAPH_DEVICE unsigned flag_of(int row) const {
    return d_.has(kFlagsPadding) ? d_.is_padding[row] : 0;
  }
  MOEGRAPH_DEVICE bool has_source() const {
    return !is_padded() || (d_.has(kMirror) && live_rows_ > 0 && flag_of(0) == 0);
  }

  MOEGRAPH_DEVICE const char* start_of(unsigned row) const {
    return d_.logits + std::size_t{row} * d_.row_bytes;
  }
  MOEGRAPH_DEVICE static std::size_t offset_of(unsigned expert, unsigned bytes) {
    return std::size_t{expert} * bytes;
  }
  MOEGRAPH_DEVICE void load(Packed<N>& logits, int row) const {
    logits.load(start_of(row) + offset_of(first_expert_, d_.logit_bytes), d_.has(kFloat32), 0);
  }
  MOEGRAPH_DEVICE void load_bias(Packed<N>& bias) const {
    bias.load(d_.bias + offset_of(first_expert_, d_.bias_bytes), d_.has(kFloat32Bias), 0);
  }

  // Unlike read_float(), it has no branch: the warp would wait in there for the load.
  MOEGRAPH_DEVICE float picked_logit() const {
    const bool wanted = Lanes::kWidth == kUsualPicks || column() < d_.k;
    const bool wide = d_.has(kFloat32);
    const char* address = start_of(source_) + offset_of(id_, d_.logit_bytes);
    std::uint32_t bits = 0;
    if (wanted && wide) bits = read_input(reinterpret_cast<const std::uint32_t*>(address));
    if (wanted && !wide) bits = read_input(reinterpret_cast<const std::uint16_t*>(address));
    if (d_.has(kFloat16)) return to_float(Float16{static_cast<std::uint16_t>(bits)});
    return float_of(wide ? bits : bits << 16);
  }

  // Also finds the softmax's denominator, for which quick keys are no help.
  MOEGRAPH_DEVICE void settle_exactly(unsigned open_rows) {
    d_.traits &= ~kPlain;  // the status may be any
    const bool is_open = Lanes::is_own_row_in_any(open_rows);
    const bool is_due = present_ && has_source() && (is_open || d_.has(kNeedsTotal));
    const unsigned open_lanes = __ballot_sync(kFullWarp, is_open);
    MOEGRAPH_NO_UNROLL
    for (unsigned due = __ballot_sync(kFullWarp, is_due && column() == 0); due != 0;
         due &= due - 1) {
      // Else the compiler tests all traits before the loop, and runs out of predicate registers.
      d_.traits = kept_in_register(d_.traits);
      const int leader = lowest_bit(due);
      const bool is_own = lane_id() - column() == leader;
      Packed<N> logits{};
      load(logits, __shfl_sync(kFullWarp, source_, leader));
      const ExactRow<N> row(d_, logits.unpack(d_.dtype()));
      if (is_own) total_ = row.scorer().total;
      if ((open_lanes >> leader & 1U) == 0) continue;

      Packed<N> bias{};
      if (d_.has(kBias)) load_bias(bias);
      const int id = row.pick_best(bias.unpack(d_.bias_dtype()), column());
      if (!is_own) continue;
      status_ = row.status();
      peak_ = row.scorer().softmax.peak;
      id_ = Finding{false, status_}.id(std::min(column(), d_.k - 1), id);
      logit_ = capped(picked_logit());
    }
  }

  MOEGRAPH_DEVICE float numerator() const {
    if (d_.has(kSigmoid)) return sigmoid_by_fma(logit_);
    if (!d_.has(kSoftmax)) return sqrt_softplus(logit_);
    // Where quick keys settle a softmax, its first pick is the peak.
    return exp_nonpositive(logit_ - larger(peak_, Lanes::of_pick(0, logit_)));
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

  MOEGRAPH_DEVICE void store(Finding found, int id, float weight, bool wide_ids) const {
    if (column() == 0) d_.status[row_] = found.reported();
    const int at = row_ * d_.columns + column();
    if (wide_ids) {
      reinterpret_cast<std::int64_t*>(d_.ids)[at] = id;
    } else {
      reinterpret_cast<std::int32_t*>(d_.ids)[at] = id;
    }
    d_.weights[at] = weight;
  }

  DenseGate d_;  // a copy, so that some fields can stay in registers
  int first_;
  int end_;
  int first_expert_;
  std::array<Packed<N>, Rows> logits_;
  Packed<N> bias_;

  // Of this lane's own row and pick.
  bool present_;
  int row_;
  int source_;
  int live_rows_ = 0;
  unsigned flag_ = 0;
  Status status_ = Status::kOk;  // of the source
  int id_ = 0;
  float logit_ = 0.0F;
  float peak_ = -kInfinity;
  float total_ = 1.0F;
};

}  // namespace moegraph::detail
