#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "moegraph/rows.h"
#include "moegraph/stream.h"

namespace moegraph {

inline constexpr std::int64_t kMaxFeatures = 1 << 20;     // in or out, of one matrix
inline constexpr std::int64_t kMaxExpertPairs = 1 << 20;  // rows times picks, in one call

// A matrix for each expert. The dtype of `weight` gives its format:
//
//   that of x      [E, out, in]      with any strides
//   float8_e4m3fn  [E, out, in]
//   uint8          [E, out, in / 2]  E2M1, as in MXFP4; the low nibble comes first
//   int32          [E, out, in / 8]  int4 plus 8; the lowest nibble comes first
//
// The last three have contiguous rows, and `scales`.
struct Projection {
  TensorView weight;
  std::optional<TensorView> bias;  // floating [E, out]
  // One for each block of weights, whose width is a multiple of 32: [E, out / height, in / width].
  // float32, float16, bfloat16, or uint8 for E8M0.
  std::optional<TensorView> scales;
};

struct ExpertWeights {
  std::optional<Projection> gate;  // H to I, in the format of `up`
  Projection up;                   // H to I
  Projection down;                 // I to H
};

enum class Activation : std::uint8_t { kSilu, kGeluTanh, kRelu2 };

// An expert's hidden state is activation(min(gate, gate_limit)) * (clamp(up) + up_offset). Without
// a gate it is activation(min(up, gate_limit)).
struct ExpertsOptions {
  Activation activation = Activation::kSilu;
  float alpha = 1.0F;  // makes SiLU g * sigmoid(alpha * g)
  float gate_limit = std::numeric_limits<float>::infinity();
  float up_limit = std::numeric_limits<float>::infinity();  // on both sides
  float up_offset = 0.0F;
  Padding padding;
};

struct Mixture {
  TensorView output;       // [T, H], in the dtype of x
  TensorView invalid_ids;  // int32 [T]: a real row's ids that are neither an expert nor -1
};

// Runs each row of `x` [T, H] (float32, float16 or bfloat16) through the experts that `ids` [T, k]
// names, and sums their results times the float32 `weights` [T, k]. An id that is no expert adds
// nothing, and a padded row gets zeros. `workspace` is [T * k, I], in the dtype of x.
//
// It is bound by memory and uses no tensor cores, so it suits the few rows of a decoding step.
void experts(const TensorView& x, const TensorView& ids, const TensorView& weights,
             const ExpertWeights& projections, const ExpertsOptions& options, const Mixture& out,
             const TensorView& workspace, Stream stream);

}  // namespace moegraph
