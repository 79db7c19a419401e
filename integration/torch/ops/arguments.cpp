#include "ops/arguments.h"

#include <fmt/ranges.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "current_stream.h"
#include "moegraph/detail/checker.h"
#include "moegraph/detail/format.h"

namespace moegraph::python {
namespace {

using TorchTensor = torch::stable::Tensor;
using Use = Operands::Use;
using torch::headeronly::ScalarType;

std::optional<DType> dtype_with_code(std::int32_t code) {
  static const auto known = std::to_array<std::pair<std::int32_t, DType>>({
      {aoti_torch_dtype_float32(), DType::kFloat32},
      {aoti_torch_dtype_int32(), DType::kInt32},
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16},
      {aoti_torch_dtype_float16(), DType::kFloat16},
      {aoti_torch_dtype_int64(), DType::kInt64},
      {aoti_torch_dtype_uint8(), DType::kUInt8},
      {aoti_torch_dtype_bool(), DType::kBool},
      {aoti_torch_dtype_uint32(), DType::kUInt32},
      {aoti_torch_dtype_uint64(), DType::kUInt64},
      {aoti_torch_dtype_int8(), DType::kInt8},
      {aoti_torch_dtype_int16(), DType::kInt16},
      {aoti_torch_dtype_uint16(), DType::kUInt16},
      {aoti_torch_dtype_float8_e4m3fn(), DType::kFloat8E4M3},
      {aoti_torch_dtype_float8_e5m2(), DType::kFloat8E5M2},
      {aoti_torch_dtype_float64(), DType::kFloat64},
      {aoti_torch_dtype_complex64(), DType::kComplex64},
      {aoti_torch_dtype_complex128(), DType::kComplex128},
  });
  for (const auto& [known_code, dtype] : known) {
    if (known_code == code) return dtype;
  }
  return std::nullopt;
}

// The operators are registered for these two kinds of device alone.
Device device_of(const TorchTensor& tensor) {
  return tensor.is_cuda() ? Device::cuda(tensor.get_device_index()) : Device::cpu();
}

Dims to_dims(torch::headeronly::IntHeaderOnlyArrayRef values) {
  return Dims(std::span(values.data(), values.size()));
}

}  // namespace

OpArguments::OpArguments(std::string_view operation, std::span<const StableIValue> stack)
    : operation_(operation), stack_(stack) {
  tensors_.reserve(stack.size());
}

TensorView OpArguments::input(std::string_view name) {
  return view(name, next<TorchTensor>(), Use::kRead);
}

TensorView OpArguments::output(std::string_view name) {
  return view(name, next<TorchTensor>(), Use::kWritten);
}

std::optional<TensorView> OpArguments::optional_input(std::string_view name) {
  const auto tensor = next<std::optional<TorchTensor>>();
  if (!tensor) return std::nullopt;
  return view(name, *tensor, Use::kRead);
}

std::optional<TensorView> OpArguments::optional_output(std::string_view name) {
  const auto tensor = next<std::optional<TorchTensor>>();
  if (!tensor) return std::nullopt;
  return view(name, *tensor, Use::kWritten);
}

ScalarOrTensor<float> OpArguments::real_or_tensor(std::string_view name) {
  const auto scalar = static_cast<float>(next<double>());
  if (const auto tensor = optional_input(name)) return *tensor;
  return scalar;
}

ScalarOrTensor<std::int64_t> OpArguments::integer_or_tensor(std::string_view name) {
  const auto scalar = next<std::int64_t>();
  if (const auto tensor = optional_input(name)) return *tensor;
  return scalar;
}

std::optional<History> OpArguments::history() {
  const auto seen = optional_input("history.seen");
  const auto counts = optional_input("history.counts");
  if (!seen && !counts) return std::nullopt;
  // Half a history is for the operation to refuse.
  return History{seen.value_or(TensorView{}), counts.value_or(TensorView{})};
}

Stream OpArguments::finish() const {
  const Device device = device_of(tensors_.front());
  if (!refusal_.empty()) detail::Checker(operation_, device).fail("{}", refusal_);
  operands_.check_apart(operation_);
  return current_stream(device);
}

TensorView OpArguments::workspace(std::int64_t size) {
  const TorchTensor tensor = torch::stable::new_empty(tensors_.front(), {size}, ScalarType::Int);
  return view("workspace", tensor, Use::kWritten);
}

TensorView OpArguments::view(std::string_view name, TorchTensor tensor, Use use) {
  const TorchTensor& held = tensors_.emplace_back(std::move(tensor));
  std::int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(held.get(), &code));
  const std::optional<DType> dtype = dtype_with_code(code);
  if (!dtype) {
    refuse(detail::formatted("{} has dtype {}; expected a standard integer or floating dtype", name,
                             torch::headeronly::toString(static_cast<ScalarType>(code))));
    return {};
  }
  if (held.dim() > Dims::kMaxRank) {
    refuse(
        detail::formatted("{} has shape {}; expected 2 dimensions or fewer", name, held.sizes()));
    return {};
  }
  void* data =
      use == Use::kWritten ? held.mutable_data_ptr() : const_cast<void*>(held.const_data_ptr());
  const TensorView result{data, *dtype, device_of(held), to_dims(held.sizes()),
                          to_dims(held.strides())};
  operands_.add(name, result, use);
  return result;
}

int OpArguments::index_of_word(std::string_view name,
                               std::initializer_list<std::string_view> words) {
  // torch 2.11's own conversion to std::string leaks.
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(next<StringHandle>(),
                                                                             torch_delete_string);
  const char* text = nullptr;
  std::size_t length = 0;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &text));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &length));
  const std::string_view word(text, length);
  const auto* found = std::ranges::find(words, word);
  if (found != words.end()) return static_cast<int>(found - words.begin());
  refuse(
      detail::formatted("{} is '{}'; expected one of '{}'", name, word, fmt::join(words, "', '")));
  return 0;
}

void OpArguments::refuse(std::string reason) {
  if (refusal_.empty()) refusal_ = std::move(reason);
}

}  // namespace moegraph::python
