#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "gate/params.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace {

static_assert(kMaxExperts <= kMaxMassRun && kMaxPicks % kSpill == 0);

// Gates rows one after another, on one thread's scratch.
class RowGate {
 public:
  explicit RowGate(const GateParams& params)
      : p_(params), widened_(params.experts), keys_(params.experts) {
    if (!p_.ranks_by_score()) return;
    scores_.resize(p_.experts);
    score_keys_.resize(p_.experts);
    bias_.resize(p_.experts);
    for (int e = 0; p_.bias && e < p_.experts; ++e) bias_[e] = p_.bias.real(e);
  }

  void run(std::int64_t row) {
    const std::int64_t source = p_.source_of(row);
    const Status found = source < 0 ? Status::kEmpty : choose(source);
    for (int pick = 0; pick < p_.k; ++pick) {
      p_.write_pick(row, pick, source != row, found, picks_[pick], numerators_[pick], divisor_);
    }
  }

 private:
  Status choose(std::int64_t row) {
    const float* logits = float_run(p_.logits, row, 0, p_.experts, widened_.data());
    const Summary summary = simd_.summarize(logits, p_.experts);
    if (summary.status() == Status::kEmpty) return Status::kEmpty;

    Scorer scorer{p_.scoring, {summary.peak()}};
    if (p_.needs_total()) scorer.set_total(simd_.mass(logits, p_.experts, scorer.softmax));
    if (!p_.forced_ids) {
      pick_best(logits, scorer);
    } else if (!take_forced(row)) {
      return Status::kEmpty;
    }
    for (int pick = 0; pick < p_.k; ++pick) picked_[pick] = logits[picks_[pick]];
    score(picked_.data(), round_up(p_.k, kSpill), scorer.softmax, 1.0F, numerators_.data());
    divisor_ = p_.divisor(scorer, numerators_.data());
    return summary.status();
  }

  bool take_forced(std::int64_t row) {
    for (int pick = 0; pick < p_.k; ++pick) {
      if (!p_.is_forced_id_valid(row, pick)) return false;
      picks_[pick] = static_cast<int>(p_.forced_ids.integer(row, pick));
    }
    return true;
  }

  void pick_best(const float* logits, const Scorer& scorer) {
    const int experts = p_.experts;
    if (p_.ranks_by_score()) {
      score(logits, experts, scorer.softmax, scorer.total, scores_.data());
      simd_.accumulate(bias_.data(), experts, 1.0F, scores_.data());
    }
    if (p_.sums_groups()) simd_.keys(scores_.data(), experts, score_keys_.data());
    if (p_.bias) {
      for (int e = 0; e < experts; ++e) scores_[e] = biased_rank_value(logits[e], scores_[e]);
    }
    simd_.keys(p_.bias ? scores_.data() : logits, experts, keys_.data());
    if (p_.groups > 1) drop_groups(p_.sums_groups() ? score_keys_ : keys_);
    simd_.top(keys_.data(), experts, p_.k, picks_.data());
  }

  void score(const float* logits, int size, Softmax softmax, float total, float* out) const {
    if (p_.scoring == Scoring::kSoftmax) {
      simd_.softmax(logits, size, softmax, total, out);
    } else if (p_.scoring == Scoring::kSigmoid) {
      simd_.sigmoid(logits, size, out);
    } else {
      simd_.sqrt_softplus(logits, size, out);
    }
  }

  void drop_groups(const std::vector<Key>& member_keys) {
    const std::ptrdiff_t size = p_.group_size();
    groups_.clear();
    for (int group = 0; group < p_.groups; ++group) {
      const auto [first, second] = simd_.best_two(&member_keys[group * size], p_.group_size());
      groups_.push_back(rank_of(BestTwo{first, second}.worth(p_.group_score), group));
    }
    const auto dropped = groups_.begin() + p_.top_groups;
    std::ranges::nth_element(groups_, dropped, std::greater<>());
    for (auto group = dropped; group != groups_.end(); ++group) {
      std::fill_n(keys_.begin() + index_in(*group) * size, size, kNoKey);
    }
  }

  const GateParams p_;  // a copy, which no store through an output can alias
  const RowKernels& simd_ = row_kernels();
  std::vector<float> widened_, bias_, scores_;
  std::vector<Key> keys_, score_keys_;
  std::vector<Rank> groups_;
  std::array<int, kMaxPicks> picks_{};
  std::array<float, kMaxPicks> picked_{}, numerators_{};
  float divisor_ = 0.0F;
};

}  // namespace

void run_on_cpu(const GateParams& params, const Threads& threads) {
  threads.parallel_for(params.rows, rows_per_task(params.experts),
                       [&](std::int64_t begin, std::int64_t end) {
                         RowGate gate(params);
                         for (std::int64_t row = begin; row < end; ++row) gate.run(row);
                       });
}

}  // namespace moegraph::detail
