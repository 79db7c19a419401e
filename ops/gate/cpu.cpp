#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "gate/params.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace {

static_assert(kMaxExperts <= kMaxMassRun);

// Gates rows on one thread's scratch. The picks of several rows are scored together, since those
// of one seldom fill a vector and its exp is one long chain.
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

  void run(std::int64_t begin, std::int64_t end) {
    const int most = std::min(kBatchRows, kBatchPicks / p_.k);
    for (std::int64_t first = begin; first < end; first += most) {
      const auto rows = static_cast<int>(std::min<std::int64_t>(most, end - first));
      for (int i = 0; i < rows; ++i) choices_[i] = choose(first + i, i * p_.k);
      score(picked_.data(), rows * p_.k, {.peak = 0.0F}, 1.0F, picked_.data());
      write(first, rows);
    }
  }

 private:
  static constexpr int kBatchRows = 32;
  static constexpr int kBatchPicks = 256;

  struct Choice {
    Finding found;
    Scorer scorer{};
  };

  // Fills picks_ and picked_ from `at` on, unless there is nothing to choose.
  Choice choose(std::int64_t row, int at) {
    const std::int64_t source = p_.source_of(row);
    const Choice nothing{{.padded = source != row}};
    if (source < 0) return nothing;
    const float* logits = float_run(p_.logits, source, 0, p_.experts, widened_.data());
    const Summary summary = simd_.summarize(logits, p_.experts);
    if (summary.status() == Status::kEmpty) return nothing;

    Scorer scorer{p_.scoring, {summary.peak()}};
    if (p_.needs_total()) scorer.set_total(simd_.mass(logits, p_.experts, scorer.softmax));
    if (!p_.forced_ids) {
      pick_best(logits, scorer, &picks_[at]);
    } else if (!take_forced(source, &picks_[at])) {
      return nothing;
    }
    for (int i = at; i < at + p_.k; ++i) {
      const float logit = logits[picks_[i]];
      picked_[i] = p_.scoring == Scoring::kSoftmax ? scorer.softmax.exponent(logit) : logit;
    }
    return {{source != row, summary.status()}, scorer};
  }

  void write(std::int64_t first, int rows) const {
    const GateParams p = p_;  // stores through int pointers cannot alias a copy on the stack
    for (int i = 0, at = 0; i < rows; ++i, at += p.k) {
      const auto [found, scorer] = choices_[i];
      const float divisor = p.divisor(scorer, &picked_[at]);
      for (int pick = 0; pick < p.k; ++pick) {
        p.write_pick(first + i, pick, found, picks_[at + pick], picked_[at + pick], divisor);
      }
      for (int shared = 0; shared < p.shared_experts; ++shared) {
        p.write_shared(first + i, shared, found.padded);
      }
    }
  }

  bool take_forced(std::int64_t row, int* picks) const {
    for (int pick = 0; pick < p_.k; ++pick) {
      if (!p_.is_forced_id_valid(row, pick)) return false;
      picks[pick] = static_cast<int>(p_.forced_ids.integer(row, pick));
    }
    return true;
  }

  void pick_best(const float* logits, const Scorer& scorer, int* picks) {
    const int experts = p_.experts;
    if (p_.ranks_by_score()) {
      score(logits, experts, scorer.softmax, scorer.total, scores_.data());
      simd_.accumulate(bias_.data(), experts, 1.0F, scores_.data());
    }
    if (p_.sums_groups()) simd_.keys(scores_.data(), experts, score_keys_.data());
    if (p_.bias) {
      simd_.biased_keys(logits, scores_.data(), experts, keys_.data());
    } else {
      simd_.keys(logits, experts, keys_.data());
    }
    if (p_.groups > 1) drop_groups(p_.sums_groups() ? score_keys_ : keys_);
    simd_.top(keys_.data(), experts, p_.k, picks);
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
    worths_.resize(p_.groups);
    best_groups_.resize(p_.groups);
    for (int group = 0; group < p_.groups; ++group) {
      const auto [first, second] = simd_.best_two(&member_keys[group * size], p_.group_size());
      worths_[group] = BestTwo{first, second}.worth(p_.group_score);
    }
    if (p_.top_groups <= kMaxPicks) {
      simd_.top(worths_.data(), p_.groups, p_.top_groups, best_groups_.data());
    } else {
      std::iota(best_groups_.begin(), best_groups_.end(), 0);
      std::ranges::nth_element(best_groups_, best_groups_.begin() + p_.top_groups, std::greater<>(),
                               [&](int group) { return rank_of(worths_[group], group); });
    }
    kept_keys_.assign(p_.experts, kNoKey);
    for (const int group : std::span(best_groups_).first(p_.top_groups)) {
      std::copy_n(&keys_[group * size], size, &kept_keys_[group * size]);
    }
    keys_.swap(kept_keys_);
  }

  const GateParams& p_;
  const RowKernels& simd_ = row_kernels();
  std::vector<float> widened_, bias_, scores_;
  std::vector<Key> keys_, score_keys_, kept_keys_, worths_;
  std::vector<int> best_groups_;
  std::array<Choice, kBatchRows> choices_{};
  std::array<int, kBatchPicks> picks_{};
  std::array<float, kBatchPicks> picked_{};  // logits, less the peak for softmax; then numerators
};

}  // namespace

void run_on_cpu(const GateParams& params, const Threads& threads) {
  constexpr int kRowCost = 256;  // what a row costs besides its experts, counted in experts
  threads.parallel_for(
      params.rows, rows_per_task(params.experts + kRowCost),
      [&](std::int64_t begin, std::int64_t end) { RowGate(params).run(begin, end); });
  if (!params.totals) return;
  run_on_cpu(
      TallyParams{params.status, params.ids, params.totals, params.rows, params.k, params.experts},
      threads);
}

}  // namespace moegraph::detail
