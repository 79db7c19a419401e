#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>

#include "moegraph/device.h"
#include "moegraph/dtype.h"

namespace moegraph {

// A shape or its strides, held inline so that views are free to copy.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}
  explicit Dims(std::span<const std::int64_t> values);

  int rank() const { return rank_; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + rank_; }
  std::int64_t product() const;

  void push_back(std::int64_t value);
  bool operator==(const Dims& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

// "[2, 3]".
std::string to_string(const Dims& dims);

// Memory that someone else owns. It must outlive the stream work, or the graph, that it is given
// to.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  Dims shape;
  Dims strides;  // in elements

  static TensorView contiguous(void* data, DType dtype, const Dims& shape, Device device);

  int rank() const { return shape.rank(); }
  std::int64_t numel() const { return shape.product(); }
  bool is_contiguous() const;
  TensorView first_rows(std::int64_t rows) const;
};

// A view that shares ownership of its memory. With no owner it is a plain view.
struct Tensor : TensorView {
  std::shared_ptr<void> owner;
};

}  // namespace moegraph
