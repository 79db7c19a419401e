// What capture/backends/cuda_pool.py needs, and torch does not offer.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <tuple>

#include "bindings.h"
#include "moegraph/detail/checker.h"
#include "moegraph/detail/cuda_streams.h"
#include "moegraph/detail/portable.h"
#include "torch_cuda.h"

namespace moegraph::python {
namespace {

// The layouts of at::DataPtr and at::cuda::WorkspaceMapWithMutex, which the stable ABI hides.
struct DataPtr {
  void* data;
  std::unique_ptr<void, void (*)(void*)> owner;
  std::int8_t device_type;
  std::int8_t device_index;
};

struct Workspaces {
  std::map<std::tuple<void*, void*>, DataPtr> by_handle_and_stream;
  std::shared_mutex mutex;
};

// Frees the cuBLAS workspaces that torch keeps for `stream`, and no others.
//
// Only for torch 2.10 and 2.11, whose tables it edits: they offer no such call. Later releases do
// this themselves when they destroy a graph that was captured on the stream.
void free_blas_workspaces(std::uintptr_t stream) {
  for (const char* getter : {"_ZN2at4cuda33cublas_handle_stream_to_workspaceEv",
                             "_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv"}) {
    Workspaces& workspaces = torch_cuda_function<Workspaces&()>(getter)();
    const std::unique_lock lock(workspaces.mutex);
    std::erase_if(workspaces.by_handle_and_stream, [&](const auto& entry) {
      return reinterpret_cast<std::uintptr_t>(std::get<1>(entry.first)) == stream;
    });
  }
}

std::uintptr_t create_stream(int device) {
  const detail::Checker refuses_a_build_without_cuda("graphed", Device::cuda(device));
  CUstream_st* stream = nullptr;
  if constexpr (detail::kWithCuda) stream = detail::create_stream(device);
  return reinterpret_cast<std::uintptr_t>(stream);
}

}  // namespace

void bind_cuda_pool(nb::module_& module) {
  module.def("create_stream", &create_stream);
  module.def("free_blas_workspaces", &free_blas_workspaces);
}

}  // namespace moegraph::python
