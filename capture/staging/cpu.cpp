#include <algorithm>
#include <cstring>

#include "staging/transfer.h"

namespace moegraph::detail {
namespace {

constexpr std::int64_t kBytesPerTask = 256 * 1024;

void copy_units(const Transfer& transfer, std::int64_t begin, std::int64_t end) {
  const std::int64_t run = transfer.strides[0] == transfer.unit_bytes ? transfer.sizes[0] : 1;
  for (std::int64_t unit = begin; unit < end;) {
    const std::int64_t count = std::min(run - unit % run, end - unit);
    std::byte* dense = transfer.dense + unit * transfer.unit_bytes;
    std::byte* strided = transfer.strided_unit(unit);
    // Not memcpy: a break may return the very buffer that its result goes to.
    std::memmove(transfer.to_dense ? dense : strided, transfer.to_dense ? strided : dense,
                 static_cast<std::size_t>(count * transfer.unit_bytes));
    unit += count;
  }
}

void fill_units(const Transfer& transfer, std::int64_t begin, std::int64_t end) {
  const Word fill = transfer.fill;
  std::byte* next = transfer.dense + begin * transfer.unit_bytes;
  auto bytes = static_cast<std::size_t>((end - begin) * transfer.unit_bytes);
  for (; bytes >= sizeof fill; bytes -= sizeof fill, next += sizeof fill) {
    std::memcpy(next, &fill, sizeof fill);
  }
  std::memcpy(next, &fill, bytes);
}

}  // namespace

void transfer_on_cpu(std::span<const Transfer> transfers, const Threads& threads) {
  for (const Transfer& transfer : transfers) {
    const auto task = [&transfer](std::int64_t begin, std::int64_t end) {
      const std::int64_t middle = std::clamp(transfer.copied, begin, end);
      copy_units(transfer, begin, middle);
      fill_units(transfer, middle, end);
    };
    const std::int64_t grain = kBytesPerTask / transfer.unit_bytes;
    if (transfer.total <= grain) {
      task(0, transfer.total);
    } else {
      threads.parallel_for(transfer.total, grain, task);
    }
  }
}

}  // namespace moegraph::detail
