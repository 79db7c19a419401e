#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "guarded_memory.h"

namespace moegraph::emulator {

struct Allocation {
  cudaMemoryType type;  // device memory, or pinned host memory
  int device;
  std::span<std::byte> bytes;
  std::unique_ptr<GuardedMemory> guarded;  // null for pages mapped into a reserved range
};

// All memory that CUDA has handed out. A device's is open only while that device works, so the host
// and the other devices fault on it.
class AddressSpace {
 public:
  // Both poison the memory.
  void* allocate(cudaMemoryType type, int device, std::size_t size);
  void map(int device, std::span<std::byte> reserved_pages);

  // False unless an allocation begins there. The addresses stay reserved, and fault.
  bool release(const void* begin);

  // Null for pageable host memory.
  const Allocation* find(const void* address) const;

  // Whether the range is all memory of `device`. It may span pages that were mapped one by one.
  bool is_on_device(int device, const void* begin, std::size_t size) const;

  std::size_t free_bytes(int device) const;

  // Opens the memory of one device, of kEveryDevice or of none. Returns the former choice.
  std::optional<int> open(std::optional<int> device);

  // Stops the process if work has written just outside an open allocation.
  void check_margins() const;

 private:
  void add(Allocation allocation);
  bool is_open(const Allocation& allocation) const;
  void protect(const Allocation& allocation) const;

  std::map<const std::byte*, Allocation, std::greater<>> allocations_;
  std::optional<int> open_;
};

}  // namespace moegraph::emulator
