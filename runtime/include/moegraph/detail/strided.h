#pragma once

// What a kernel sees of a checked tensor of rank 2 or less.

#include <cstdint>
#include <optional>

#include "moegraph/detail/float16.h"
#include "moegraph/tensor.h"

namespace moegraph::detail {

template <class T>
struct Strided {
  T* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  Strided() = default;
  explicit Strided(const TensorView& view)
      : data(static_cast<T*>(view.data)),
        row_stride(view.rank() > 0 ? view.strides[0] : 0),
        column_stride(view.rank() > 1 ? view.strides[1] : 0) {}

  MOEGRAPH_HD std::int64_t offset(std::int64_t row, std::int64_t column) const {
    return row * row_stride + column * column_stride;
  }
  MOEGRAPH_HD auto& operator()(std::int64_t row, std::int64_t column = 0) const {
    return data[offset(row, column)];
  }
};

// A tensor whose dtype is known at run time only, which keeps kernel instantiations few.
// An absent optional tensor is false.
struct AnyStrided {
  Strided<char> layout;
  DType dtype = DType::kFloat32;

  AnyStrided() = default;
  explicit AnyStrided(const TensorView& view) : layout(view), dtype(view.dtype) {}
  explicit AnyStrided(const std::optional<TensorView>& view)
      : AnyStrided(view ? AnyStrided(*view) : AnyStrided()) {}

  MOEGRAPH_HD explicit operator bool() const { return layout.data != nullptr; }

  template <class T>
  MOEGRAPH_HD T* address(std::int64_t row, std::int64_t column = 0) const {
    return reinterpret_cast<T*>(layout.data) + layout.offset(row, column);
  }

  MOEGRAPH_HD float real(std::int64_t row, std::int64_t column = 0) const {
    if (dtype == DType::kFloat32) return *address<float>(row, column);
    if (dtype == DType::kBFloat16) return to_float(*address<BFloat16>(row, column));
    if (dtype == DType::kFloat16) return to_float(*address<Float16>(row, column));
    return static_cast<float>(*address<double>(row, column));
  }

  // To float32, float16 or bfloat16.
  MOEGRAPH_HD void set_real(std::int64_t row, std::int64_t column, float value) const {
    if (dtype == DType::kFloat32) {
      *address<float>(row, column) = from_float<float>(value);
    } else if (dtype == DType::kBFloat16) {
      *address<BFloat16>(row, column) = from_float<BFloat16>(value);
    } else {
      *address<Float16>(row, column) = from_float<Float16>(value);
    }
  }

  MOEGRAPH_HD std::int64_t integer(std::int64_t row, std::int64_t column = 0) const {
    if (dtype == DType::kInt32) return *address<std::int32_t>(row, column);
    if (dtype == DType::kUInt32) return *address<std::uint32_t>(row, column);
    return *address<std::int64_t>(row, column);
  }

  MOEGRAPH_HD void set_integer(std::int64_t row, std::int64_t column, std::int32_t value) const {
    if (dtype == DType::kInt64) {
      *address<std::int64_t>(row, column) = value;
    } else {
      *address<std::int32_t>(row, column) = value;
    }
  }
};

}  // namespace moegraph::detail
