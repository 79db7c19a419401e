#pragma once

// Stands before the toolkit's header of this name, so that the host compiler can build .cu files.

#include <cuda_runtime_api.h>

#include <type_traits>

#include "emulator/intrinsics.h"
#include "emulator/launch.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's own names

#define __CUDA_ARCH_LIST__ 800, 900

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const std::type_identity_t<Params>& params) {
  static_assert(std::is_trivially_copyable_v<Params>, "parameters reach a GPU as bytes");
  return moegraph::emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                                    [kernel, params] { kernel(params); });
}

template <class Params>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Params)) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <class Params>
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, void (*kernel)(Params),
                                           const cudaLaunchConfig_t* config) {
  return cudaOccupancyMaxActiveClusters(clusters, reinterpret_cast<const void*>(kernel), config);
}

// NOLINTEND(readability-identifier-naming)
