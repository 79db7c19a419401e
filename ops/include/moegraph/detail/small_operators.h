#pragma once

// What a model does between its products, for graphs on a CPU. Each product drives torch's code out
// of the caches, and one of its operators on a few rows then takes 5 to 70 microseconds.
//
// All give torch's bits, except for the sign and payload of a NaN. Each returns false, and submits
// nothing, for a dtype or layout that it does not take, and for sizes that repay torch's set-up.

#include <cstdint>
#include <optional>

#include "moegraph/stream.h"
#include "moegraph/tensor.h"

namespace moegraph::detail {

enum class Pointwise : std::uint8_t { kCopy, kNeg, kRsqrt, kAdd, kSub, kMul, kDiv };

// Computes in float32 and rounds once. The inputs have the shape of `out`, and share no memory with
// it. A copy within one dtype takes any dtype.
bool pointwise(Pointwise function, const TensorView& a, const std::optional<TensorView>& b,
               const TensorView& out, HostStream& stream);

// Copies `source` to the slice of `target`'s first axis that the int64 `index` names at that time.
// One outside it throws std::out_of_range.
bool copy_to_slice(const TensorView& source, const TensorView& index, const TensorView& target,
                   HostStream& stream);

// Of contiguous float32 `x` [rows, size], summed in the order of torch's x86 kernel.
bool row_means(const TensorView& x, const TensorView& out, HostStream& stream);

}  // namespace moegraph::detail
