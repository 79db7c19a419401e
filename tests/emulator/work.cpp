#include "work.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace moegraph::emulator {
namespace {

bool has_run(const Frontier::value_type& entry) { return entry.second->done; }

}  // namespace

// Depth first, without recursion: a stream's nodes are a chain as long as its queue.
void consume(const Frontier& frontier, const std::function<void(Work, int)>& take) {
  std::vector<std::shared_ptr<Node>> path{std::make_shared<Node>(Node{.after = frontier})};
  while (!path.empty()) {
    Node& node = *path.back();
    if (!node.after.empty()) {
      auto earlier = std::move(node.after.extract(node.after.begin()).mapped());
      if (!earlier->done) path.push_back(std::move(earlier));
      continue;
    }
    node.done = true;
    if (Work work = std::exchange(node.work, {})) take(std::move(work), node.device);
    path.pop_back();
  }
}

void merge(Frontier& into, const Frontier& other) {
  into.insert(other.begin(), other.end());
  std::erase_if(into, has_run);
}

bool is_done(const Frontier& frontier) { return std::ranges::all_of(frontier, has_run); }

}  // namespace moegraph::emulator
