#include "guarded_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <new>

#include "emulator/thread.h"
#include "moegraph/detail/portable.h"
#include "sanitizers.h"

namespace moegraph::emulator {
namespace {

constexpr std::size_t kGuardBytes = std::size_t{1} << 20;
constexpr std::byte kMargin{0x5A};
constexpr int kReserve = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

bool is_intact(std::span<const std::byte> margin) {
  const std::byte* first = margin.data();
  return margin.empty() ||
         (*first == kMargin && std::memcmp(first, first + 1, margin.size() - 1) == 0);
}

void protect(std::span<std::byte> pages, int access) {
  if (mprotect(pages.data(), pages.size(), access) != 0) fault("mprotect failed");
}

// Freed addresses stay reserved, so that a use after free faults and meets no new allocation. The
// oldest are given up at last, or a long run would fill memory with their page tables.
void retire(std::span<std::byte> mapping) {
  constexpr std::size_t kMostRetired = 4096;
  static auto* const retired = new std::deque<std::span<std::byte>>;
  if (mmap(mapping.data(), mapping.size(), PROT_NONE, kReserve | MAP_FIXED, -1, 0) == MAP_FAILED) {
    fault("mmap failed");
  }
  retired->push_back(mapping);
  if (retired->size() <= kMostRetired) return;
  munmap(retired->front().data(), retired->front().size());
  retired->pop_front();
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
  for (const std::span<std::byte> margin : margins()) {
    std::ranges::fill(margin, kMargin);
    if (with_address_sanitizer()) __asan_poison_memory_region(margin.data(), margin.size());
  }
}

GuardedMemory::~GuardedMemory() {
  if (with_address_sanitizer()) __asan_unpoison_memory_region(pages_.data(), pages_.size());
  retire({pages_.data() - kGuardBytes, pages_.size() + 2 * kGuardBytes});
}

std::array<std::span<std::byte>, 2> GuardedMemory::margins() const {
  return {{{pages_.begin(), bytes_.begin()}, {bytes_.end(), pages_.end()}}};
}

bool GuardedMemory::holds(const void* begin, std::size_t size) const {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(begin) - reinterpret_cast<std::uintptr_t>(bytes_.data());
  return offset <= bytes_.size() && size <= bytes_.size() - offset;
}

void GuardedMemory::open() const { protect(pages_, PROT_READ | PROT_WRITE); }
void GuardedMemory::close() const { protect(pages_, PROT_NONE); }

bool GuardedMemory::margins_intact() const {
  // AddressSanitizer stops at the access itself, a read too.
  return with_address_sanitizer() || std::ranges::all_of(margins(), is_intact);
}

}  // namespace moegraph::emulator
