#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "sample/cuda/best_tokens.cuh"
#include "sample/cuda/filtered.cuh"
#include "sample/cuda/first_pass.cuh"
#include "sample/cuda/kept.cuh"
#include "sample/cuda/races.cuh"
#include "sample/cuda/select.cuh"
#include "sample/cuda/shortlist.cuh"
#include "sample/policy.h"

namespace moegraph::detail {

// The passes of policy.h for the threads of a row: a block, or a cluster of them. Every thread gets
// each result, so all take the same branches.
class DeviceRow {
 public:
  using Needed = LazyNeeded;

  // Touches no global memory.
  MOEGRAPH_DEVICE DeviceRow(const SampleLaunch& call, int row)
      : call_(call), logits_(call.params, row) {
    if (thread_id() == block_size() - 1) shared().counters = {};
    clear_histogram<false>();
  }

  MOEGRAPH_DEVICE bool is_writer() const { return cluster().rank() == 0 && thread_id() == 0; }
  MOEGRAPH_DEVICE float logit(int token) const { return logits_.at(token); }
  MOEGRAPH_DEVICE void set_softmax(Softmax softmax) { softmax_ = softmax; }
  MOEGRAPH_DEVICE bool tries_one_first() const { return call_.tries_one_first; }

  MOEGRAPH_DEVICE Summary summarize() {
    const int warp = uniform(warp_id());
    if (warp < RowSettings::kParts && lane_id() == 0)
      shared().settings.read(warp, call_.params, logits_.row());
    // The noise is needed last, so nothing waits for it before the pass is over.
    const int noise_part = warp - RowSettings::kParts;
    std::int64_t noise_word = 0;
    if (noise_part == 0 || noise_part == 1)
      noise_word = RowSettings::read_noise(noise_part, call_.params, logits_.row());

    const bool waits = call_.reads_settings_first;
    if (waits) {
      await_settings();
      if (uniform<unsigned>(settings().route) == RowSettings::kPadded) return {};
      if (call_.params.has_edits && !list_edits(call_.params, logits_.row())) {
        if (thread_id() == 0) shared().settings.route = RowSettings::kPadded;  // for the writer
        return {};
      }
      logits_.set_adjusted(true);
    }
    const auto get_ready = [&] {
      if (!waits) await_settings();
      return uniform(settings().weighing * kLog2E);
    };
    logits_.with_first_reader([&]<class Reader>(const Reader& reader) {
      fill_tile_table<std::is_same_v<Reader, Logits> ? 4 : 5>(reader, tiles(), cluster(),
                                                              call_.tiles_per_warp, get_ready);
    });
    if ((noise_part == 0 || noise_part == 1) && lane_id() == 0)
      shared().settings.noise_words[noise_part] = noise_word;
    cluster().sync();
    return summarize_table();
  }

  MOEGRAPH_DEVICE Summary summarize_raw() {
    logits_.set_adjusted(false);
    refill_tile_table(logits_, cluster(), call_.tiles_per_warp, 0.0F);
    return summarize_table();
  }

  // A warp finds it in the best tile. Only the writer's does, unless all need the rank.
  MOEGRAPH_DEVICE Rank best() const {
    if (uniform(warp_id()) != 0 && !call_.params.needs_last) return best_tile_;
    const int token = index_in(best_tile_) + lane_id() * kRunSize;
    Run run;
    logits_.with_reader([&](const auto& reader) {
      run = reader.open(reader.fetch(token, token < reader.size()), token).values();
    });
    int place = kLastIndex - token;
    MOEGRAPH_UNROLL
    for (int i = kRunSize - 1; i >= 0; --i) place = run[i] == softmax_.peak ? i : place;
    return rank_of(key_in(best_tile_), kLastIndex) |
           warp_max(static_cast<Key>(kLastIndex - token - place));
  }

  MOEGRAPH_DEVICE Mass mass(Rank last) const {
    return exact_mass_of_prefix(logits_, cluster(), softmax_, last);
  }

  MOEGRAPH_DEVICE Needed needed(const RowSettings& /*settings*/, Rank base) {
    weigh(base);
    return {0, base, quick_total(tiles(), QuickSoftmax::of(softmax_), base)};
  }

  MOEGRAPH_DEVICE Mass exactly(Needed& needed) const {
    if (needed.exact == 0) needed.exact = settings().needed(mass(needed.base));
    return needed.exact;
  }

  MOEGRAPH_DEVICE Rank last_by_count(int k) const {
    // Seldom do more than four tokens a tile lie above the lowest of the tiles' peaks.
    return cut_by_count(logits_, cluster(), best_tile_, k,
                        k > 4 * tiles()
                            ? TileBound{-kLargest, 0}
                            : bound_by_tiles(tiles(), softmax_.peak, std::min(k, tiles())));
  }

  MOEGRAPH_DEVICE Rank last_by_mass(Mass needed, Rank last) const {
    // A peaked row's cut seldom lies among tokens with less than e^-8 of the best one's mass.
    const float guess = softmax_.peak - 8.0F * approximate_reciprocal(softmax_.inverse_temperature);
    return select_rank<true>(logits_, cluster(), softmax_, {last, best_tile_},
                             std::max(last, rank_of(key_of_finite(guess), kLastIndex)), needed);
  }

  MOEGRAPH_DEVICE DeviceShortlist<DeviceRow> shortlist(int k) {
    return {*this, softmax_, sort_best(logits_, cluster(), tiles(), best_tile_, k)};
  }

  template <class Visit>
  MOEGRAPH_DEVICE void for_each_best(int n, const Visit& visit) const {
    const int size = sort_best_again(logits_, cluster(), best_tile_, n);
    const int place = thread_id();
    if (cluster().rank() == 0 && place < n) visit(place, place < size ? shared().sorted[place] : 0);
  }

  MOEGRAPH_DEVICE Candidates race(Rank last, int races, const Noise& noise) {
    weigh(last);
    return races == 1 ? race<1>(last, noise) : race<kRaces>(last, noise);
  }

  MOEGRAPH_DEVICE Rank first_within(const Candidates& candidates, int races, Needed& needed) const {
    const QuickSoftmax quick = QuickSoftmax::of(softmax_);
    const float ahead =
        races == 1
            ? quick_share_ahead<1>(logits_, cluster(), quick, candidates, needed.quick_base)
            : quick_share_ahead<kRaces>(logits_, cluster(), quick, candidates, needed.quick_base);
    const float excess = ahead - settings().top_p();
    const float margin = margin_of_share(settings().top_p(), tiles());
    const unsigned surely = __ballot_sync(kFullWarp, excess < -margin);
    const unsigned perhaps = __ballot_sync(kFullWarp, excess <= margin && lane_id() < races);
    MOEGRAPH_NO_UNROLL
    for (unsigned left = perhaps; left != 0; left &= left - 1) {
      const Rank candidate = select(candidates, lowest_bit(left));
      if ((surely >> lowest_bit(left) & 1U) != 0) return candidate;
      const Mass through = mass(candidate);
      if (through - softmax_.mass_of_capped(value_of(key_in(candidate))) < exactly(needed))
        return candidate;
    }
    return 0;
  }

  MOEGRAPH_DEVICE void write_filtered(Rank last) const {
    write_filtered_runs(logits_, cluster(), last);
  }
  MOEGRAPH_DEVICE void write_kept(Rank last) const { write_kept_words(logits_, cluster(), last); }

 private:
  MOEGRAPH_DEVICE static const RowSettings& settings() { return shared().settings; }
  MOEGRAPH_DEVICE Cluster cluster() const { return {call_.cluster_size}; }
  MOEGRAPH_DEVICE int tiles() const { return call_.tiles; }

  MOEGRAPH_DEVICE void await_settings() const {
    cluster().await_start();
    __syncthreads();
    if (thread_id() == block_size() - 1) {
      shared().settings.settle(call_.params);
      shared().weighed_last = settings().weighing != 0.0F ? kLastFinite : 0;
    }
    __syncthreads();
  }

  // A row with a NaN or +Inf is read again, with care.
  MOEGRAPH_DEVICE Summary summarize_table() {
    const auto find_peak = [&] {
      // Halves of a word cost less to make and to compare than a Rank.
      std::uint64_t own = 0;
      for_each_entry(tiles(), [&](int tile) {
        own = std::max(own,
                       std::uint64_t{tile_table()[tile].peak} << 32 | ~static_cast<unsigned>(tile));
      });
      own = block_max(own);
      best_tile_ = rank_of(static_cast<Key>(own >> 32),
                           static_cast<int>(~static_cast<unsigned>(own)) * kTileSize);
    };
    find_peak();
    if (key_in(best_tile_) >= kInfinityKey) {
      logits_.set_cleans(true);
      refill_tile_table(logits_, cluster(), call_.tiles_per_warp, settings().weighing * kLog2E);
      find_peak();
    }
    return {value_of(key_in(best_tile_)), logits_.cleans()};
  }

  MOEGRAPH_DEVICE void weigh(Rank last) {
    if (last == shared().weighed_last) return;
    weigh_prefix(logits_, cluster(), QuickSoftmax::of(softmax_).scale, last);
  }

  template <int Races>
  MOEGRAPH_DEVICE Candidates race(Rank last, const Noise& noise) const {
    return race_tokens<Races>(logits_, softmax_, last, noise,
                              race_tiles<Races>(logits_, softmax_, last, noise));
  }

  const SampleLaunch& call_;
  Logits logits_;
  Softmax softmax_{};
  Rank best_tile_ = 0;
};

}  // namespace moegraph::detail
