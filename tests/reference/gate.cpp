#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <set>

#include "reference/reference.h"

namespace moegraph::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kScoreError = 2e-6;  // relative; what a float32 score may be off by

// A value to rank by, and the range in which float32 arithmetic may put it.
struct Rank {
  double value, low, high;

  static Rank exactly(double value) { return {value, value, value}; }
  bool is_exact() const { return !(low < high); }
  bool same_as(const Rank& other) const {
    return !outranks(value, other.value) && !outranks(other.value, value);
  }
};

double to_float32(double value) { return static_cast<float>(capped(value)); }

std::vector<double> scores_of(std::span<const float> logits, Scoring scoring) {
  double best = -kInfinity;
  for (const float logit : logits) best = std::fmax(best, capped(logit));

  std::vector<double> scores;
  for (const float logit : logits) {
    const double x = capped(logit);
    const double tail = flushed_exp(-std::abs(x));
    if (std::isnan(x)) {
      scores.push_back(0);
    } else if (scoring == Scoring::kSoftmax) {
      scores.push_back(flushed_exp(x - best));
    } else if (scoring == Scoring::kSigmoid) {
      scores.push_back((x < 0 ? tail : 1) / (1 + tail));
    } else {
      scores.push_back(std::sqrt(std::max(x, 0.0) + std::log1p(tail)));
    }
  }
  if (scoring == Scoring::kSoftmax) {
    const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
    for (double& score : scores) score /= sum;
  }
  return scores;
}

Rank biased(double score, double bias) {
  return {capped(score + bias), to_float32(score * (1 - kScoreError) + bias),
          to_float32(score * (1 + kScoreError) + bias)};
}

// Removes the best of `candidates` and returns it. A `favoured` one wins if it could be the best.
std::int64_t take_best(Ints& candidates, const std::vector<Rank>& ranks,
                       const std::function<bool(std::int64_t)>& favoured) {
  const auto surely_ahead = [&](std::int64_t a, std::int64_t b) {
    if (ranks[a].is_exact() && ranks[b].is_exact()) {
      return outranks(ranks[a].low, ranks[b].low) ||
             (a < b && !outranks(ranks[b].low, ranks[a].low));
    }
    return outranks(ranks[a].low, ranks[b].high) || (a < b && ranks[a].same_as(ranks[b]));
  };
  auto best = std::ranges::find_if(candidates, [&](std::int64_t b) {
    return favoured(b) &&
           std::ranges::none_of(candidates, [&](std::int64_t a) { return surely_ahead(a, b); });
  });
  if (best == candidates.end()) {
    best = std::ranges::min_element(candidates, [&](std::int64_t a, std::int64_t b) {
      if (ranks[a].is_exact() && ranks[b].is_exact()) return surely_ahead(a, b);
      return outranks(ranks[a].value, ranks[b].value);
    });
  }
  const std::int64_t taken = *best;
  candidates.erase(best);
  return taken;
}

Rank worth_of_group(std::vector<Rank> members, GroupScore group_score) {
  std::ranges::sort(members, outranks, &Rank::value);
  if (group_score == GroupScore::kMax) return members[0];
  return {capped(members[0].value + members[1].value), to_float32(members[0].low + members[1].low),
          to_float32(members[0].high + members[1].high)};
}

Ints choose(std::span<const float> logits, const std::vector<double>& scores,
            const GateSettings& settings, std::span<const std::int64_t> tie_breaker) {
  std::vector<Rank> ranks;
  std::vector<Rank> biased_scores;
  for (std::int64_t e = 0; e < settings.experts; ++e) {
    const double bias = settings.bias.empty() ? 0 : settings.bias[e];
    biased_scores.push_back(biased(scores[e], bias));
    const bool masked = std::isnan(logits[e]) || logits[e] == -kInfinity;
    const bool by_logit = settings.bias.empty() || (masked && !std::isnan(bias));
    ranks.push_back(by_logit ? Rank::exactly(capped(logits[e])) : biased_scores.back());
  }

  const std::int64_t size = settings.experts / settings.groups;
  const auto& members = settings.group_score == GroupScore::kMax ? ranks : biased_scores;
  std::vector<Rank> worths;
  Ints groups;
  for (std::int64_t g = 0; g < settings.groups; ++g) {
    const auto first = members.begin() + g * size;
    worths.push_back(size == 1 ? *first
                               : worth_of_group({first, first + size}, settings.group_score));
    groups.push_back(g);
  }

  Ints candidates;
  for (std::int64_t i = 0; i < settings.top_groups.value_or(settings.groups); ++i) {
    const std::int64_t group = take_best(groups, worths, [&](std::int64_t g) {
      return std::ranges::any_of(tie_breaker, [&](std::int64_t id) { return id / size == g; });
    });
    for (std::int64_t e = 0; e < size; ++e) candidates.push_back(group * size + e);
  }
  std::ranges::sort(candidates);

  Ints ids;
  for (const std::int64_t hint : tie_breaker) {
    ids.push_back(take_best(candidates, ranks, [&](std::int64_t e) { return e == hint; }));
  }
  return ids;
}

bool are_distinct_experts(const Ints& ids, std::int64_t experts) {
  const std::set<std::int64_t> distinct(ids.begin(), ids.end());
  return distinct.size() == ids.size() && *distinct.begin() >= 0 && *distinct.rbegin() < experts;
}

Floats weights_of(const Ints& ids, const std::vector<double>& scores,
                  const GateSettings& settings) {
  double sum = 0;
  for (const std::int64_t id : ids) sum += scores[id];
  Floats weights;
  for (const std::int64_t id : ids) {
    const double share = settings.renormalize && sum > 0 ? scores[id] / sum : scores[id];
    weights.push_back(static_cast<float>(share * settings.scale));
  }
  return weights;
}

}  // namespace

Gated gate(const Floats& logits, const GateSettings& settings, const std::vector<bool>& padded,
           const Ints& tie_breaker) {
  const std::int64_t k = settings.k;
  Gated result;
  for (std::int64_t t = 0; t < std::ssize(padded); ++t) {
    const auto row = std::span(logits).subspan(t * settings.experts, settings.experts);
    Status status = padded[t] ? Status::kPadded : status_of(row);
    Ints forced;
    if (!padded[t] && !settings.forced_ids.empty()) {
      forced.assign(settings.forced_ids.begin() + t * k, settings.forced_ids.begin() + (t + 1) * k);
      if (!are_distinct_experts(forced, settings.experts)) status = Status::kEmpty;
    }

    Ints ids(k);
    std::iota(ids.begin(), ids.end(), 0);
    Floats weights(k, 0);
    if (status == Status::kPadded) {
      if (settings.pad == Pad::kSkip) ids.assign(k, -1);
      if (settings.pad == Pad::kMirror && t > 0) std::copy_n(result.ids.begin(), k, ids.begin());
    } else if (status != Status::kEmpty) {
      const std::vector<double> scores = scores_of(row, settings.scoring);
      ids = forced.empty() ? choose(row, scores, settings, std::span(tie_breaker).subspan(t * k, k))
                           : forced;
      weights = weights_of(ids, scores, settings);
    }
    result.ids.insert(result.ids.end(), ids.begin(), ids.end());
    result.weights.insert(result.weights.end(), weights.begin(), weights.end());
    result.status.push_back(static_cast<std::int64_t>(status));
  }
  return result;
}

}  // namespace moegraph::reference
