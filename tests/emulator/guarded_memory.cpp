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

// Freed addresses stay reserved, so that a use after free faults and meets no new allocation. The
// oldest are given up at last, or a long run would fill memory with their page tables.
void retire(std::span<std::byte> mapping) {
  constexpr std::size_t kMostRetired = 4096;
  static auto* const retired = new std::deque<std::span<std::byte>>;
  discard_pages(mapping);
  retired->push_back(mapping);
  if (retired->size() <= kMostRetired) return;
  munmap(retired->front().data(), retired->front().size());
  retired->pop_front();
}

}  // namespace

std::span<std::byte> reserve_pages(std::size_t size) {
  void* mapping = mmap(nullptr, size, PROT_NONE, kReserve, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  // Changing the access takes time for each page, and is done whenever the host waits.
  madvise(mapping, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(mapping), size};
}

void set_access(std::span<std::byte> pages, bool accessible) {
  const int access = accessible ? PROT_READ | PROT_WRITE : PROT_NONE;
  if (mprotect(pages.data(), pages.size(), access) != 0) fault("mprotect failed");
}

void discard_pages(std::span<std::byte> pages) {
  if (mmap(pages.data(), pages.size(), PROT_NONE, kReserve | MAP_FIXED, -1, 0) == MAP_FAILED) {
    fault("mmap failed");
  }
}

GuardedMemory::GuardedMemory(std::size_t size) {
  const std::size_t aligned = detail::round_up(size, kAlignment);
  const std::size_t paged = detail::round_up(aligned, static_cast<std::size_t>(getpagesize()));
  pages_ = reserve_pages(paged + 2 * kGuardBytes).subspan(kGuardBytes, paged);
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

void GuardedMemory::open() const { set_access(pages_, true); }
void GuardedMemory::close() const { set_access(pages_, false); }

bool GuardedMemory::margins_intact() const {
  // AddressSanitizer stops at the access itself, a read too.
  return with_address_sanitizer() || std::ranges::all_of(margins(), is_intact);
}

}  // namespace moegraph::emulator
