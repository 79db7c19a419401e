#pragma once

// What the operations have in common. Each takes views, outputs that the caller owns and a stream.
// Each checks its arguments and throws std::invalid_argument before it launches anything, and none
// allocates device memory, synchronises or reads back, so all can be captured.

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>

#include "moegraph/tensor.h"

namespace moegraph {

// What an operation found in a row. Padded wins over empty, and empty over non-finite.
enum class Status : std::uint8_t {
  kOk = 0,
  kPadded = 1,     // its input was not used
  kNonFinite = 2,  // holds a NaN or +Inf logit; a result was still chosen
  kEmpty = 3,      // every logit is NaN or -Inf
};

// A host scalar is frozen into a graph; a tensor is read again on each replay.
template <class T>
using ScalarOrTensor = std::variant<T, TensorView>;

struct Padding {
  // Rows from here on are padded. A tensor has one int32 element. Clamped to [0, T].
  ScalarOrTensor<std::int64_t> num_valid = std::numeric_limits<std::int64_t>::max();
  std::optional<TensorView> is_padding;  // bool [T]
};

// What stands in the place of padding.
enum class Pad : std::uint8_t {
  kFirst,   // experts 0 to k - 1
  kMirror,  // the experts of row 0, so that padding wakes no further expert
  kSkip,    // -1, for consumers that know that marker
};

inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr std::int64_t kMaxPicks = 64;
inline constexpr std::int64_t kMaxBlockSize = 1024;
inline constexpr std::int64_t kMaxVocabulary = 1 << 20;

}  // namespace moegraph
