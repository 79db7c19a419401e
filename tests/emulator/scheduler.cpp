// Clusters run one after another. Within one, each block, warp and lane runs as far ahead of the
// others as its barriers allow, in shuffled order: the schedule most likely to expose a race.

#include "scheduler.h"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "fibers.h"
#include "guarded_memory.h"
#include "moegraph/detail/format.h"
#include "moegraph/detail/simt.cuh"
#include "sanitizers.h"

namespace moegraph::emulator {
namespace {

// To ThreadSanitizer a fiber is one thread, so blocks that use the same fibers cannot race. Under
// it, clusters take turns among as many sets of fibers as fit in this number. Each costs it a
// megabyte or two.
constexpr int kWatchedThreads = 1024;

// Closing global memory takes a system call for each allocation, so of a large dependent launch
// only so many first clusters, and the last, are held to its rule.
constexpr int kEarlyClusters = 8;

// Where a thread has stopped, and whom it waits for.
struct Stop {
  enum Kind : std::uint8_t { kWarp, kBlock, kCluster, kEarlierGrids, kExit };

  Kind kind = kExit;
  Site site;

  bool operator==(const Stop& other) const {
    return kind == other.kind && site.line() == other.site.line() &&
           site.column() == other.site.column();
  }
};

std::string describe(const Stop& stop) {
  if (stop.kind == Stop::kExit) return "has exited";
  return detail::formatted("waits at {}:{}", stop.site.file_name(), stop.site.line());
}

void agree(std::optional<Stop>& common, const Stop& stop, const char* member) {
  if (!common) common = stop;
  if (*common == stop) return;
  fault(detail::formatted("deadlock: one {} {}, another {}", member, describe(*common),
                          describe(stop)));
}

struct Block {
  explicit Block(int shared_bytes) : shared(shared_bytes) {}

  GuardedMemory shared;
  bool started = false;
  int votes = 0;  // at its last barrier
  int barriers_passed = 0;
  Barrier barrier;
  std::array<Barrier, 32> warp_barriers;
};

Counts tally;
std::span<const std::byte> watched;

class Grid;
Grid* running = nullptr;

void thread_main();

Fibers& fibers() {
  static auto* const pool = new Fibers(thread_main);
  return *pool;
}

class Grid {
 public:
  Grid(const detail::LaunchShape& shape, const Kernel& kernel, AddressSpace* memory)
      : shape_(shape),
        kernel_(kernel),
        memory_(memory),
        arrivals_(cluster_threads()),
        random_(schedule_seed() ^ shape.blocks << 32) {
    if (with_thread_sanitizer()) {
      fiber_sets_ = static_cast<int>(
          std::clamp<std::int64_t>(kWatchedThreads / cluster_threads(), 1, clusters()));
    }
    fibers().reserve(fiber_sets_ * cluster_threads());
  }

  void run() {
    for (const int cluster : shuffled(clusters())) {
      fiber_set_ = (fiber_set_ + 1) % fiber_sets_;
      run_cluster(cluster);
    }
    end_.depart();
    ++tally.launches;
    tally.dependent_launches += memory_ != nullptr ? 1 : 0;
    tally.block_barriers += most_block_barriers_;
    tally.cluster_barriers += most_cluster_barriers_;
  }

  // The rest of the public part is for the running thread.
  void run_thread() {
    start_.depart();
    kernel_();
    if (own_arrival() != Arrival::kNone) fault("an exit between the halves of a cluster barrier");
    end_.arrive();
    wait({Stop::kExit, {}}, 0);
  }

  // Waits, and orders the accesses to memory before and after. A shuffle or a vote only waits.
  void pass_barrier(const Stop& stop, std::uint64_t value = 0) {
    const auto for_the_others = [&] { wait(stop, value); };
    Block& own = blocks_[rank_];
    if (stop.kind == Stop::kWarp) own.warp_barriers[warp_].pass(kLanes, for_the_others);
    if (stop.kind == Stop::kBlock) own.barrier.pass(shape_.threads, for_the_others);
    if (stop.kind == Stop::kCluster) cluster_barrier_->pass(cluster_threads(), for_the_others);
  }

  void arrive_at_cluster(bool ordering) {
    const Arrival before =
        std::exchange(own_arrival(), ordering ? Arrival::kOrdering : Arrival::kRelaxed);
    if (before != Arrival::kNone)
      fault("a second arrival at a cluster barrier, with no wait between");
  }

  // Kernels access no memory between an ordering arrival and its wait, so this may do both.
  void wait_for_cluster(Site site) {
    const Arrival arrival = std::exchange(own_arrival(), Arrival::kNone);
    if (arrival == Arrival::kNone) fault("a wait at a cluster barrier, with no arrival before");
    if (arrival == Arrival::kOrdering) return pass_barrier({Stop::kCluster, site});
    wait({Stop::kCluster, site}, 0);
  }

  void wait_for_earlier_grids(Site site) {
    if (is_early_) wait({Stop::kEarlierGrids, site}, 0);
  }

  const Offers& wait(const Stop& stop, std::uint64_t value) {
    agree(warp_stop_, stop, "lane");
    Offers& offers = offers_[round_ % 2];
    offers.values[lane()] = value;
    offers.sum += value;
    offers.max = std::max(offers.max, value);
    run_next_lane();
    return offers;
  }

  const Block& own_block() const { return blocks_[rank_]; }

  const Block& block(unsigned rank) const {
    if (rank >= blocks_.size())
      fault(detail::formatted("the cluster has no block of rank {}", rank));
    return blocks_[rank];
  }

 private:
  enum class Arrival : std::uint8_t { kNone, kRelaxed, kOrdering };

  Arrival& own_arrival() { return arrivals_[rank_ * shape_.threads + threadIdx.x]; }

  std::vector<int> shuffled(std::int64_t count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    return order;
  }

  void run_cluster(int cluster) {
    // To ThreadSanitizer, shared memory or a barrier that is used again belongs to both blocks.
    if (with_thread_sanitizer()) {
      blocks_ = std::deque<Block>();  // clear() would keep the memory
      cluster_barrier_ = std::make_unique<Barrier>();
    }
    while (std::ssize(blocks_) < shape_.cluster_size) blocks_.emplace_back(shape_.shared_bytes);
    for (Block& block : blocks_) {
      block.started = false;
      block.barriers_passed = 0;
      if (has_peers()) block.shared.open();
      // As a float: NaN, huge or tiny. As an integer: -1, or far from any valid index.
      constexpr std::array kPoisons{std::byte{0xFF}, std::byte{0x7F}, std::byte{0xA5}};
      std::ranges::fill(block.shared.bytes(), kPoisons[random_() % kPoisons.size()]);
      if (has_peers()) block.shared.close();
    }
    start_.arrive();
    if (memory_ != nullptr && (cluster < kEarlyClusters || cluster == clusters() - 1)) {
      start_early(cluster);
    }
    for (int barriers = 1; run_blocks(cluster).kind != Stop::kExit; ++barriers) {
      most_cluster_barriers_ = std::max(most_cluster_barriers_, barriers);
    }
  }

  // Runs the cluster up to its wait for earlier grids, with global memory closed.
  void start_early(int cluster) {
    is_early_ = true;
    const std::optional<int> device = memory_->open(std::nullopt);
    Stop stop = run_blocks(cluster);
    while (stop.kind == Stop::kCluster) stop = run_blocks(cluster);
    // The grid after this one would not wait for those before.
    if (stop.kind == Stop::kExit)
      fault("a dependent launch ended without a wait for earlier grids");
    memory_->open(device);
    is_early_ = false;
  }

  Stop run_blocks(int cluster) {
    std::optional<Stop> common;
    for (const int rank : shuffled(shape_.cluster_size)) {
      rank_ = rank;
      blockIdx.x = cluster * shape_.cluster_size + rank;
      agree(common, run_block(blocks_[rank]), "block");
    }
    return common.value_or(Stop{});
  }

  // A block's shared memory is open to its peers from its start to its exit.
  Stop run_block(Block& block) {
    if (!std::exchange(block.started, true) && has_peers()) block.shared.open();
    Stop stop = run_warps(block);
    for (; stop.kind == Stop::kBlock; stop = run_warps(block)) {
      most_block_barriers_ = std::max(most_block_barriers_, ++block.barriers_passed);
    }
    if (stop.kind == Stop::kExit) {
      if (!block.shared.margins_intact()) fault("a write outside the block's shared memory");
      if (has_peers()) block.shared.close();
    }
    return stop;
  }

  Stop run_warps(Block& block) {
    std::optional<Stop> common;
    int votes = 0;
    for (const int warp : shuffled(shape_.threads / kLanes)) {
      warp_ = warp;
      Stop stop = run_lanes();
      while (stop.kind == Stop::kWarp) stop = run_lanes();
      agree(common, stop, "warp");
      votes += static_cast<int>(offers_[round_ % 2].sum);
    }
    block.votes = votes;
    return common.value_or(Stop{});
  }

  // Lanes still read the last round's offers while the first of them make this round's.
  Stop run_lanes() {
    Offers& offers = offers_[++round_ % 2];
    offers.sum = offers.max = 0;
    warp_stop_.reset();
    lanes_left_ = kLanes;
    lane_order_ = random_();
    run_next_lane();
    return warp_stop_.value_or(Stop{});
  }

  void run_next_lane() {
    if (lanes_left_-- == 0) {
      fibers().switch_to(Fibers::kHost);
      return;
    }
    // Any odd stride visits every lane once.
    const std::uint64_t next = (lanes_left_ * (lane_order_ | 1) + (lane_order_ >> 32)) % kLanes;
    const int thread = warp_ * kLanes + static_cast<int>(next);
    threadIdx.x = thread;
    fibers().switch_to(fiber_set_ * cluster_threads() + rank_ * shape_.threads + thread);
  }

  bool has_peers() const { return shape_.cluster_size > 1; }
  std::int64_t clusters() const { return shape_.blocks / shape_.cluster_size; }
  int cluster_threads() const { return shape_.threads * shape_.cluster_size; }

  detail::LaunchShape shape_;
  const Kernel& kernel_;
  AddressSpace* memory_;  // null unless the launch is dependent
  bool is_early_ = false;
  std::vector<Arrival> arrivals_;  // of each thread of the cluster
  std::mt19937_64 random_;  // seeded anew for each grid, so that a test fails the same way alone
  std::deque<Block> blocks_;
  MeetingPoint start_;
  MeetingPoint end_;
  std::unique_ptr<Barrier> cluster_barrier_ = std::make_unique<Barrier>();
  int most_block_barriers_ = 0;
  int most_cluster_barriers_ = 0;
  int fiber_sets_ = 1;
  int fiber_set_ = 0;
  int rank_ = 0;
  int warp_ = 0;
  int lanes_left_ = 0;
  std::uint64_t lane_order_ = 0;
  std::uint64_t round_ = 0;
  std::array<Offers, 2> offers_;
  std::optional<Stop> warp_stop_;
};

void thread_main() {
  while (true) running->run_thread();
}

void require_whole_warp(unsigned mask) {
  if (mask != detail::kFullWarp) fault("only collectives of a whole warp are emulated");
}

}  // namespace

void run_grid(const detail::LaunchShape& shape, const Kernel& kernel, AddressSpace* memory) {
  gridDim = dim3(static_cast<unsigned>(shape.blocks));
  blockDim = dim3(static_cast<unsigned>(shape.threads));
  // On the heap, since ThreadSanitizer forgets a meeting point only when it is freed.
  const auto grid = std::make_unique<Grid>(shape, kernel, memory);
  running = grid.get();
  grid->run();
  running = nullptr;
}

void watch(const void* begin, std::size_t bytes) {
  watched = {static_cast<const std::byte*>(begin), bytes};
  tally = {};
}

Counts counts() { return tally; }

std::uint64_t schedule_seed() {
  const char* text = std::getenv("MOEGRAPH_EMULATOR_SEED");  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr ? std::stoull(text) : 0;
}

std::string whereabouts() {
  if (running == nullptr) return {};
  return detail::formatted("block {} of {}, thread {} of {}", blockIdx.x, gridDim.x, threadIdx.x,
                           blockDim.x);
}

const Offers& meet_warp(unsigned mask, std::uint64_t value, Site site) {
  require_whole_warp(mask);
  return running->wait({Stop::kWarp, site}, value);
}

void sync_warp(unsigned mask, Site site) {
  require_whole_warp(mask);
  running->pass_barrier({Stop::kWarp, site});
}

int meet_block(bool vote, Site site) {
  running->pass_barrier({Stop::kBlock, site}, vote ? 1 : 0);
  return running->own_block().votes;
}

void arrive_at_cluster(bool ordering) { running->arrive_at_cluster(ordering); }
void wait_for_cluster(Site site) { running->wait_for_cluster(site); }
void wait_for_earlier_grids(Site site) { running->wait_for_earlier_grids(site); }

void* map_shared(const void* local, unsigned rank) {
  const GuardedMemory& own = running->own_block().shared;
  if (!own.holds(local, 0)) fault("only an address in the block's shared memory can be mapped");
  const auto offset = static_cast<const std::byte*>(local) - own.bytes().data();
  return running->block(rank).shared.bytes().data() + offset;
}

}  // namespace moegraph::emulator

void moegraph::detail::note_read(const void* address, std::size_t bytes) {
  const auto offset = reinterpret_cast<std::uintptr_t>(address) -
                      reinterpret_cast<std::uintptr_t>(emulator::watched.data());
  if (offset >= emulator::watched.size()) return;
  emulator::tally.bytes_read += static_cast<std::int64_t>(bytes);
  emulator::tally.loads += static_cast<std::int64_t>(ceil_div<std::size_t>(bytes, 16));
}

std::byte* moegraph::detail::shared_memory() {
  return emulator::running->own_block().shared.bytes().data();
}
