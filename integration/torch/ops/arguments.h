#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moegraph/history.h"
#include "ops/operands.h"

namespace moegraph::python {

// Reads the arguments of one operator call off torch's stack, in the order of the schema. The
// views that it gives are valid for as long as it lives.
//
// The stack owns whatever has not been read, so throwing halfway would leak tensors. The first
// refusal is therefore kept until `finish`.
class OpArguments {
 public:
  OpArguments(std::string_view operation, std::span<const StableIValue> stack);

  template <class T>
  T next() {
    return torch::stable::detail::to<T>(stack_[position_++]);
  }

  TensorView input(std::string_view name);
  TensorView output(std::string_view name);
  std::optional<TensorView> optional_input(std::string_view name);
  std::optional<TensorView> optional_output(std::string_view name);

  // Each reads a scalar, then the optional tensor that overrides it.
  ScalarOrTensor<float> real_or_tensor(std::string_view name);
  ScalarOrTensor<std::int64_t> integer_or_tensor(std::string_view name);
  ScalarOrTensor<std::int64_t> num_valid() { return integer_or_tensor("num_valid"); }
  std::optional<History> history();

  // Reads a string. `words` spells the enumerators, in their order.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> words) {
    return static_cast<Enum>(index_of_word(name, words));
  }

  // Throws what was refused, or gives torch's stream on the device of the first tensor.
  Stream finish() const;

  // Uninitialised int32 from torch's allocator, on that device: a graph being captured gets it
  // from its own pool.
  TensorView workspace(std::int64_t size);

 private:
  TensorView view(std::string_view name, torch::stable::Tensor tensor, Operands::Use use);
  int index_of_word(std::string_view name, std::initializer_list<std::string_view> words);
  void refuse(std::string reason);

  std::string_view operation_;
  std::span<const StableIValue> stack_;
  std::size_t position_ = 0;
  std::vector<torch::stable::Tensor> tensors_;
  Operands operands_;
  std::string refusal_;
};

}  // namespace moegraph::python
