#pragma once

// Queued or captured work, as a graph of what must come before what.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

namespace moegraph::emulator {

using Work = std::function<void()>;

// The device of a copy between two.
inline constexpr int kEveryDevice = -1;

struct Node;

// The nodes that something waits for, by their serial numbers, newest first.
using Frontier = std::map<std::uint64_t, std::shared_ptr<Node>, std::greater<>>;

struct Node {
  Work work;
  int device = 0;  // whose memory the work may touch
  Frontier after;
  bool done = false;
};

// Hands over all that `frontier` still waits for, each node once. Of two nodes that nothing orders
// the newer comes first: that is the schedule in which a missing wait shows.
void consume(const Frontier& frontier, const std::function<void(Work work, int device)>& take);

void merge(Frontier& into, const Frontier& other);
bool is_done(const Frontier& frontier);

}  // namespace moegraph::emulator
