#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "moegraph/detail/simt.cuh"
#include "moegraph/detail/strided.h"

namespace moegraph::detail {

// N words that move as one vector, or as several of 16 bytes.
template <int N>
struct alignas(std::min(4 * N, 16)) Packet {
  std::array<std::uint32_t, N> words;
};

// Reads a row of floats of any dtype and stride, in runs of N that start at multiples of N.
// The dtype costs one uniform branch a run, where a template argument would triple the kernels.
template <int N>
class RowReader {
 public:
  using Floats = std::array<float, N>;

  // A load in flight. The thread waits for it only in values(), so several can overlap.
  struct Pending {
    Packet<N / 2> low, high;  // 16-bit floats need only the first
  };

  MOEGRAPH_DEVICE RowReader(const AnyStrided& matrix, std::int64_t row, int size)
      : RowReader(matrix, row * matrix.layout.row_stride, matrix.layout.column_stride, size) {}
  MOEGRAPH_DEVICE RowReader(const AnyStrided& vector, int size)
      : RowReader(vector, 0, vector.layout.row_stride, size) {}

  MOEGRAPH_DEVICE int size() const { return size_; }

  MOEGRAPH_DEVICE int dense() const { return dense_; }
  MOEGRAPH_DEVICE bool holds(DType dtype) const { return dtype_ == static_cast<int>(dtype); }

  // For a reader that holds `dtype`: in the copy, the compiler knows that.
  MOEGRAPH_DEVICE RowReader known_as(DType dtype) const {
    RowReader copy = *this;
    copy.dtype_ = static_cast<int>(dtype);
    return copy;
  }

  MOEGRAPH_DEVICE void load(Pending& run, int first) const {
    const bool wide = holds(DType::kFloat32);
    const auto* packets = reinterpret_cast<const Packet<N / 2>*>(
        data_ + static_cast<unsigned>(first * (wide ? 4 : 2)));
    if (first < dense_) run.low = read_input(packets);
    if (wide && first < dense_) run.high = read_input(packets + 1);
  }

  // Of a run before dense().
  MOEGRAPH_DEVICE Floats unpack(const Pending& run) const {
    Floats values = std::bit_cast<Floats>(run);
    if (holds(DType::kBFloat16)) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) {
        const std::uint32_t pair = run.low.words[i / 2];
        values[i] = float_of(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
      }
    } else if (holds(DType::kFloat16)) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) {
        const std::uint32_t pair = run.low.words[i / 2];
        values[i] = to_float(Float16{static_cast<std::uint16_t>(pair >> (i % 2 * 16))});
      }
    }
    return values;
  }

  // Of any run. Elements past the row are -Inf, and were not touched.
  MOEGRAPH_DEVICE Floats values(const Pending& run, int first) const {
    if (first < dense_) return unpack(run);
    if (first < size_) return gather(*this, first);
    Floats beyond;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) beyond[i] = -kInfinity;
    return beyond;
  }

  MOEGRAPH_DEVICE Floats read(int first) const {
    Pending run{};
    load(run, first);
    return values(run, first);
  }

  MOEGRAPH_DEVICE float at(int index) const {
    if (holds(DType::kBFloat16)) return to_float(element<BFloat16>(index));
    if (holds(DType::kFloat32)) return element<float>(index);
    if (holds(DType::kFloat16)) return to_float(element<Float16>(index));
    return static_cast<float>(element<double>(index));
  }

 private:
  // Only a vector, whose offset is 0, may be float64.
  MOEGRAPH_DEVICE RowReader(const AnyStrided& tensor, std::int64_t offset, std::int64_t stride,
                            int size)
      : data_(tensor.layout.data + offset * (tensor.dtype == DType::kFloat32 ? 4 : 2)),
        stride_(stride),
        size_(size),
        dtype_(static_cast<int>(tensor.dtype)) {
    const bool aligned = reinterpret_cast<std::uintptr_t>(data_) % alignof(Pending) == 0;
    dense_ = stride == 1 && aligned && !holds(DType::kFloat64) ? size & -N : 0;
  }

  template <class T>
  MOEGRAPH_DEVICE T element(int index) const {
    return read_input(reinterpret_cast<const T*>(data_) + index * stride_);
  }

  template <class T>
  MOEGRAPH_DEVICE Pending gather_as(int first, T beyond) const {
    std::array<T, sizeof(Pending) / sizeof(T)> elements{};
    std::int64_t offset = first * stride_;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i, offset += stride_) {
      const auto* row = reinterpret_cast<const T*>(data_);
      elements[i] = i < size_ - first ? read_input(row + offset) : beyond;
    }
    return std::bit_cast<Pending>(elements);
  }

  // A float64 bias is rare, and must not decide how many registers a kernel needs.
  MOEGRAPH_DEVICE Floats gather_one_by_one(int first) const {
    Floats values{};
    MOEGRAPH_NO_UNROLL
    for (int index = first; index < first + N; ++index) {
      MOEGRAPH_UNROLL
      for (int i = 0; i + 1 < N; ++i) values[i] = values[i + 1];
      values[N - 1] = index < size_ ? static_cast<float>(element<double>(index)) : -kInfinity;
    }
    return values;
  }

  // Inlined, its N addresses would be hoisted out of the callers' loops and fill the registers.
  MOEGRAPH_OUT_OF_LINE static Floats gather(RowReader row, int first) {
    if (row.holds(DType::kFloat64)) return row.gather_one_by_one(first);
    if (row.holds(DType::kFloat32)) return row.unpack(row.gather_as(first, -kInfinity));
    const std::uint16_t minus_infinity = row.holds(DType::kFloat16) ? 0xFC00 : 0xFF80;
    return row.unpack(row.gather_as(first, minus_infinity));
  }

  const char* data_;
  std::int64_t stride_;
  int size_;
  int dense_ = 0;  // runs before it are loaded as vectors
  int dtype_;      // a byte would be widened at each use
};

}  // namespace moegraph::detail
