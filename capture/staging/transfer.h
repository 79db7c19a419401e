#pragma once

// One tensor's share of a staging launch, as both the kernel and its CPU twin see it.

#include <cstddef>
#include <cstdint>
#include <span>

#include "moegraph/detail/portable.h"
#include "moegraph/stream.h"
#include "moegraph/tensor.h"

namespace moegraph::detail {

// The widest access that a GPU thread makes. As a fill, it holds one element over and over.
struct alignas(16) Word {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
};

// One side of a transfer is always a buffer of ours, and so dense. It is counted in units: the
// first `copied` of them pair up with the strided side, and the rest are filled.
struct Transfer {
  Word fill;
  std::byte* dense = nullptr;
  std::byte* strided = nullptr;
  std::int64_t copied = 0;
  std::int64_t total = 0;
  std::int64_t sizes[Dims::kMaxRank] = {};    // innermost first
  std::int64_t strides[Dims::kMaxRank] = {};  // in bytes
  int rank = 0;
  std::uint8_t unit_bytes = 1;
  bool to_dense = true;

  MOEGRAPH_HD std::byte* strided_unit(std::int64_t unit) const {
    std::int64_t offset = 0;
    for (int axis = 0; axis + 1 < rank; ++axis) {
      offset += unit % sizes[axis] * strides[axis];
      unit /= sizes[axis];
    }
    return strided + offset + unit * strides[rank - 1];
  }
};

// Sixteen tensors and the live count.
inline constexpr int kMaxTransfers = 17;

// Pairs `strided` with the first elements of `dense`, in as few axes and as wide units as their
// layouts allow. An empty `strided` leaves only the fill.
Transfer plan_transfer(const TensorView& strided, const TensorView& dense);

void transfer_on_cpu(std::span<const Transfer> transfers, const Threads& threads);
void transfer_on_gpu(std::span<const Transfer> transfers, Stream stream);

}  // namespace moegraph::detail
