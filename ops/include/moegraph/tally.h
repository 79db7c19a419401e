#pragma once

#include <optional>

#include "moegraph/rows.h"
#include "moegraph/stream.h"

namespace moegraph {

// Running totals on the device, all int64. Zeros are an empty tally.
struct Tally {
  TensorView rows;     // [4]: by Status
  TensorView picks;    // [E]: how often an unpadded row picked each expert; E may be 0
  TensorView invalid;  // [1]: ids of unpadded rows that were neither an expert nor -1
};

// Adds the rows of a gate or a sampler to `totals`: their `status`, uint8 [T], and a gate's `ids`,
// integer [T, k]. A status that is none of the four counts as empty. Calls on several streams of
// a GPU may share the totals.
void tally(const Tally& totals, const TensorView& status, const std::optional<TensorView>& ids,
           Stream stream);

}  // namespace moegraph
