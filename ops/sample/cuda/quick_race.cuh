#pragma once

// A race among 256 entrants by quick masses and speeds. Eight warps run a heat each, and after a
// block barrier any warp can read the result.
//
// A quick entry is within 512 u of the exact one: 256 u for the mass, 96 u for the speed, and a few
// roundings. An ulp is u of a float or more, and the entrant's place replaces the lowest 8 bits. So
// an entry errs by 768 ulps at most, and one that trails by over twice that has lost.

#include <cstdint>

#include "sample/cuda/quick_mass.cuh"

namespace moegraph::detail {

inline constexpr std::uint32_t kEntrants = kHeatsOfARace * kWarpSize;

struct Entrant {
  float mass;  // 0 if it is out of the race
  float speed;
  bool is_doubtful;  // whether a lead of this one needs an exact look, however long it is
  std::uint32_t tag;
};

// The warp calls it. The entrants' places are 32 * heat + lane.
MOEGRAPH_DEVICE void run_heat(int race, int heat, const Entrant& own) {
  const std::uint32_t entry =
      (bits_of(own.mass * own.speed) & -kEntrants) | (heat * kWarpSize + lane_id());
  const std::uint32_t best = warp_max(entry);
  const std::uint32_t rival = warp_max(entry == best ? 0 : entry);
  if (entry == best) shared().heats[race][heat] = {best, own.is_doubtful ? best : rival, own.tag};
}

struct QuickResult {
  bool is_settled;  // else the race must be run exactly
  int place;
  std::uint32_t tag;
};

MOEGRAPH_DEVICE QuickResult result_of_race(int race) {
  constexpr std::uint32_t kReach = 2048;
  const Heat heat = shared().heats[race][lane_id() % kHeatsOfARace];
  const std::uint32_t leader = warp_max(heat.best);
  const std::uint32_t rival = heat.best == leader ? heat.rival : heat.best;
  const std::uint32_t place = leader % kEntrants;
  return {__ballot_sync(kFullWarp, rival + kReach >= leader) == 0, static_cast<int>(place),
          shared().heats[race][place / kWarpSize].tag};
}

}  // namespace moegraph::detail
