#pragma once

#include "sample/cuda/quick_race.cuh"
#include "sample/cuda/ranked_list.cuh"
#include "sample/policy.h"

namespace moegraph::detail {

// What top-p needs: the exact mass, or until that is asked for a quick mass of its base.
struct LazyNeeded {
  Mass exact = 0;
  Rank base = 0;
  float quick_base = 0.0F;

  // The least and the most that the exact one can be.
  MOEGRAPH_DEVICE std::array<Mass, 2> bounds() const {
    if (exact != 0) return {exact, exact};
    return {bound(-1.0F), bound(1.0F)};
  }

 private:
  MOEGRAPH_DEVICE Mass bound(float side) const {
    return shared().settings.needed(
        static_cast<Mass>(quick_base * fmaf(side, kQuickTotalError, 1.0F) * kPeakMass));
  }
};

// The Shortlist of policy.h: thread i has the i-th best token. Each block has a copy of its own.
template <class Row>
class DeviceShortlist {
 public:
  // The last threads draw the noise while the first ones add up the masses.
  MOEGRAPH_DEVICE DeviceShortlist(Row& row, const Softmax& softmax, int size)
      : row_(row), size_(size) {
    if (const int place = block_size() - 1 - thread_id(); place < size) {
      shared().speeds[place] =
          quick_speed(word_of(shared().sorted[place], shared().settings.noise()));
    }
    own_ = weigh_sorted(softmax, size);
  }

  MOEGRAPH_DEVICE Mass mass(Rank last) const {
    if (last == kLastFinite) return mass_of_list_warps(size_);
    return block_sum<kPeakMassBits + 9>(own_.rank >= last ? own_.mass : 0);
  }

  MOEGRAPH_DEVICE void keep(const LazyNeeded& needed, Rank last) {
    needed_ = needed;
    const auto [least, most] = needed.bounds();
    is_kept_ = own_.rank >= last && own_.ahead < most;
    is_doubtful_ = is_kept_ && own_.ahead >= least;
  }

  MOEGRAPH_DEVICE Rank last() {
    if (count(is_doubtful_) > 0) resolve_doubts();
    return shared().sorted[count(is_kept_) - 1];
  }

  // Whether a doubtful token is kept matters only if it wins.
  MOEGRAPH_DEVICE int race(const Noise& noise) {
    static_assert(kMaxShortlist == kEntrants);
    if (const int warp = uniform(warp_id()); warp < kHeatsOfARace) {
      run_heat(0, warp,
               {is_kept_ ? static_cast<float>(own_.mass) : 0.0F,
                is_kept_ ? shared().speeds[thread_id()] : 0.0F, is_doubtful_,
                static_cast<std::uint32_t>(index_in(own_.rank))});
    }
    __syncthreads();
    const QuickResult result = result_of_race(0);
    return result.is_settled ? static_cast<int>(result.tag) : race_exactly(noise);
  }

 private:
  MOEGRAPH_DEVICE static std::uint32_t word_of(Rank rank, const Noise& noise) {
    return noise.words(Noise::kToken, index_in(rank))[0];
  }

  MOEGRAPH_DEVICE int race_exactly(const Noise& noise) {
    Rank entry = 0;
    if (is_kept_) {
      entry = 2 * race_entry(own_.mass, word_of(own_.rank, noise), index_in(own_.rank)) +
              (is_doubtful_ ? 1 : 0);
    }
    Rank leader = block_max(entry);
    if (leader % 2 != 0) {
      resolve_doubts();
      leader = block_max(is_kept_ ? entry : 0);
    }
    return index_in(leader / 2);
  }

  MOEGRAPH_DEVICE static int count(bool vote) { return __syncthreads_count(vote ? 1 : 0); }

  MOEGRAPH_DEVICE void resolve_doubts() {
    const Mass needed = row_.exactly(needed_);
    is_kept_ = is_kept_ && own_.ahead < needed;
    is_doubtful_ = false;
  }

  Row& row_;
  int size_;
  ListEntry own_;
  LazyNeeded needed_;
  bool is_kept_ = false;
  bool is_doubtful_ = false;  // kept, unless the exact mass that top-p needs says otherwise
};

}  // namespace moegraph::detail
