#pragma once

#include <cstdint>

#include "moegraph/detail/portable.h"
#include "moegraph/stream.h"

namespace moegraph::test {

// The kernel that the steps of these tests are made of. `right` repeats to fill `size`.
struct Add {
  int* sum;
  const int* left;
  const int* right;
  std::int64_t size;
  std::int64_t right_size;

  MOEGRAPH_HD void operator()(std::int64_t i) const { sum[i] = left[i] + right[i % right_size]; }
};

// Adds 1 to the cache at each of the slots, which may repeat.
struct AddAt {
  int* cache;
  const int* slots;
  std::int64_t size;

  MOEGRAPH_HD void operator()() const {
    for (std::int64_t i = 0; i < size; ++i) ++cache[slots[i]];
  }
};

void add_on_gpu(const Add& add, Stream stream);
void add_on_gpu(const AddAt& add, Stream stream);

}  // namespace moegraph::test
