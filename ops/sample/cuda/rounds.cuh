#pragma once

// What a lane holds at one time in the first pass: its runs of a few consecutive tiles. A Round
// has:
//   kTiles
//   kIsLean                        whether a fetch without tests is worth its code
//   fetch(token, wanted)           starts the loads; run i is -Inf unless wanted(i)
//   open(token)                    waits for them, and gives the runs' peaks
//   weigher(token, peaks, scale)   given the tiles' peaks, a function from i to run i's weight

#include <array>
#include <cstdint>
#include <type_traits>

#include "sample/cuda/logits.cuh"
#include "sample/cuda/quick_mass.cuh"

namespace moegraph::detail {

// A round that takes its runs from a reader, unchanged.
template <class Reader>
class ReaderRound {
 public:
  static constexpr bool kIsLean = !std::is_same_v<Reader, Logits>;
  static constexpr int kTiles = kIsLean ? 5 : 3;

  MOEGRAPH_DEVICE explicit ReaderRound(const Reader& reader) : reader_(reader) {}

  template <class Wanted>
  MOEGRAPH_DEVICE void fetch(int token, const Wanted& wanted) {
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTiles; ++i) fetched_[i] = reader_.fetch(token + i * kTileSize, wanted(i));
  }

  MOEGRAPH_DEVICE std::array<float, kTiles> open(int token) {
    std::array<float, kTiles> peaks;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      opened_[i] = reader_.open(fetched_[i], token + i * kTileSize);
      peaks[i] = opened_[i].peak();
    }
    return peaks;
  }

  MOEGRAPH_DEVICE auto weigher(int /*token*/, const std::array<Key, kTiles>& peaks,
                               float scale) const {
    return
        [this, peaks, scale](int i) { return TileWeigher(peaks[i], scale)(opened_[i].values()); };
  }

 protected:
  Reader reader_;
  std::array<typename Reader::Fetched, kTiles> fetched_{};
  std::array<typename Reader::Opened, kTiles> opened_{};
};

// Of a dense row with edits, or with a contiguous mask or history, of which a run has one byte. The
// runs stay packed: the few tokens whose logits change are taken out, and read one by one.
template <DType Type>
class AdjustedRound : ReaderRound<PlainReader<Type>> {
  using Plain = ReaderRound<PlainReader<Type>>;

 public:
  using Plain::kIsLean;
  using Plain::kTiles;

  MOEGRAPH_DEVICE AdjustedRound(PlainReader<Type> reader, bool has_edits)
      : Plain(reader),
        allowed_bytes_(adjuster().allowed_bytes()),
        seen_bytes_(adjuster().seen_bytes()),
        has_edits_(has_edits) {}

  template <class Wanted>
  MOEGRAPH_DEVICE void fetch(int token, const Wanted& wanted) {
    const std::size_t first = static_cast<unsigned>(token) / kRunSize;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      const std::size_t byte = first + i * kWarpSize;
      kept_[i] = !wanted(i) ? 0 : allowed_bytes_ != nullptr ? allowed_bytes_[byte] : 0xFF;
      seen_[i] = wanted(i) && seen_bytes_ != nullptr ? seen_bytes_[byte] : 0;
    }
    Plain::fetch(token, wanted);
  }

  MOEGRAPH_DEVICE std::array<float, kTiles> open(int token) {
    changed_ = 0;
    if (seen_bytes_ != nullptr || has_edits_) take_out_changed(token);
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTiles; ++i) keep_only(kept_[i], this->fetched_[i]);
    auto peaks = Plain::open(token);
    for_each_changed(token, [&](int run, float logit) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < kTiles; ++i)
        peaks[i] = i == run ? larger_or_nan(peaks[i], logit) : peaks[i];
    });
    return peaks;
  }

  MOEGRAPH_DEVICE auto weigher(int token, const std::array<Key, kTiles>& peaks, float scale) const {
    std::array<float, kTiles> of_changed{};
    for_each_changed(token, [&](int run, float logit) {
      const float weight = TileWeigher(select(peaks, run), scale)(logit);
      MOEGRAPH_UNROLL
      for (int i = 0; i < kTiles; ++i) of_changed[i] += i == run ? weight : 0.0F;
    });
    return [of_changed, of_others = Plain::weigher(token, peaks, scale)](int i) {
      return of_others(i) + of_changed[i];
    };
  }

 private:
  MOEGRAPH_DEVICE void take_out_changed(int token) {
    // Most rounds have no edit, which lane i makes sure of for tile i.
    if (has_edits_ &&
        __ballot_sync(kFullWarp,
                      lane_id() < kTiles && has_edits_near(token + lane_id() * kTileSize)) != 0) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < kTiles; ++i) {
        const int first = token + i * kTileSize;
        if (has_edits_near(first)) seen_[i] |= edited_among(first, kRunSize);
      }
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      changed_ |= std::uint64_t{kept_[i] & seen_[i]} << i * kRunSize;
      kept_[i] &= ~seen_[i];
    }
  }

  // Calls `visit(i, logit)` for each token that was taken out of run i.
  template <class Visit>
  MOEGRAPH_DEVICE void for_each_changed(int token, const Visit& visit) const {
    MOEGRAPH_NO_UNROLL
    for (std::uint64_t left = changed_; left != 0;) {
      const unsigned bit = 63 - __clzll(static_cast<long long>(left));
      left ^= std::uint64_t{1} << bit;
      const auto run = static_cast<int>(bit / kRunSize);
      const int own = token + run * kTileSize + static_cast<int>(bit % kRunSize);
      float logit = this->reader_.at(own);
      // An unseen token has an edit, which overwrites this.
      if (seen_bytes_ != nullptr) logit = adjuster().penalized(logit, own);
      if (has_edits_ && has_edits_near(own)) logit = with_edits(std::array{logit}, own)[0];
      visit(run, logit);
    }
  }

  // Makes -Inf of the other tokens.
  MOEGRAPH_DEVICE static void keep_only(unsigned kept, PackedRun& run) {
    const std::uint32_t banned = minus_infinities(Type).low.words[0];
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize / 2; ++i) {
      std::uint32_t& word = run.low.words[i];
      if constexpr (Type == DType::kFloat32) {
        if ((kept >> i & 1U) == 0) word = banned;
        if ((kept >> (i + kRunSize / 2) & 1U) == 0) run.high.words[i] = banned;
      } else {
        // The product is two copies of the byte, with the pair's bits at places 15 and 31.
        const std::uint32_t halves = signs_of_halves(kept * (0x40008000U >> 2 * i));
        word = (word & halves) | (banned & ~halves);
      }
    }
  }

  const std::uint8_t* allowed_bytes_;  // either may be null
  const std::uint8_t* seen_bytes_;
  bool has_edits_;
  std::array<unsigned, kTiles> kept_{};
  std::array<unsigned, kTiles> seen_{};  // or edited
  std::uint64_t changed_ = 0;            // a byte for each run
};

}  // namespace moegraph::detail
