#include "backends/release.h"

#include <utility>
#include <vector>

#include "moegraph/memory.h"

namespace moegraph::detail {
namespace {

using Resources = std::vector<std::shared_ptr<void>>;

// A plain pointer: static objects release their tensors after the thread's own are destroyed.
thread_local Resources* held = nullptr;

}  // namespace

void hold_releases() {
  if (held == nullptr) held = new Resources;
}

void resume_releases() { delete std::exchange(held, nullptr); }

void release(std::shared_ptr<void> resource) {
  if (held != nullptr) held->push_back(std::move(resource));
}

Tensor allocate_releasable(Device device, DType dtype, const Dims& shape) {
  Tensor tensor = allocate(device, dtype, shape);
  tensor.owner = std::shared_ptr<void>(
      tensor.data, [memory = tensor.owner](void* /*data*/) mutable { release(std::move(memory)); });
  return tensor;
}

}  // namespace moegraph::detail
