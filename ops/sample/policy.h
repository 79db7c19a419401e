#pragma once

// What the sampler decides, written once. The CPU and CUDA paths each supply a Row, whose passes
// over the logits have results that no order of evaluation can change.
//
// Every filter keeps a prefix of the ranks, so a kept set is named by its last rank. A Row has:
//   Rank best()
//   Mass mass(last)
//   Rank last_by_count(k)                     the k-th finite rank, or kLastFinite if there is none
//   Rank last_by_mass(needed, last)           where the prefix first holds `needed`, or else `last`
//   Candidates race(last, races, noise)       the ranks of independent draws from a prefix
//   Rank first_within(candidates, needed)     the first with less than `needed` ahead of it, or 0
//   Shortlist shortlist(k)                    the k best, for k <= kMaxShortlist
// and a Shortlist has mass(last), keep(needed, last), last() and race(noise).

#include <cmath>
#include <cstdint>

#include "math/summary.h"
#include "sample/params.h"
#include "sample/race.h"

namespace moegraph::detail {

// Part of the definition of the draw, not a tuning: it selects between one race and two levels.
inline constexpr int kMaxShortlist = 256;

inline constexpr Mass kAllMass = ~Mass{0};

// Read before the logits, so that a GPU waits for all of them once and not for each in turn.
struct RowSettings {
  float temperature, top_p, min_p;
  std::int64_t seed, position, top_k;

  MOEGRAPH_HD RowSettings(const SampleParams& p, std::int64_t row)
      : temperature(p.temperature(row)),
        top_p(p.top_p(row)),
        min_p(p.min_p(row)),
        seed(p.seeds(row)),
        position(p.positions(row)),
        top_k(p.top_k(row)) {}
};

// One row's settings, with every value that a tensor can hold given its meaning.
struct RowFilters {
  bool greedy;
  int top_k;  // 0 keeps all
  bool has_top_p;
  float top_p;
  TopPOver top_p_over;
  Rank min_p_last = kLastFinite;
  Softmax softmax{};

  MOEGRAPH_HD RowFilters(const SampleParams& p, const RowSettings& settings, float peak)
      : top_p(settings.top_p), top_p_over(p.top_p_over) {
    const std::int64_t k = settings.top_k;
    const float requested = settings.temperature;
    top_k = k > 0 && k < p.vocabulary ? static_cast<int>(k) : 0;
    has_top_p = top_p < 1.0F;
    greedy = is_nan(requested) || requested < 1e-5F || top_k == 1 || top_p <= 0.0F;
    const float temperature = greedy ? 1.0F : fminf(requested, 1e30F);
    softmax = {peak, 1.0F / temperature};

    const float min_p = settings.min_p;
    if (min_p > 0.0F)
      min_p_last =
          last_at_or_above(double{peak} + double{temperature} * log_positive(fminf(min_p, 1.0F)));
  }

  MOEGRAPH_HD bool uses_shortlist() const { return top_k > 0 && top_k <= kMaxShortlist; }

  // The prefix that top-p is a share of, given the one that top-k kept.
  MOEGRAPH_HD Rank base_last(Rank top_k_last) const {
    if (top_p_over == TopPOver::kAll) return kLastFinite;
    return top_p_over == TopPOver::kTopK ? top_k_last : with_min_p(top_k_last);
  }
  MOEGRAPH_HD Rank with_min_p(Rank last) const { return last > min_p_last ? last : min_p_last; }

  // A token is kept if less than this lies ahead of it. At least 1, so the best always is.
  MOEGRAPH_HD Mass needed(Mass base) const {
    return static_cast<Mass>(ceil(double{top_p} * static_cast<double>(base)));
  }

 private:
  MOEGRAPH_HD static Rank last_at_or_above(double logit) {
    if (logit <= -kLargest) return kLastFinite;
    const auto nearest = static_cast<float>(logit);
    return rank_of(key_of(nearest) + (nearest < logit ? 1 : 0), kLastIndex);
  }
};

template <class Row>
MOEGRAPH_DEVICE auto kept_shortlist(Row& row, const RowFilters& filters) {
  auto list = row.shortlist(filters.top_k);
  Mass needed = kAllMass;
  if (filters.has_top_p) {
    needed = filters.needed(filters.top_p_over == TopPOver::kAll
                                ? row.mass(kLastFinite)
                                : list.mass(filters.base_last(kLastFinite)));
  }
  list.keep(needed, filters.min_p_last);
  return list;
}

template <class Row>
MOEGRAPH_DEVICE Rank top_k_last(Row& row, const RowFilters& filters) {
  return filters.top_k > 0 ? row.last_by_count(filters.top_k) : kLastFinite;
}

// The last rank that all the filters keep.
template <class Row>
MOEGRAPH_DEVICE Rank last_kept(Row& row, const RowFilters& filters) {
  if (filters.greedy) return row.best();
  if (filters.uses_shortlist()) return kept_shortlist(row, filters).last();
  const Rank by_count = top_k_last(row, filters);
  const Rank last = filters.with_min_p(by_count);
  if (!filters.has_top_p) return last;
  return row.last_by_mass(filters.needed(row.mass(filters.base_last(by_count))), last);
}

// Top-p is rejection sampling: a draw from a superset that lands in the kept set is a draw from
// that set. Only when all the candidates miss is the exact cut found, which bounds the worst case.
template <class Row>
MOEGRAPH_DEVICE int draw(Row& row, const RowFilters& filters, Noise noise) {
  if (filters.greedy) return index_in(row.best());
  if (filters.uses_shortlist()) return kept_shortlist(row, filters).race(noise);

  const Rank by_count = top_k_last(row, filters);
  Rank last = filters.with_min_p(by_count);
  MOEGRAPH_NO_UNROLL
  for (bool exact = !filters.has_top_p;; exact = true, ++noise.round) {
    const Candidates candidates = row.race(last, exact ? 1 : kRaces, noise);
    if (exact) return index_in(candidates[0]);
    const Mass needed = filters.needed(row.mass(filters.base_last(by_count)));
    // If all are rejected, the cut lies above them. Taken early, this frees their registers.
    MOEGRAPH_UNROLL
    for (int race = 0; race < kRaces; ++race)
      last = candidates[race] > last ? candidates[race] : last;
    const Rank accepted = row.first_within(candidates, needed);
    if (accepted != 0) return index_in(accepted);
    last = row.last_by_mass(needed, last);
  }
}

// The log-probability of `token`. `summary` and `last` are those of the distribution drawn from.
template <class Row>
MOEGRAPH_DEVICE float log_probability(Row& row, const SampleParams& p, int token, Summary summary,
                                      Softmax softmax, Rank last) {
  if (p.logprobs_of == LogprobsOf::kRaw) {
    if (p.adjusts()) summary = row.summarize(false);
    softmax = {summary.peak()};
    row.set_softmax(softmax);
    last = kLastFinite;
  }
  const float total = static_cast<float>(row.mass(last)) / kPeakMass;
  return fmaxf(softmax.exponent(row.logit(token)) - log_positive(total), -kLargest) + 0.0F;
}

// Does one row of either operation. Besides the passes, a Row has summarize(adjusted), which comes
// first and decides whether masks and penalties apply; logit(token); set_softmax();
// write_filtered(last); and is_writer(), true for one of the threads that run this.
template <class Row>
MOEGRAPH_DEVICE void sample_row(Row& row, const SampleParams& p, std::int64_t index) {
  constexpr Rank kNothing = rank_of(kNanKey, 0);  // as a Prefix, it holds no value
  const RowSettings settings(p, index);
  const bool padded = !p.filtered && p.mask.padded(index);
  const bool scored = p.logprobs.data != nullptr;
  const Summary summary = padded ? Summary{} : row.summarize(p.adjusts());
  if (!p.filtered && row.is_writer()) {
    p.status(index) = padded ? Status::kPadded : summary.status();
  }
  const auto write_sample = [&](int token, float logprob) {
    if (!row.is_writer()) return;
    p.tokens(index) = token;
    if (scored) p.logprobs(index) = logprob;
  };
  if (summary.status() == Status::kEmpty) {
    return p.filtered ? row.write_filtered(kNothing) : write_sample(0, 0.0F);
  }

  const RowFilters filters(p, settings, summary.peak());
  row.set_softmax(filters.softmax);
  const Noise noise{static_cast<std::uint64_t>(settings.seed),
                    static_cast<std::uint64_t>(settings.position)};
  const int token = p.filtered ? 0 : draw(row, filters, noise);
  const bool needs_last = p.filtered || (scored && p.logprobs_of == LogprobsOf::kProcessed);
  const Rank last = needs_last ? last_kept(row, filters) : kNothing;
  if (p.filtered) return row.write_filtered(last);
  write_sample(token,
               scored ? log_probability(row, p, token, summary, filters.softmax, last) : 0.0F);
}

}  // namespace moegraph::detail
