#pragma once

#include "sample/cuda/quick_mass.cuh"
#include "sample/cuda/ranked_list.cuh"
#include "sample/policy.h"

namespace moegraph::detail {

// What top-p needs: the exact mass, or until that is asked for a quick mass of its base.
struct LazyNeeded {
  Mass exact = 0;
  Rank base = 0;
  float quick_base = 0.0F;

  MOEGRAPH_DEVICE Mass least() const { return exact != 0 ? exact : bound(-1.0F); }
  MOEGRAPH_DEVICE Mass most() const { return exact != 0 ? exact : bound(1.0F); }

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
  MOEGRAPH_DEVICE DeviceShortlist(Row& row, const Softmax& softmax, int size)
      : row_(row), own_(weigh_sorted(softmax, size)) {
    if (own_.rank != 0) shared().masses_through[thread_id()] = own_.ahead + own_.mass;
    __syncthreads();
  }

  MOEGRAPH_DEVICE Mass mass(Rank last) const {
    return shared().masses_through[count(own_.rank >= last) - 1];
  }

  MOEGRAPH_DEVICE void keep(const LazyNeeded& needed, Rank last) {
    needed_ = needed;
    if (own_.rank < last) own_ = {};
  }

  MOEGRAPH_DEVICE Rank last() {
    if (count(is_kept() && is_doubtful()) > 0) row_.exactly(needed_);
    return shared().sorted[count(is_kept()) - 1];
  }

  // Whether a doubtful token is kept matters only if it wins.
  MOEGRAPH_DEVICE int race(const Noise& noise) {
    Rank entry = 0;
    if (is_kept()) {
      const int token = index_in(own_.rank);
      entry = 2 * race_entry(own_.mass, noise.words(Noise::kToken, token)[0], token) +
              (is_doubtful() ? 1 : 0);
    }
    Rank leader = block_max(entry);
    if (leader % 2 != 0) {
      row_.exactly(needed_);
      leader = block_max(is_kept() ? entry : 0);
    }
    return index_in(leader / 2);
  }

 private:
  MOEGRAPH_DEVICE static int count(bool vote) { return __syncthreads_count(vote ? 1 : 0); }
  MOEGRAPH_DEVICE bool is_kept() const { return own_.rank != 0 && own_.ahead < needed_.most(); }
  MOEGRAPH_DEVICE bool is_doubtful() const { return own_.ahead >= needed_.least(); }

  Row& row_;
  ListEntry own_;
  LazyNeeded needed_;
};

}  // namespace moegraph::detail
