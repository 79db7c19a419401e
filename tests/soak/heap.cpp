#include "soak/heap.h"

#include <malloc.h>

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace {

std::atomic<std::int64_t> held;
std::atomic<std::int64_t> peak;

std::int64_t size_at(void* block) { return static_cast<std::int64_t>(malloc_usable_size(block)); }

void* acquire(std::size_t bytes, std::size_t alignment) {
  void* block = memalign(alignment, bytes);
  if (block == nullptr) throw std::bad_alloc();
  const std::int64_t now = held += size_at(block);
  for (std::int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
  }
  return block;
}

void release(void* block) {
  held -= size_at(block);
  std::free(block);
}

}  // namespace

// The standard library's other forms call these.
void* operator new(std::size_t bytes) { return acquire(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return acquire(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* block) noexcept { release(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { release(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { release(block); }

std::int64_t moegraph::test::peak_heap_of(const std::function<void()>& work) {
  const std::int64_t before = peak = held.load();
  work();
  return peak - before;
}
