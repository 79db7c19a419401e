#include <algorithm>

#include "reference/reference.h"

namespace moegraph::reference {

std::int64_t sorted_length(std::int64_t pairs, const AlignSettings& settings) {
  const std::int64_t lists = std::min(settings.experts + (settings.keep_dropped ? 1 : 0), pairs);
  const std::int64_t blocks = (pairs + lists * (settings.block_size - 1)) / settings.block_size;
  return (blocks + settings.spare_blocks) * settings.block_size;
}

Aligned align(const Ints& ids, const AlignSettings& settings, const std::vector<bool>& padded) {
  const std::int64_t pairs = std::ssize(ids);
  const auto is_expert = [&](std::int64_t id) { return id >= 0 && id < settings.experts; };

  std::vector<Ints> live(settings.experts);
  Ints dropped;
  Aligned result{.slots = Ints(pairs, -1), .invalid = {0}};
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    std::int64_t id = padded[pair / settings.k] ? -1 : ids[pair];
    if (!is_expert(id) && id != -1) ++result.invalid[0];
    if (is_expert(id) && !settings.expert_map.empty()) id = settings.expert_map[id];
    (is_expert(id) ? live[id] : dropped).push_back(pair);
  }

  Ints& sorted = result.sorted_ids;
  const auto fill_blocks = [&](std::int64_t label) {
    while (std::ssize(sorted) % settings.block_size != 0) sorted.push_back(pairs);
    result.block_experts.resize(sorted.size() / settings.block_size, label);
  };
  const auto list_dropped = [&] {
    sorted.insert(sorted.end(), dropped.begin(), dropped.end());
    fill_blocks(-1);
  };
  if (settings.dropped_first) list_dropped();
  const std::int64_t leading_blocks = std::ssize(result.block_experts);
  for (std::int64_t expert = 0; expert < settings.experts; ++expert) {
    result.counts.push_back(std::ssize(live[expert]));
    result.offsets.push_back(std::ssize(sorted));
    for (const std::int64_t pair : live[expert]) {
      result.slots[pair] = std::ssize(sorted);
      sorted.push_back(pair);
    }
    fill_blocks(expert);
  }
  if (settings.keep_dropped && !settings.dropped_first) list_dropped();
  result.total = {std::ssize(sorted)};
  if (settings.dropped_first) result.total.push_back(leading_blocks);
  result.offsets.push_back(std::ssize(sorted));

  sorted.resize(sorted_length(pairs, settings), pairs);
  fill_blocks(settings.pad == Pad::kSkip ? -1 : 0);
  return result;
}

Floats dispatch(const Floats& x, std::int64_t hidden, const Ints& sorted_ids, std::int64_t k) {
  const std::int64_t pairs = std::ssize(x) / hidden * k;
  Floats gathered;
  for (const std::int64_t pair : sorted_ids) {
    for (std::int64_t h = 0; h < hidden; ++h) {
      gathered.push_back(pair >= 0 && pair < pairs ? x[pair / k * hidden + h] : 0);
    }
  }
  return gathered;
}

Floats combine(const Floats& y, std::int64_t hidden, const Ints& slots, const Floats& weights,
               std::int64_t k) {
  Floats sums(slots.size() / k * hidden, 0);
  for (std::int64_t pair = 0; pair < std::ssize(slots); ++pair) {
    if (slots[pair] < 0 || slots[pair] >= std::ssize(y) / hidden) continue;
    for (std::int64_t h = 0; h < hidden; ++h) {
      sums[pair / k * hidden + h] += weights[pair] * y[slots[pair] * hidden + h];
    }
  }
  return sums;
}

}  // namespace moegraph::reference
