#include "backends/recycler.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "backends/release.h"
#include "errors.h"

namespace moegraph::detail {
namespace {

constexpr std::uint64_t kSmallestBlock = 256;
// A caller that keeps every result must not make the search ever longer.
constexpr std::size_t kMostBlocksOfASize = 128;

}  // namespace

Tensor Recycler::take(DType dtype, const Dims& shape) {
  const auto bytes = static_cast<std::uint64_t>(checked_bytes(dtype, shape));
  const auto size = static_cast<std::int64_t>(std::bit_ceil(std::max(bytes, kSmallestBlock)));
  std::vector<Tensor>& blocks = blocks_[size];
  auto block =
      std::ranges::find_if(blocks, [](const Tensor& each) { return each.owner.use_count() == 1; });
  // The last holder may have been another thread.
  std::atomic_thread_fence(std::memory_order_acquire);
  if (block == blocks.end()) {
    if (blocks.size() == kMostBlocksOfASize) blocks.erase(blocks.begin());
    block = blocks.insert(blocks.end(), allocate_releasable(device_, DType::kUInt8, {size}));
  }
  return {TensorView::contiguous(block->data, dtype, shape, device_), block->owner};
}

}  // namespace moegraph::detail
