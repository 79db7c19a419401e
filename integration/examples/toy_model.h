#pragma once

// Stands for your model in decode_loop.cpp: a router and experts that run on the host.

#include <moegraph/align.h>
#include <moegraph/gate.h>
#include <moegraph/memory.h>

#include <cstdint>
#include <span>
#include <vector>

namespace toy {

inline constexpr std::int64_t kExperts = 8;
inline constexpr std::int64_t kPicks = 2;
inline constexpr std::int64_t kBlock = 4;
inline constexpr std::int64_t kVocabulary = 100;

template <class T>
std::vector<T> to_host(const moegraph::TensorView& tensor, moegraph::Stream stream) {
  std::vector<T> values(tensor.numel());
  moegraph::download(tensor, std::as_writable_bytes(std::span(values)), stream);
  return values;
}

inline moegraph::Tensor to_device(const std::vector<std::int64_t>& values,
                                  moegraph::Stream stream) {
  auto tensor = moegraph::allocate(stream.device(), moegraph::DType::kInt64, {std::ssize(values)});
  moegraph::upload(std::as_bytes(std::span(values)), tensor, stream);
  return tensor;
}

inline moegraph::Tensor to_device(const std::vector<float>& values, std::int64_t columns,
                                  moegraph::Stream stream) {
  auto tensor = moegraph::allocate(stream.device(), moegraph::DType::kFloat32,
                                   {std::ssize(values) / columns, columns});
  moegraph::upload(std::as_bytes(std::span(values)), tensor, stream);
  return tensor;
}

inline float weight(std::int64_t row, std::int64_t column) {
  return static_cast<float>((row + 3) * (column + 5) * 7919 % 101) / 16;
}

// The router's logits [tokens, kExperts].
inline moegraph::Tensor router(std::span<const std::int64_t> tokens, moegraph::Stream stream) {
  std::vector<float> logits;
  for (const std::int64_t token : tokens) {
    for (std::int64_t expert = 0; expert < kExperts; ++expert) {
      logits.push_back(weight(token, expert));
    }
  }
  return to_device(logits, kExperts, stream);
}

// The vocabulary's logits [live_rows, kVocabulary]: each expert adds its share to its rows. No
// padded row appears in the alignment, so there is none to guard against.
inline moegraph::Tensor experts(const moegraph::Alignment& alignment,
                                const moegraph::Gating& gating, std::int64_t live_rows,
                                moegraph::Stream stream) {
  const auto pairs = to_host<std::int32_t>(alignment.sorted_ids, stream);
  const auto block_experts = to_host<std::int32_t>(alignment.block_experts, stream);
  const auto shares = to_host<float>(gating.weights, stream);
  const std::int64_t filler = std::ssize(shares);
  std::vector<float> logits(live_rows * kVocabulary);
  for (std::int64_t slot = 0; slot < std::ssize(pairs); ++slot) {
    const std::int64_t pair = pairs[slot];
    if (pair == filler) continue;
    for (std::int64_t token = 0; token < kVocabulary; ++token) {
      logits[pair / kPicks * kVocabulary + token] +=
          shares[pair] * weight(block_experts[slot / kBlock], token);
    }
  }
  return to_device(logits, kVocabulary, stream);
}

}  // namespace toy
