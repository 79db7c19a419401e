// cuBLAS, whose products compute nothing but do write to their workspace. Arguments that are not
// needed are not declared, which the C calling convention allows.

#include <algorithm>

#include "launches.h"

using moegraph::emulator::Machine;
using moegraph::standin::launch_foreign;

namespace {

enum Status { kSuccess = 0, kNotInitialized = 1, kExecutionFailed = 13 };

struct Handle {
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  std::size_t bytes = 0;
};

Status multiply(const Handle& handle) {
  const auto scribble = [handle] {
    std::fill_n(static_cast<char*>(handle.workspace), std::min<size_t>(handle.bytes, 1 << 16), -1);
  };
  return launch_foreign(handle.stream, scribble) == cudaSuccess ? kSuccess : kExecutionFailed;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): cuBLAS's own functions

#define PRODUCT(name) \
  Status name(Handle* handle) { return multiply(*handle); }
#define IGNORED(name) \
  Status name() { return kSuccess; }
#define DESCRIPTOR(name)                   \
  Status name##Create(void** descriptor) { \
    *descriptor = descriptor;              \
    return kSuccess;                       \
  }                                        \
  IGNORED(name##SetAttribute)              \
  IGNORED(name##Destroy)

extern "C" {

Status cublasCreate_v2(Handle** handle) {  // it allocates, so a capture may forbid it
  if (Machine::call(&Machine::permit_unsafe_call) != cudaSuccess) return kNotInitialized;
  *handle = new Handle;
  return kSuccess;
}

Status cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  *handle = {stream};
  return kSuccess;
}

Status cublasSetWorkspace_v2(Handle* handle, void* workspace, std::size_t bytes) {
  *handle = {handle->stream, workspace, bytes};
  return kSuccess;
}

Status cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                      int* found) {
  *found = 1;
  return kSuccess;
}

Status cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                      void*, void*, void* workspace, std::size_t bytes, cudaStream_t stream) {
  return multiply({stream, workspace, bytes});
}

IGNORED(cublasDestroy_v2)
IGNORED(cublasGetMathMode)
IGNORED(cublasSetMathMode)
IGNORED(cublasGetPointerMode_v2)
IGNORED(cublasSetPointerMode_v2)
DESCRIPTOR(cublasLtMatmulDesc)
DESCRIPTOR(cublasLtMatmulPreference)
DESCRIPTOR(cublasLtMatrixLayout)
PRODUCT(cublasDotEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemmEx)

#define PRODUCTS(type)                      \
  PRODUCT(cublas##type##dot_v2)             \
  PRODUCT(cublas##type##gemm_v2)            \
  PRODUCT(cublas##type##gemmStridedBatched) \
  PRODUCT(cublas##type##gemv_v2)            \
  PRODUCT(cublas##type##trsm_v2)            \
  PRODUCT(cublas##type##trsmBatched)
PRODUCTS(S)
PRODUCTS(D)
PRODUCTS(C)

}  // extern "C"

// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
