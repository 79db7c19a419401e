#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "moegraph/tensor.h"

namespace moegraph::detail {

// A bump allocator over chunks that never move, since graphs hold their addresses. After a rewind,
// the same requests get the same addresses and fit without growth.
class Arena {
 public:
  explicit Arena(Device device) : device_(device) {}

  std::int64_t capacity() const { return capacity_; }
  void rewind();

  // Back to a capacity that it had before. No graph may use what came since.
  void shrink_to(std::int64_t capacity);

  // Nothing if the arena would have to grow and may not.
  std::optional<Tensor> take(DType dtype, const Dims& shape, bool may_grow);

 private:
  Device device_;
  std::vector<Tensor> chunks_;
  std::size_t current_ = 0;
  std::int64_t used_ = 0;  // bytes of the current chunk
  std::int64_t capacity_ = 0;
};

}  // namespace moegraph::detail
