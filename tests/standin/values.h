#pragma once

// The arguments and results of an operator, as the dispatcher boxes them.

#include <ATen/core/ivalue.h>
#include <ATen/ops/from_blob.h>

#include <functional>
#include <map>
#include <vector>

namespace moegraph::standin {

using at::Tensor;
using c10::IValue;
using Values = std::vector<IValue>;

inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

inline IValue converted(const IValue& value, at::ScalarType type) {
  return map_tensors(value, [&](const Tensor& tensor) { return tensor.to(type); });
}

// Freezes what a launch would: the address and layout of a device tensor, the value of a host one.
class Freezer {
 public:
  Values operator()(c10::ArrayRef<IValue> values) {
    Values frozen;
    for (const IValue& value : values) {
      frozen.push_back(value.isDevice() ? IValue(at::Device(at::kCPU))
                                        : map_tensors(value, std::ref(*this)));
    }
    return frozen;
  }

  Tensor operator()(const Tensor& tensor) {
    Tensor& frozen = seen_[tensor.unsafeGetTensorImpl()];
    if (frozen.defined()) return frozen;
    if (!tensor.is_cuda()) {
      frozen = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        frozen.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return frozen;
    }
    frozen = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
                           tensor.strides(), at::dtype(tensor.dtype()));
    frozen._set_conj(tensor.is_conj());
    frozen._set_neg(tensor.is_neg());
    return frozen;
  }

 private:
  std::map<const void*, Tensor> seen_;
};

// Copies the CPU's result to where the CUDA operator has put its own.
inline void store(const IValue& target, const IValue& value) {
  if (target.isList()) {
    for (size_t at = 0; at < target.toListRef().size(); ++at) {
      store(target.toListRef()[at], value.toListRef()[at]);
    }
  } else if (target.isTensor() && target.toTensor().defined() && value.toTensor().defined()) {
    const Tensor &to = target.toTensor(), &from = value.toTensor();
    // Statistics that only a backward pass reads may be empty on one device.
    if (!to.is_same(from) && to.numel() * from.numel() > 0) to.copy_(from.reshape(to.sizes()));
  }
}

}  // namespace moegraph::standin
