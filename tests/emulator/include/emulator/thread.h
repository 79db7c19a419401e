#pragma once

// What a running CUDA thread can ask of the scheduler.

#include <array>
#include <cstdint>
#include <source_location>
#include <string_view>

namespace moegraph::emulator {

inline constexpr int kLanes = 32;

using Site = std::source_location;

// What the lanes of a warp brought to one collective.
struct Offers {
  std::array<std::uint64_t, kLanes> values{};
  std::uint64_t sum = 0;
  std::uint64_t max = 0;
};

// Each returns once the whole warp or block has called it from the same place.
const Offers& meet_warp(unsigned mask, std::uint64_t value, Site site);  // valid until the next
int meet_block(bool vote, Site site);                                    // the count of votes
void sync_warp(unsigned mask, Site site);  // unlike meet_warp, it orders accesses to memory

// The halves of a cluster barrier. One that is not `ordering` only waits.
void arrive_at_cluster(bool ordering);
void wait_for_cluster(Site site);

void wait_for_earlier_grids(Site site);

void* map_shared(const void* local, unsigned rank);

// Says where the emulator is and aborts: on a GPU, too, nothing works after a fault.
[[noreturn]] void fault(std::string_view what);

}  // namespace moegraph::emulator
