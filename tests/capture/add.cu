#include "capture/add.h"

#include "moegraph/detail/launch.cuh"
#include "moegraph/detail/simt.cuh"

namespace moegraph::test {
namespace {

__global__ void add_kernel(Add add) {
  for (std::int64_t i = detail::thread_id(); i < add.size; i += detail::block_size()) add(i);
}

__global__ void add_at_kernel(AddAt add) {
  if (detail::thread_id() == 0) add();
}

}  // namespace

void add_on_gpu(const Add& add, Stream stream) {
  detail::launch("add", add_kernel, {}, stream, add);
}

void add_on_gpu(const AddAt& add, Stream stream) {
  detail::launch("add_at", add_at_kernel, {}, stream, add);
}

}  // namespace moegraph::test
