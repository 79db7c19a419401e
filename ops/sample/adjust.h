#pragma once

// Masks and penalties, applied to logits as they are read: the logits themselves stay untouched.

#include <cmath>
#include <cstdint>

#include "math/order.h"
#include "sample/params.h"

namespace moegraph::detail {

MOEGRAPH_HD float saturated(float value) { return fmaxf(fminf(value, kLargest), -kLargest); }

// A logit as filter_logits stores it: a penalty may have taken it past what 16 bits can hold.
template <class T>
MOEGRAPH_HD T stored_logit(float logit) {
  T stored = from_float<T>(logit);
  if constexpr (sizeof(T) == 2) {
    if (is_finite(logit) && !is_finite(to_float(stored))) --stored.bits;
  }
  return stored;
}

// One row's mask, history and penalties.
class Adjuster {
 public:
  // Which of 32 tokens change.
  struct Changes {
    std::uint32_t banned;
    std::uint32_t seen;
  };

  // A word of the mask and one of the history, as they are stored.
  struct Words {
    std::uint32_t allowed;
    std::uint32_t seen;

    // Bit 0 is `token`, and the bits go on to the end of its word.
    MOEGRAPH_HD Changes from(int token) const {
      const unsigned place = static_cast<unsigned>(token) % kTokensPerWord;
      return {~allowed >> place, seen >> place};
    }
  };

  Adjuster() = default;
  MOEGRAPH_HD Adjuster(const SampleParams& p, std::int64_t row) {
    if (p.allowed.data != nullptr) allowed_ = {&p.allowed(row), p.allowed.column_stride};
    if (p.history.size == 0) return;
    const std::int64_t request = p.history.request_of(row);
    repetition_ = p.repetition_penalty(row);
    frequency_ = p.frequency_penalty(row);
    presence_ = p.presence_penalty(row);
    if (request < 0) return;
    seen_ = {&p.history.seen(request), p.history.seen.column_stride};
    counts_ = {&p.history.counts(request), p.history.counts.column_stride};
  }

  MOEGRAPH_HD bool changes_any() const { return allowed_.data != nullptr || seen_.data != nullptr; }

  // If so, bit i of byte b is token 8 b + i. A row that is not there is null.
  MOEGRAPH_HD bool is_contiguous() const { return allowed_.stride == 1 && seen_.stride == 1; }
  MOEGRAPH_HD const std::uint8_t* allowed_bytes() const {
    return reinterpret_cast<const std::uint8_t*>(allowed_.data);
  }
  MOEGRAPH_HD const std::uint8_t* seen_bytes() const {
    return reinterpret_cast<const std::uint8_t*>(seen_.data);
  }

  MOEGRAPH_HD Words words_at(int token) const {
    const unsigned word = static_cast<unsigned>(token) / kTokensPerWord;
    return {allowed_.data != nullptr ? allowed_[word] : ~0U,
            seen_.data != nullptr ? seen_[word] : 0};
  }
  MOEGRAPH_HD Changes changes_from(int token) const { return words_at(token).from(token); }

  // In vLLM's order. A finite logit stays so, so no penalty bans a token or changes a status.
  MOEGRAPH_HD float penalized(float logit, int token, int drafted = 0) const {
    if (!is_finite(logit)) return logit;
    const auto count = static_cast<std::int32_t>(counts_[token] + drafted);
    if (repetition_ > 0.0F && is_finite(repetition_)) {
      logit = saturated(logit > 0.0F ? logit / repetition_ : logit * repetition_);
    }
    if (count <= 0) return logit;
    logit -= finite_or_zero(frequency_) * static_cast<float>(count);
    return saturated(logit - finite_or_zero(presence_));
  }

  // Of one token, which `drafted` drafts have added to the output.
  MOEGRAPH_HD float adjusted(float logit, int token, int drafted) const {
    const Changes changes = changes_from(token);
    if (changes.banned % 2 != 0) return -kInfinity;
    const bool is_seen = changes.seen % 2 != 0 || (drafted > 0 && seen_.data != nullptr);
    return is_seen ? penalized(logit, token, drafted) : logit;
  }

 private:
  struct alignas(16) Row {
    const std::uint32_t* data = nullptr;
    std::int64_t stride = 1;

    MOEGRAPH_HD std::uint32_t operator[](unsigned index) const { return data[index * stride]; }
  };

  MOEGRAPH_HD static float finite_or_zero(float value) { return is_finite(value) ? value : 0.0F; }

  Row allowed_, seen_, counts_;
  float repetition_ = 1.0F;
  float frequency_ = 0.0F;
  float presence_ = 0.0F;
};

}  // namespace moegraph::detail
