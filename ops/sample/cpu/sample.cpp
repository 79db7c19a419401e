#include <atomic>

#include "sample/cpu/row.h"

namespace moegraph::detail {

Summary HostRow::summarize() {
  if (padded_) return {};
  // One core fetches two distant runs at once faster than it fetches one.
  constexpr int kRuns = 2;
  std::atomic<bool> has_nan = false;
  share_tiles(128, [&](int begin, int end) {
    TileBuffer buffer;
    bool any_nan = false;
    const int run = ceil_div(end - begin, kRuns);
    for (int start = begin; start < begin + run; ++start) {
      for (int tile = start; tile < end; tile += run) {
        const std::span<const float> logits = logits_.tile(tile, buffer);
        const Summary part = simd_.summarize(logits.data(), static_cast<int>(logits.size()));
        peaks_[tile] = part.largest;
        any_nan |= part.has_nan;
      }
    }
    if (any_nan) has_nan = true;
  });
  return {simd_.summarize(peaks_.data(), tiles_).largest, has_nan};
}

void HostRow::cut_off(std::span<const float> logits, int first, const Prefix& prefix,
                      float* out) const {
  const auto size = static_cast<int>(logits.size());
  const int split = ties_held(prefix, first, size);
  simd_.cut_off(logits.data(), split, prefix.last_value, out);
  simd_.cut_off(logits.data() + split, size - split, just_above(prefix.last_value), out + split);
}

void HostRow::write_filtered(Rank last) const {
  const Prefix prefix(last);
  const std::int64_t step = p_.filtered.layout.column_stride;
  const bool stays_in_range = p_.history.size == 0 && !p_.has_edits;  // of the dtype
  with_float_type(p_.filtered.dtype, [&]<class T>(T) {
    T* const out = p_.filtered.address<T>(row_);
    const auto ban = [=, banned = stored_logit<T>(-kInfinity)](std::int64_t from, std::int64_t to) {
      for (std::int64_t i = from; i < to; ++i) out[i * step] = banned;
    };
    share_tiles(64, [&](int begin, int end) {
      TileBuffer buffer;
      for (int tile = begin; tile < end; ++tile) {
        const int first = tile * kTileSize;
        const int size = std::min(kTileSize, p_.vocabulary - first);
        if (peaks_[tile] < prefix.last_value) {
          ban(first, first + size);
          continue;
        }
        cut_off(logits_.tile(tile, buffer), first, prefix, buffer.data());
        if (step == 1 && stays_in_range) {
          simd_.narrow(buffer.data(), size, p_.filtered.dtype, out + first);
        } else {
          for (int i = 0; i < size; ++i) out[(first + i) * step] = stored_logit<T>(buffer[i]);
        }
      }
    });
    ban(p_.vocabulary, p_.columns);
  });
}

void HostRow::write_kept(Rank last) const {
  constexpr int kWordsOfATile = kTileSize / kTokensPerWord;
  const Prefix prefix(last);
  const int words = ceil_div(p_.vocabulary, kTokensPerWord);
  share_tiles(64, [&](int begin, int end) {
    TileBuffer buffer;
    std::array<int, kTileSize> found;
    for (int tile = begin; tile < end; ++tile) {
      std::array<std::uint32_t, kWordsOfATile> bits{};
      if (peaks_[tile] >= prefix.last_value) {
        const std::span<const float> logits = logits_.tile(tile, buffer);
        cut_off(logits, tile * kTileSize, prefix, buffer.data());
        const int hits =
            simd_.find(buffer.data(), static_cast<int>(logits.size()), -kLargest, found.data());
        for (const unsigned at : std::span(found).first(hits))
          bits[at / kTokensPerWord] |= 1U << at % kTokensPerWord;
      }
      const int first = tile * kWordsOfATile;
      for (int i = 0; i < std::min(kWordsOfATile, words - first); ++i)
        p_.kept(row_, first + i) = bits[i];
    }
  });
}

void run_on_cpu(const SampleParams& params, const Threads& threads) {
  const auto run = [&](std::int64_t begin, std::int64_t end) {
    HostRow row(params, params.rows == 1 ? &threads : nullptr);
    for (std::int64_t index = begin; index < end; ++index) {
      RowSettings settings{};
      for (int part = 0; part < RowSettings::kParts; ++part) settings.read(part, params, index);
      for (const int word : {0, 1})
        settings.noise_words[word] = RowSettings::read_noise(word, params, index);
      settings.settle(params);
      settings.adjuster = {params, index};
      row.move_to(index, settings);
      sample_row(row, params, index, settings);
    }
  };
  if (params.rows == 1) return run(0, 1);
  threads.parallel_for(params.rows, rows_per_task(params.vocabulary), run);
}

}  // namespace moegraph::detail
