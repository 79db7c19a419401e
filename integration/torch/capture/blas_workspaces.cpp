#include "capture/blas_workspaces.h"

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <tuple>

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

}  // namespace

void free_blas_workspaces(CUstream_st* stream) {
  for (const char* getter : {"_ZN2at4cuda33cublas_handle_stream_to_workspaceEv",
                             "_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv"}) {
    Workspaces& workspaces = torch_cuda_function<Workspaces&()>(getter)();
    const std::unique_lock lock(workspaces.mutex);
    std::erase_if(workspaces.by_handle_and_stream,
                  [&](const auto& entry) { return std::get<1>(entry.first) == stream; });
  }
}

}  // namespace moegraph::python
