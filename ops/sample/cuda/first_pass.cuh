#pragma once

// The one pass that must come from memory. It fills the table of tiles, in every block.

#include <algorithm>
#include <array>
#include <type_traits>

#include "sample/cuda/quick_mass.cuh"
#include "sample/cuda/tiles.cuh"

namespace moegraph::detail {

// A tile that holds a NaN or +Inf has a peak of this or more.
inline constexpr Key kInfinityKey = 0xFF800000U;

// Each warp takes `share` consecutive tiles. Every thread calls `get_ready()` once, while its first
// loads are under way. That gives a scale to weigh the tiles by, or 0 for none. A cluster barrier
// must follow.
template <int InFlight, class Reader, class GetReady>
MOEGRAPH_DEVICE void fill_tile_table(const Reader& reader, int tiles, Cluster cluster, int share,
                                     const GetReady& get_ready) {
  int first = (cluster.rank() * block_warps() + uniform(warp_id())) * share;
  const int end = std::min(first + share, tiles);
  TileEntry* theirs = cluster.peer(tile_table(), lane_id() & (cluster.size - 1));
  float scale = kNan;  // until get_ready() has been called
  MOEGRAPH_NO_UNROLL
  do {
    // Lanes past the warp's last token load nothing.
    const int left = std::min(end * kTileSize, reader.size()) - run_in(first);
    std::array<typename Reader::Fetched, InFlight> runs;
    MOEGRAPH_UNROLL
    for (int i = 0; i < InFlight; ++i)
      runs[i] = reader.fetch(run_in(first + i), i * kTileSize < left);
    if (is_nan(scale)) scale = get_ready();
    MOEGRAPH_UNROLL
    for (int i = 0; i < InFlight; ++i) {
      if (i >= end - first) break;
      const auto run = reader.open(runs[i], run_in(first + i));
      TileEntry entry{warp_max(key_of_finite(run.peak())), 0};
      if (scale != 0.0F) entry.weight = quick_weight(run.values(), entry.peak, scale);
      if (lane_id() < cluster.size) theirs[first + i] = entry;
    }
    first += InFlight;
  } while (first < end);
}

// For the rare row that is read a second time, with cluster barriers before and after.
MOEGRAPH_OUT_OF_LINE static void refill_tile_table(Logits logits, Cluster cluster, int share,
                                                   float scale) {
  cluster.sync();
  fill_tile_table<2>(logits, logits.tiles(), cluster, share, [&] { return scale; });
  cluster.sync();
}

// Weighs the tiles again, counting only the prefix. Cluster barriers come before and after.
MOEGRAPH_OUT_OF_LINE static void weigh_prefix(Logits logits, Cluster cluster, float scale,
                                              Rank last) {
  TileEntry* theirs = cluster.peer(tile_table(), lane_id() & (cluster.size - 1));
  const RunPrefix prefix = RunPrefix::of(last);
  cluster.sync();
  if (thread_id() == 0) shared().weighed_last = last;
  for_each_tile<2>(logits, cluster, last, [&](int tile, const auto& opened) {
    const std::uint32_t weight =
        quick_weight(prefix.cut(run_in(tile), opened.values()), tile_table()[tile].peak, scale);
    if (lane_id() < cluster.size) theirs[tile].weight = weight;
  });
  cluster.sync();
}

}  // namespace moegraph::detail
