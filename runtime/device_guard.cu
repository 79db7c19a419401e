// cudaSetDevice creates the device's context, which takes hundreds of megabytes. Going back with it
// would put one on GPU 0, the default of every thread, in each process of a server. So the guard
// uses the driver's stack of contexts, which the runtime follows.

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

// Linking the driver would keep the library from loading on a machine without one. Where the
// runtime has not loaded it either, the null handle searches the program itself.
template <class Function>
Function* from_driver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(dlsym(driver, name));
}

struct Driver {
  decltype(&cuDeviceGet) get_device = from_driver<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(&cuDevicePrimaryCtxRetain) retain =
      from_driver<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(&cuCtxPushCurrent) push = from_driver<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  decltype(&cuCtxPopCurrent) pop = from_driver<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");

  std::mutex mutex;
  std::map<int, CUcontext> contexts;  // retained for good, as the runtime does

  CUresult push_primary_context(int ordinal) {
    if (!get_device || !retain || !push || !pop) return CUDA_ERROR_STUB_LIBRARY;
    const std::scoped_lock lock(mutex);
    CUcontext& context = contexts[ordinal];
    if (context == nullptr) {
      CUdevice device = 0;
      if (const CUresult status = get_device(&device, ordinal)) return status;
      if (const CUresult status = retain(&context, device)) return status;
    }
    return push(context);
  }
};

Driver& driver() {
  static auto* const loaded = new Driver;  // outlives every static that holds device memory
  return *loaded;
}

}  // namespace

DeviceGuard::DeviceGuard(int device) { check_cuda(enter(device), "choosing the device"); }
DeviceGuard::DeviceGuard(int device, std::nothrow_t /*tag*/) noexcept { enter(device); }

DeviceGuard::~DeviceGuard() {
  CUcontext popped = nullptr;
  if (has_switched_) driver().pop(&popped);
}

cudaError_t DeviceGuard::enter(int device) {
  int current = 0;
  if (const cudaError_t status = cudaGetDevice(&current)) return status;
  if (current == device) return cudaSuccess;
  const CUresult status = driver().push_primary_context(device);
  has_switched_ = status == CUDA_SUCCESS;
  return static_cast<cudaError_t>(status);  // the two number their errors alike
}

}  // namespace moegraph::detail
