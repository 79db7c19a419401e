#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "sample/edits.h"
#include "sample/race.h"

namespace moegraph::detail {

// One row's edits, in the order of their tokens.
class HostEdits {
 public:
  void clear() {
    for (const Edit& edit : edits_) is_edited_[edit.token / kTileSize] = 0;
    edits_.clear();
  }

  bool change(int tile) const { return !edits_.empty() && is_edited_[tile] != 0; }

  // Returns false if the row's path is too long.
  bool list(const SampleParams& p, std::int64_t row, const Adjuster& adjuster) {
    clear();
    entries_.clear();
    is_edited_.resize(tiles_of(p.vocabulary));
    for (int column = 0; column < p.bias.width; ++column) {
      const auto [token, value] = bias_entry(p, row, column);
      if (token >= 0) entries_.push_back({token, column, value});
    }
    if (!for_each_draft_on_path(p, row, [&](int token) { entries_.push_back({token, kDraft, 0}); }))
      return false;
    std::ranges::sort(entries_, {}, [](const Entry& e) { return std::pair(e.token, e.column); });

    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const int token = entry->token;
      float logit = p.logits.real(row, token);
      int drafted = 0;
      for (; entry != entries_.end() && entry->token == token; ++entry) {
        if (entry->column == kDraft) {
          ++drafted;
        } else {
          logit = biased(logit, entry->bias);
        }
      }
      edits_.push_back({token, adjuster.adjusted(logit, token, drafted)});
      is_edited_[token / kTileSize] = 1;
    }
    return true;
  }

  // `logits` are those of the tokens from `first` on.
  void apply(int first, std::span<float> logits) const {
    for (auto edit = std::ranges::lower_bound(edits_, first, {}, &Edit::token);
         edit != edits_.end() && edit->token - first < std::ssize(logits); ++edit) {
      logits[edit->token - first] = edit->logit;
    }
  }

 private:
  static constexpr int kDraft = -1;

  struct Entry {
    int token;
    int column;  // of the bias, or kDraft
    float bias;
  };
  struct Edit {
    int token;
    float logit;
  };

  std::vector<Entry> entries_;
  std::vector<Edit> edits_;
  std::vector<std::uint8_t> is_edited_;  // of each tile
};

}  // namespace moegraph::detail
