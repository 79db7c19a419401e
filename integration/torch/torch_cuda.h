#pragma once

#include <dlfcn.h>

#include <string>

#include "moegraph/device.h"

namespace moegraph::python {

// Linking libtorch_cuda would keep the module from loading beside a CPU-only torch.
template <class Function>
Function* torch_cuda_function(const char* symbol) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* address = library != nullptr ? dlsym(library, symbol) : nullptr;
  if (address == nullptr) {
    throw CudaError(std::string("moegraph: cannot find ") + symbol +
                    "; torch must be a CUDA build");
  }
  return reinterpret_cast<Function*>(address);
}

}  // namespace moegraph::python
