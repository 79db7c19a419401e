#pragma once

// Masks and penalties, applied to logits as they are read: the logits themselves stay untouched.

#include <cmath>
#include <cstdint>

#include "math/order.h"
#include "sample/params.h"

namespace moegraph::detail {

// A logit as filter_logits stores it: a penalty may have taken it past what 16 bits can hold.
template <class T>
MOEGRAPH_HD T stored_logit(float logit) {
  T stored = from_float<T>(logit);
  if constexpr (sizeof(T) == 2) {
    if (is_finite(logit) && !is_finite(to_float(stored))) --stored.bits;
  }
  return stored;
}

class Adjuster {
 public:
  // Which of 32 tokens change.
  struct Changes {
    std::uint32_t banned;
    std::uint32_t seen;
  };

  MOEGRAPH_HD Adjuster(const SampleParams& params, std::int64_t row)
      : p_(params), row_(row), request_(params.history.request_of(row)) {}

  // Bit 0 is `token`, and the bits go on to the end of its word.
  MOEGRAPH_HD Changes changes_from(int token) const {
    const int word = token / kTokensPerWord;
    const std::uint32_t banned = p_.allowed.data != nullptr ? ~p_.allowed(row_, word) : 0;
    const std::uint32_t seen = request_ >= 0 ? p_.history.seen(request_, word) : 0;
    return {banned >> token % kTokensPerWord, seen >> token % kTokensPerWord};
  }

  // `bit` is the place of `token` in `changes`.
  MOEGRAPH_HD float adjusted(float logit, int token, Changes changes, int bit) const {
    if ((changes.banned >> bit & 1U) != 0) return -kInfinity;
    return (changes.seen >> bit & 1U) != 0 && is_finite(logit) ? penalized(logit, token) : logit;
  }

 private:
  MOEGRAPH_HD static float finite_or_zero(float value) { return is_finite(value) ? value : 0.0F; }
  MOEGRAPH_HD static float saturated(float value) {
    return fmaxf(fminf(value, kLargest), -kLargest);
  }

  // In vLLM's order. The result stays finite, so no penalty bans a token or changes a status.
  MOEGRAPH_HD float penalized(float logit, int token) const {
    const float repetition = p_.repetition_penalty(row_);
    if (repetition > 0.0F && is_finite(repetition)) {
      logit = saturated(logit > 0.0F ? logit / repetition : logit * repetition);
    }
    const auto count = static_cast<std::int32_t>(p_.history.counts(request_, token));
    if (count <= 0) return logit;
    logit -= finite_or_zero(p_.frequency_penalty(row_)) * static_cast<float>(count);
    return saturated(logit - finite_or_zero(p_.presence_penalty(row_)));
  }

  const SampleParams& p_;
  std::int64_t row_;
  std::int64_t request_;
};

}  // namespace moegraph::detail
