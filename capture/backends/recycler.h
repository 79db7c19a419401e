#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "moegraph/tensor.h"

namespace moegraph::detail {

// Hands out blocks again once their holders have let go, in the order of one stream: cudaMalloc is
// slow, and cudaFree waits for the device. A reuse touches neither the device nor the heap.
class Recycler {
 public:
  explicit Recycler(Device device) : device_(device) {}

  Tensor take(DType dtype, const Dims& shape);

 private:
  Device device_;
  std::map<std::int64_t, std::vector<Tensor>> blocks_;  // by size, oldest first
};

}  // namespace moegraph::detail
