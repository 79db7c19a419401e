// The passes of a HostRow that find where a filter cuts.

#include <cmath>

#include "sample/cpu/row.h"

namespace moegraph::detail {
namespace {

// For a row with fewer finite logits than top-k asks for.
constexpr Cut kAllFinite{-kLargest, kLastIndex + 1};

std::uint64_t count_of(std::span<const float> values) { return values.size(); }

}  // namespace

Rank HostRow::last_by_count(int k) {
  const Cut cut = cut_by_count(k);
  return cut.ties == kAllFinite.ties ? kLastFinite : last_of(cut);
}

HostShortlist HostRow::shortlist(int k) {
  Cut cut = cut_by_count(k);
  TileBuffer buffer;
  std::array<int, kTileSize> found;
  int count = 0;
  for (const int tile : tiles_reaching(cut.value)) {
    const float floor = cut.ties > 0 ? cut.value : just_above(cut.value);
    if (peaks_[tile] < floor) continue;
    const std::span<const float> logits = logits_.tile(tile, buffer);
    const int hits =
        simd_.find(logits.data(), static_cast<int>(logits.size()), floor, found.data());
    for (const int at : std::span(found).first(hits)) {
      if (capped(logits[at]) == cut.value && cut.ties-- <= 0) continue;
      ranks_[count++] = rank_of(key_of(logits[at]), tile * kTileSize + at);
    }
  }
  return {std::span(ranks_).first(count), softmax_};
}

Cut HostRow::cut_by_count(int k) {
  float* const room = room_for(tiles_);
  const std::span peaks(room, simd_.keep(peaks_.data(), tiles_, -kLargest, room));
  // k tiles reach the k-th peak, so k tokens do.
  const float floor =
      std::ssize(peaks) < k ? -kLargest : find_cut(peaks, room + room_size_, k, count_of).value;
  const std::span<float> values = values_from(floor);
  if (std::ssize(values) < k) return kAllFinite;
  return find_cut(values, values.data() + room_size_, k, count_of);
}

Rank HostRow::last_by_mass(Mass needed, Rank last) {
  const Mass total = mass(last);
  if (total < needed) return last;
  const std::span<float> values =
      values_from(std::max(Prefix(last).last_value, negligible_below(total - needed)));
  return last_of(
      find_cut(values, values.data() + room_size_, needed, [&](std::span<const float> some) {
        Mass sum = 0;
        const auto size = static_cast<int>(some.size());
        for (int i = 0; i < size; i += kMaxMassRun) {
          sum += simd_.mass(&some[i], std::min(kMaxMassRun, size - i), softmax_);
        }
        return sum;
      }));
}

// A logit below which even a whole vocabulary of tokens would weigh less than `excess`.
float HostRow::negligible_below(Mass excess) const {
  const Mass share = excess / (Mass{4} * p_.vocabulary);
  const float floor = softmax_.peak + std::log(static_cast<float>(share) / kPeakMass) /
                                          softmax_.inverse_temperature;
  // The factors of two leave room for rounding.
  return share > 0 && softmax_.mass(floor) <= 2 * share ? floor : -kLargest;
}

Rank HostRow::last_of(Cut cut) const {
  const float highest = cut.value == kLargest ? kInfinity : cut.value;
  const auto ties = [&](float logit) { return int{logit >= cut.value} & int{logit <= highest}; };
  TileBuffer buffer;
  for (int tile = 0; tile < tiles_; ++tile) {
    if (peaks_[tile] < cut.value) continue;
    const std::span<const float> logits = logits_.tile(tile, buffer);
    int count = 0;
    for (const float logit : logits) count += ties(logit);
    if (count < cut.ties) {
      cut.ties -= count;
      continue;
    }
    for (int at = 0; at < std::ssize(logits); ++at) {
      cut.ties -= ties(logits[at]);
      if (cut.ties == 0) return rank_of(key_of(cut.value), tile * kTileSize + at);
    }
  }
  return rank_of(key_of(cut.value), p_.vocabulary - 1);
}

std::span<const int> HostRow::tiles_reaching(float floor) {
  reaching_.resize(tiles_);
  return std::span(reaching_).first(simd_.find(peaks_.data(), tiles_, floor, reaching_.data()));
}

// The logits at or above `floor`, capped.
std::span<float> HostRow::values_from(float floor) {
  const std::span<const int> tiles = tiles_reaching(floor);
  float* const values = room_for(static_cast<int>(tiles.size()) * kTileSize);
  TileBuffer buffer;
  int count = 0;
  for (const int tile : tiles) {
    const std::span<const float> logits = logits_.tile(tile, buffer);
    count += simd_.keep(logits.data(), static_cast<int>(logits.size()), floor, values + count);
  }
  return {values, values + count};
}

// Two buffers for find_cut, the second room_size_ after the first.
float* HostRow::room_for(int values) {
  if (values + kSpill > room_size_) {
    room_size_ = values + kSpill;
    room_ =
        std::make_unique_for_overwrite<float[]>(std::size_t{2} * room_size_);  // NOLINT(*-c-arrays)
  }
  return room_.get();
}

}  // namespace moegraph::detail
