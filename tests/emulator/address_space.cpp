#include "address_space.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "emulator/thread.h"
#include "fault.h"
#include "hardware.h"
#include "moegraph/detail/format.h"
#include "work.h"

namespace moegraph::emulator {
namespace {

constexpr int kFresh = 0xFF;  // NaN as a float of any width, -1 as an integer

bool is_within(const Allocation& allocation, std::optional<int> device) {
  return device == allocation.device || device == kEveryDevice;
}

}  // namespace

void* AddressSpace::allocate(cudaMemoryType type, int device, std::size_t size) {
  auto guarded = std::make_unique<GuardedMemory>(size);
  const std::span<std::byte> bytes = guarded->bytes();
  add({type, device, bytes, std::move(guarded)});
  return bytes.data();
}

void AddressSpace::map(int device, std::span<std::byte> reserved_pages) {
  set_access(reserved_pages, true);
  add({cudaMemoryTypeDevice, device, reserved_pages, nullptr});
}

void AddressSpace::add(Allocation allocation) {
  const std::span<std::byte> bytes = allocation.bytes;
  std::memset(bytes.data(), kFresh, std::min(bytes.size(), hardware().poisoned_bytes));
  protect(allocation);
  allocations_.emplace(bytes.data(), std::move(allocation));
}

bool AddressSpace::release(const void* begin) {
  const auto entry = allocations_.extract(static_cast<const std::byte*>(begin));
  if (entry && !entry.mapped().guarded) discard_pages(entry.mapped().bytes);
  return !entry.empty();
}

const Allocation* AddressSpace::find(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto below = allocations_.lower_bound(byte);
  if (below == allocations_.end()) return nullptr;
  return byte < below->first + below->second.bytes.size() ? &below->second : nullptr;
}

bool AddressSpace::is_on_device(int device, const void* begin, std::size_t size) const {
  const auto* next = static_cast<const std::byte*>(begin);
  for (const std::byte* const end = next + size; next < end;) {
    const Allocation* part = find(next);
    if (part == nullptr || part->type != cudaMemoryTypeDevice || part->device != device) {
      return false;
    }
    next = part->bytes.data() + part->bytes.size();
  }
  return true;
}

std::size_t AddressSpace::free_bytes(int device) const {
  std::size_t left = hardware().memory_bytes;
  for (const auto& [begin, each] : allocations_) {
    if (each.type != cudaMemoryTypeDevice || each.device != device) continue;
    left -= std::min(left, each.bytes.size());
  }
  return left;
}

std::optional<int> AddressSpace::open(std::optional<int> device) {
  const std::optional<int> before = std::exchange(open_, device);
  if (before == device) return before;
  for (const auto& [begin, each] : allocations_) {
    if (is_within(each, before) != is_within(each, device)) protect(each);
  }
  note_device_working(device.has_value());
  return before;
}

bool AddressSpace::is_open(const Allocation& allocation) const {
  return allocation.type != cudaMemoryTypeDevice || is_within(allocation, open_);
}

void AddressSpace::protect(const Allocation& allocation) const {
  set_access(allocation.guarded ? allocation.guarded->pages() : allocation.bytes,
             is_open(allocation));
}

void AddressSpace::check_margins() const {
  for (const auto& [begin, each] : allocations_) {
    if (each.guarded && is_open(each) && !each.guarded->margins_intact()) {
      fault(detail::formatted("a write just outside an allocation of {} bytes", each.bytes.size()));
    }
  }
}

}  // namespace moegraph::emulator
