#include "capture/add.h"

#include "moegraph/detail/launch.cuh"
#include "moegraph/detail/simt.cuh"

namespace moegraph::test {
namespace {

__global__ void add_kernel(Add add) {
  for (std::int64_t i = detail::thread_id(); i < add.size; i += detail::block_size()) add(i);
}

}  // namespace

void add_on_gpu(const Add& add, Stream stream) {
  detail::launch("add", add_kernel, {}, stream, add);
}

}  // namespace moegraph::test
