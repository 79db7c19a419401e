#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <span>
#include <vector>

#include "sample/adjust.h"
#include "sample/policy.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace {

Mass mass_of(Rank rank, Softmax softmax) { return softmax.mass(value_of(key_in(rank))); }

// The best few ranks of a row, best first.
class HostShortlist {
 public:
  HostShortlist(std::span<const Rank> ranks, Softmax softmax) : ranks_(ranks), softmax_(softmax) {}

  Mass mass(Rank last) const {
    Mass sum = 0;
    for (const Rank rank : ranks_) sum += rank >= last ? mass_of(rank, softmax_) : 0;
    return sum;
  }

  void keep(Mass needed, Rank last) {
    std::size_t kept = 0;
    for (Mass ahead = 0; kept < ranks_.size() && ahead < needed && ranks_[kept] >= last; ++kept) {
      ahead += mass_of(ranks_[kept], softmax_);
    }
    ranks_ = ranks_.first(kept);
  }

  Rank last() const { return ranks_.back(); }

  int race(const Noise& noise) const {
    Rank leader = 0;
    for (const Rank rank : ranks_) {
      leader = std::max(leader, token_entry(0, noise, index_in(rank), mass_of(rank, softmax_)));
    }
    return index_in(leader);
  }

 private:
  std::span<const Rank> ranks_;
  Softmax softmax_;
};

// The passes of policy.h on one thread. The first keeps each tile's peak, and the others skip the
// tiles that cannot matter.
class HostRow {
 public:
  explicit HostRow(const SampleParams& params)
      : p_(params), tiles_(ceil_div(params.vocabulary, kTileSize)), peaks_(tiles_) {}

  void move_to(std::int64_t row) { row_ = row; }
  static bool is_writer() { return true; }
  float logit(int token) const { return logits_[token]; }
  void set_softmax(Softmax softmax) {
    softmax_ = softmax;
    raced_last_ = 0;
  }

  Summary summarize(bool adjusted) {
    logits_ = float_row(p_.logits, row_, p_.vocabulary, widened_);
    if (adjusted) adjust();
    Summary summary;
    for (int tile = 0; tile < tiles_; ++tile) {
      const Summary part = simd_.summarize(start_of(tile), size_of(tile));
      peaks_[tile] = part.peak();
      summary.add(part);
    }
    return summary;
  }

  Rank best() const {
    const auto tile = static_cast<int>(std::ranges::find(peaks_, softmax_.peak) - peaks_.begin());
    std::array<int, kTileSize> found;
    simd_.find(start_of(tile), size_of(tile), softmax_.peak, found.data());
    return rank_at(tile * kTileSize + found[0]);
  }

  Mass mass(Rank last) const {
    if (last == raced_last_) return raced_mass_;
    const Prefix prefix(last);
    Mass sum = 0;
    for (int tile = 0; tile < tiles_; ++tile) sum += tile_mass(tile, prefix);
    return sum;
  }

  Rank last_by_count(int k) { return select(k) ? ranks_.back() : kLastFinite; }

  HostShortlist shortlist(int k) {
    select(k);
    std::ranges::sort(ranks_, std::greater<>());
    return {ranks_, softmax_};
  }

  // Quickselect by mass.
  Rank last_by_mass(Mass needed, Rank last) {
    collect(last);
    std::span<Rank> range = ranks_;
    while (range.size() > 1) {
      const std::span<Rank> better = range.first(range.size() / 2);
      std::ranges::nth_element(range, better.end(), std::greater<>());
      const Mass ahead = HostShortlist(better, softmax_).mass(last);
      range = ahead >= needed ? better : range.subspan(better.size());
      if (ahead < needed) needed -= ahead;
    }
    return range.front();
  }

  Candidates race(Rank last, int races, const Noise& noise) {
    const Prefix prefix(last);
    Candidates winners{};
    raced_last_ = last;
    raced_mass_ = 0;
    for (int tile = 0; tile < tiles_; ++tile) {
      const Mass mass = tile_mass(tile, prefix);
      raced_mass_ += mass;
      enter_tile(winners, races, noise, tile, mass);
    }
    for (int race = 0; race < races; ++race) {
      const int tile = index_in(winners[race]);
      Rank leader = 0;
      for (int token = tile * kTileSize; token < tile * kTileSize + size_of(tile); ++token) {
        if (!prefix.holds(logits_[token], token)) continue;
        leader = std::max(leader, token_entry(race, noise, token, softmax_.mass(logits_[token])));
      }
      winners[race] = rank_at(index_in(leader));
    }
    return winners;
  }

  Rank first_within(const Candidates& candidates, Mass needed) const {
    for (const Rank candidate : candidates) {
      if (mass(candidate) - mass_of(candidate, softmax_) < needed) return candidate;
    }
    return 0;
  }

  void write_filtered(Rank last) const {
    const Prefix prefix(last);
    with_float_type(p_.filtered.dtype, [&]<class T>(T) {
      for (std::int64_t i = 0; i < p_.columns; ++i) {
        const bool kept = i < p_.vocabulary && prefix.holds(logits_[i], static_cast<int>(i));
        *p_.filtered.address<T>(row_, i) = stored_logit<T>(kept ? logits_[i] : -kInfinity);
      }
    });
  }

 private:
  const float* start_of(int tile) const { return logits_ + std::ptrdiff_t{tile} * kTileSize; }
  int size_of(int tile) const { return std::min(kTileSize, p_.vocabulary - tile * kTileSize); }
  Rank rank_at(int token) const { return rank_of(key_of(logits_[token]), token); }

  void adjust() {
    if (logits_ != widened_.data()) widened_.assign(logits_, logits_ + p_.vocabulary);
    logits_ = widened_.data();
    const Adjuster adjuster(p_, row_);
    for (int first = 0; first < p_.vocabulary; first += kTokensPerWord) {
      const Adjuster::Changes changes = adjuster.changes_from(first);
      for (std::uint32_t rest = changes.banned | changes.seen; rest != 0; rest &= rest - 1) {
        const int bit = std::countr_zero(rest);
        const int token = first + bit;
        if (token < p_.vocabulary)
          widened_[token] = adjuster.adjusted(widened_[token], token, changes, bit);
      }
    }
  }

  // Tokens up to the prefix's last index may equal its last value; those after must exceed it.
  Mass tile_mass(int tile, const Prefix& prefix) const {
    if (peaks_[tile] < prefix.last_value) return 0;
    const int size = size_of(tile);
    const int split = std::clamp(prefix.last_index + 1 - tile * kTileSize, 0, size);
    Mass sum = split > 0 ? simd_.mass(start_of(tile), split, prefix.last_value, softmax_) : 0;
    if (split < size) {
      sum += simd_.mass(start_of(tile) + split, size - split,
                        std::nextafter(prefix.last_value, kInfinity), softmax_);
    }
    return sum;
  }

  void collect(Rank last) {
    const Prefix prefix(last);
    std::array<int, kTileSize> found;
    ranks_.clear();
    for (int tile = 0; tile < tiles_; ++tile) {
      if (peaks_[tile] < prefix.last_value) continue;
      const int count = simd_.find(start_of(tile), size_of(tile), prefix.last_value, found.data());
      for (const int offset : std::span(found).first(count)) {
        const Rank rank = rank_at(tile * kTileSize + offset);
        if (rank >= last) ranks_.push_back(rank);
      }
    }
  }

  // Leaves the k best finite ranks in ranks_, the k-th last. False if there are fewer.
  bool select(int k) {
    Rank bound = kLastFinite;
    if (k <= tiles_) {  // k tiles reach the k-th peak, so k tokens do
      ranks_.clear();
      for (int tile = 0; tile < tiles_; ++tile) {
        ranks_.push_back(rank_of(key_of(peaks_[tile]), tile * kTileSize + kTileSize - 1));
      }
      std::ranges::nth_element(ranks_, ranks_.begin() + k - 1, std::greater<>());
      bound = std::max(bound, ranks_[k - 1]);
    }
    collect(bound);
    if (std::ssize(ranks_) < k) return false;
    std::ranges::nth_element(ranks_, ranks_.begin() + k - 1, std::greater<>());
    ranks_.resize(k);
    return true;
  }

  const SampleParams& p_;
  const RowKernels& simd_ = row_kernels();
  int tiles_;
  std::vector<float> peaks_, widened_;
  std::vector<Rank> ranks_;
  std::int64_t row_ = 0;
  const float* logits_ = nullptr;
  Softmax softmax_{};
  Rank raced_last_ = 0;  // a race sums its prefix on the way, and top-p often asks for that next
  Mass raced_mass_ = 0;
};

}  // namespace

void run_on_cpu(const SampleParams& params, const Threads& threads) {
  threads.parallel_for(params.rows, rows_per_task(params.vocabulary),
                       [&](std::int64_t begin, std::int64_t end) {
                         HostRow row(params);
                         for (std::int64_t index = begin; index < end; ++index) {
                           row.move_to(index);
                           sample_row(row, params, index);
                         }
                       });
}

}  // namespace moegraph::detail
