#include "guarded_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>

#include "emulator/thread.h"
#include "moegraph/detail/portable.h"

namespace moegraph::emulator {
namespace {

constexpr std::size_t kGuardBytes = std::size_t{1} << 20;
constexpr std::byte kMargin{0x5A};
constexpr int kReserve = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

bool is_margin(const std::byte* begin, const std::byte* end) {
  return begin == end || (*begin == kMargin && std::memcmp(begin, begin + 1, end - begin - 1) == 0);
}

void protect(std::span<std::byte> pages, int access) {
  if (mprotect(pages.data(), pages.size(), access) != 0) fault("mprotect failed");
}

}  // namespace

GuardedMemory::GuardedMemory(std::size_t size) {
  const std::size_t aligned = detail::round_up(size, kAlignment);
  const std::size_t paged = detail::round_up(aligned, static_cast<std::size_t>(getpagesize()));
  void* mapping = mmap(nullptr, paged + 2 * kGuardBytes, PROT_NONE, kReserve, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  pages_ = {static_cast<std::byte*>(mapping) + kGuardBytes, paged};
  bytes_ = pages_.last(aligned).first(size);
  open();
  std::ranges::fill(pages_.first(paged - aligned), kMargin);
  std::ranges::fill(pages_.last(aligned - size), kMargin);
}

// The addresses stay reserved, so that a use after free faults and never meets a new allocation.
GuardedMemory::~GuardedMemory() {
  if (pages_.empty()) return;
  if (mmap(pages_.data(), pages_.size(), PROT_NONE, kReserve | MAP_FIXED, -1, 0) == MAP_FAILED) {
    fault("mmap failed");
  }
}

bool GuardedMemory::holds(const void* begin, std::size_t size) const {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(begin) - reinterpret_cast<std::uintptr_t>(bytes_.data());
  return offset <= bytes_.size() && size <= bytes_.size() - offset;
}

void GuardedMemory::open() const { protect(pages_, PROT_READ | PROT_WRITE); }
void GuardedMemory::close() const { protect(pages_, PROT_NONE); }

bool GuardedMemory::margins_intact() const {
  return is_margin(pages_.data(), bytes_.data()) &&
         is_margin(bytes_.data() + bytes_.size(), pages_.data() + pages_.size());
}

}  // namespace moegraph::emulator
