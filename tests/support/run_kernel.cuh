#pragma once

#include <vector>

#include "moegraph/detail/launch.cuh"
#include "moegraph/detail/simt.cuh"
#include "support/rig.h"

namespace moegraph::test {

// Runs a kernel in place on a copy of `values`, and returns what it left there.
template <class T>
std::vector<T> run_kernel(Rig& rig, void (*kernel)(T*), const detail::LaunchShape& shape,
                          const std::vector<T>& values) {
  const Tensor tensor = rig.upload(values);
  detail::launch("test kernel", kernel, shape, rig.stream(), static_cast<T*>(tensor.data));
  return rig.download<T>(tensor);
}

template <class T>
MOEGRAPH_DEVICE T* shared_as() {
  return reinterpret_cast<T*>(detail::shared_memory());
}

}  // namespace moegraph::test
