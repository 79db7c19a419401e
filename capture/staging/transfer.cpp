#include "staging/transfer.h"

#include <bit>

namespace moegraph::detail {
namespace {

// Drops axes of size 1, and merges each axis that continues the one within it.
void collapse_axes(const TensorView& view, Transfer& transfer) {
  int& rank = transfer.rank;
  for (int axis = view.rank() - 1; axis >= 0 && view.numel() > 0; --axis) {
    if (view.shape[axis] == 1) continue;
    const std::int64_t stride = view.strides[axis] * size_of(view.dtype);
    if (rank > 0 && stride == transfer.sizes[rank - 1] * transfer.strides[rank - 1]) {
      transfer.sizes[rank - 1] *= view.shape[axis];
    } else {
      transfer.sizes[rank] = view.shape[axis];
      transfer.strides[rank++] = stride;
    }
  }
  if (rank == 0) {
    transfer.sizes[0] = view.numel();
    transfer.strides[rank++] = size_of(view.dtype);
  }
}

// The largest power of two, up to a Word, that divides every address and length of the transfer.
std::int64_t widest_unit(const Transfer& transfer, std::int64_t dense_bytes) {
  std::uint64_t bits = sizeof(Word) | dense_bytes | transfer.sizes[0] * transfer.strides[0];
  bits |= reinterpret_cast<std::uintptr_t>(transfer.dense);
  bits |= reinterpret_cast<std::uintptr_t>(transfer.strided);
  for (int axis = 1; axis < transfer.rank; ++axis) bits |= transfer.strides[axis];
  return std::int64_t{1} << std::countr_zero(bits);
}

}  // namespace

Transfer plan_transfer(const TensorView& strided, const TensorView& dense) {
  const std::int64_t element = size_of(dense.dtype);
  Transfer transfer;
  transfer.dense = static_cast<std::byte*>(dense.data);
  if (strided.numel() > 0) transfer.strided = static_cast<std::byte*>(strided.data);
  collapse_axes(strided, transfer);

  std::int64_t unit = element;
  if (transfer.strides[0] == element) {
    unit = widest_unit(transfer, dense.numel() * element);
    transfer.sizes[0] = transfer.sizes[0] * element / unit;
    transfer.strides[0] = unit;
  }
  transfer.unit_bytes = static_cast<std::uint8_t>(unit);
  transfer.copied = strided.numel() * element / unit;
  transfer.total = dense.numel() * element / unit;
  return transfer;
}

}  // namespace moegraph::detail
