#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace moegraph::emulator {

// Addresses without memory behind them. Throws std::bad_alloc.
std::span<std::byte> reserve_pages(std::size_t size);

// Pages without access fault.
void set_access(std::span<std::byte> pages, bool accessible);

// Frees their memory. They stay reserved.
void discard_pages(std::span<std::byte> pages);

// Bytes that end where an inaccessible page begins, so that a read past them faults too. What
// alignment and page size leave around them holds a pattern, which shows a stray write.
class GuardedMemory {
 public:
  // Less than the 256 of cudaMalloc, to bring the guard closer. No kernel needs more.
  static constexpr std::size_t kAlignment = 16;

  // Starts out open. Throws std::bad_alloc.
  explicit GuardedMemory(std::size_t size);
  ~GuardedMemory();
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;

  std::span<std::byte> bytes() const { return bytes_; }
  std::span<std::byte> pages() const { return pages_; }
  bool holds(const void* begin, std::size_t size) const;

  // While it is closed, any access faults.
  void open() const;
  void close() const;

  bool margins_intact() const;

 private:
  std::array<std::span<std::byte>, 2> margins() const;

  std::span<std::byte> pages_;
  std::span<std::byte> bytes_;
};

}  // namespace moegraph::emulator
