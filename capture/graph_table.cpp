#include "graph_table.h"

#include <algorithm>
#include <set>
#include <utility>

#include "errors.h"

namespace moegraph::detail {

Buffers Family::buffers_for(std::int64_t bucket, std::int64_t most_rows) const {
  std::int64_t largest = 0;
  for (const auto& [rows, graph] : graphs) {
    if (graph.capacity >= bucket) return {.larger_graph = &graph};
    largest = std::max(largest, graph.capacity);
  }
  return {.capacity = std::min(2 * largest, most_rows)};
}

const GraphTable::Signature& GraphTable::sign(std::uint64_t key, std::span<const Value> arguments) {
  scratch_.assign({static_cast<std::int64_t>(key)});
  for (const Value& argument : arguments) {
    const Dims shape = padded_shape(argument, /*rows=*/-1);
    scratch_.insert(scratch_.end(),
                    {static_cast<std::int64_t>(argument.tensor.dtype), shape.rank()});
    scratch_.insert(scratch_.end(), shape.begin(), shape.end());
  }
  return scratch_;
}

Family* GraphTable::find(std::uint64_t key, std::span<const Value> arguments) {
  const auto found = families_.find(sign(key, arguments));
  return found == families_.end() ? nullptr : &found->second;
}

Family& GraphTable::find_or_add(std::uint64_t key, std::span<const Value> arguments) {
  return families_[sign(key, arguments)];
}

std::int64_t GraphTable::entries() const {
  std::int64_t count = 0;
  for (const auto& [signature, family] : families_) {
    count += std::max<std::int64_t>(std::ssize(family.graphs) + (family.over_budget ? 1 : 0), 1);
  }
  return count;
}

std::int64_t GraphTable::bytes() const {
  Stats stats;
  add_held_graphs(stats);
  return stats.bytes;
}

void GraphTable::add_held_graphs(Stats& stats) const {
  for (const auto& [signature, family] : families_) {
    for (const auto& [bucket, graph] : family.graphs) {
      if (graph.segments.empty()) continue;  // the buffers of a debugging run
      const std::int64_t segments =
          std::ranges::count_if(graph.segments, [](const auto& each) { return each != nullptr; });
      const auto add_to = [&, bytes = graph.bytes](auto& counts) {
        ++counts.graphs;
        counts.segments += segments;
        counts.bytes += bytes;
      };
      add_to(stats);
      add_to(stats.buckets[bucket]);
    }
  }
}

Warning GraphTable::explain_overflow(std::uint64_t key, std::span<const Value> arguments,
                                     std::int64_t max_graphs) {
  std::set<std::int64_t> keys;
  std::vector<std::set<Signature>> layouts(arguments.size());
  const auto note = [&](const Signature& signature) {
    keys.insert(signature[0]);
    auto next = signature.begin() + 1;
    for (std::size_t i = 0; i < layouts.size() && next != signature.end(); ++i) {
      const auto begin = std::exchange(next, next + 2 + next[1]);
      layouts[i].emplace(begin, next);
    }
  };
  note(sign(key, arguments));
  for (const auto& [signature, family] : families_) note(signature);

  Warning warning{Warning::Cause::kTooManyBuckets};
  std::string advice = "raise it, or use fewer buckets";
  if (const Family* family = find(key, arguments); family != nullptr && family->needs_exact_rows) {
    advice =
        "each row count takes one, since padded rows would reach a result or state; take "
        "charge of them with live_rows";
  }
  const auto most = std::ranges::max_element(layouts, {}, &std::set<Signature>::size);
  if (most != layouts.end() && most->size() > keys.size()) {
    warning = {Warning::Cause::kChangingArgument, static_cast<std::size_t>(most - layouts.begin())};
    const Tensor& tensor = arguments[warning.argument].tensor;
    warning.layout = formatted("{} {}", name_of(tensor.dtype), to_string(tensor.shape));
    advice = formatted("the dtype or trailing shape of argument {} keeps changing (now {})",
                       warning.argument, warning.layout);
  } else if (keys.size() > 1) {
    warning.cause = Warning::Cause::kChangingKey;
    advice = formatted("the key keeps changing (now {})", key);
  }
  warning.limit =
      formatted("moegraph.{}: max_graphs is {}, so calls that need another graph run eagerly",
                kCaptureOperation, max_graphs);
  warning.message = formatted("{}; {}", warning.limit, advice);
  return warning;
}

// Both take the graphs out before they destroy them: a companion's destructor may ask for the
// statistics.

void GraphTable::drop_graphs() {
  const auto dropped = std::exchange(families_, {});
  for (const auto& [signature, family] : dropped) {
    if (family.over_budget) families_[signature].over_budget = family.over_budget;
  }
}

void GraphTable::clear() { std::exchange(families_, {}); }

}  // namespace moegraph::detail
