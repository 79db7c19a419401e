#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "sample/adjust.h"
#include "sample/race.h"

namespace moegraph::detail {

// Part of the definition of the draw, not a tuning: it selects between one race and two levels.
inline constexpr int kMaxShortlist = 256;

// One row's filters. They are read in parts, so that a GPU can give each to a warp and wait for
// all at once. Then settle() gives every value that a tensor can hold its meaning.
class alignas(8) RowFilters {
 public:
  static constexpr int kParts = 4;

  // A byte would be widened at each use.
  enum Route : std::uint32_t { kPadded, kGreedy, kShortlist, kWholeRow };

  Route route;     // the Row makes it kPadded
  float weighing;  // the inverse temperature if the row's whole mass will be asked for, else 0
  float inverse_temperature;
  int top_k;  // 0 keeps all

  // If so, the host can settle them.
  static bool are_same_for_all(const SampleParams& p) {
    return !p.temperature.tensor && !p.top_k.tensor && !p.top_p.tensor && !p.min_p.tensor;
  }

  MOEGRAPH_HD void read(int part, const SampleParams& p, std::int64_t row) {
    switch (part) {
      case 0:
        temperature_ = p.temperature(row);
        break;
      case 1: {
        const std::int64_t k = p.top_k(row);
        top_k = k > 0 && k < p.vocabulary ? static_cast<int>(k) : 0;
        break;
      }
      case 2:
        top_p_ = p.top_p(row);
        break;
      default:
        min_p_ = p.min_p(row);
    }
  }

  MOEGRAPH_HD void settle(const SampleParams& p) {
    const bool greedy =
        is_nan(temperature_) || temperature_ < 1e-5F || top_k == 1 || top_p_ <= 0.0F;
    route = greedy ? kGreedy : top_k > 0 && top_k <= kMaxShortlist ? kShortlist : kWholeRow;
    temperature_ = greedy ? 1.0F : fminf(temperature_, 1e30F);
    inverse_temperature = 1.0F / temperature_;
    over_ = p.top_p_over;
    const bool is_base_whole =
        has_top_p() && (over_ == TopPOver::kAll || (over_ == TopPOver::kTopK && top_k == 0));
    weighing =
        !greedy && (is_base_whole || (top_k == 0 && !has_min_p())) ? inverse_temperature : 0.0F;
  }

  MOEGRAPH_HD bool has_top_p() const { return top_p_ < 1.0F; }
  MOEGRAPH_HD bool is_top_p_over_all() const { return over_ == TopPOver::kAll; }

  MOEGRAPH_HD float top_p() const { return top_p_; }

  // The prefix that top-p is a share of, given those that top-k keeps, and top-k with min-p.
  MOEGRAPH_HD Rank top_p_base(Rank by_count, Rank with_min_p) const {
    return is_top_p_over_all() ? kLastFinite : over_ == TopPOver::kTopK ? by_count : with_min_p;
  }

  // Top-p keeps a token if less than this lies ahead of it. At least 1, so it keeps the best.
  MOEGRAPH_HD Mass needed(Mass of_base) const {
    return static_cast<Mass>(ceil(double{top_p_} * static_cast<double>(of_base)));
  }

  // The last rank that min-p keeps.
  MOEGRAPH_HD Rank min_p_last(float peak) const {
    if (!has_min_p()) return kLastFinite;
    const double logit = double{peak} + double{temperature_} * log_positive(fminf(min_p_, 1.0F));
    if (logit <= -kLargest) return kLastFinite;
    const auto nearest = static_cast<float>(logit);
    return rank_of(key_of(nearest) + (nearest < logit ? 1 : 0), kLastIndex);
  }

 private:
  MOEGRAPH_HD bool has_min_p() const { return min_p_ > 0.0F; }

  float temperature_, top_p_, min_p_;
  TopPOver over_;
};

struct RowSettings : RowFilters {
  Adjuster adjuster;                        // a GPU makes none for a plain call
  std::array<std::int64_t, 2> noise_words;  // the seed and the position

  MOEGRAPH_HD static std::int64_t read_noise(int word, const SampleParams& p, std::int64_t row) {
    return word == 0 ? p.seeds(row) : p.positions(row);
  }

  MOEGRAPH_HD Noise noise(std::uint32_t round = 0) const {
    return {static_cast<std::uint64_t>(noise_words[0]), static_cast<std::uint64_t>(noise_words[1]),
            round};
  }
};

}  // namespace moegraph::detail
