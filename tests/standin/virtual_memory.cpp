// The driver's virtual memory, for torch's expandable segments. Memory comes into being where it is
// mapped. Unlike cudaFree, unmapping waits for no work.

#include <cuda.h>

#include "machine.h"

using moegraph::emulator::Machine;

namespace {

std::byte* address(CUdeviceptr pointer) {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

// The driver's errors have the numbers of the runtime's.
CUresult driver_call(const std::function<cudaError_t(Machine&)>& body) {
  return static_cast<CUresult>(Machine::call(body));
}

}  // namespace

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  *ptr = reinterpret_cast<CUdeviceptr>(moegraph::emulator::reserve_pages(size).data());
  return CUDA_SUCCESS;
}

// The handle is the device.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long) {
  *handle = prop->location.id;
  return driver_call([&](Machine& machine) {
    return size > machine.memory.free_bytes(prop->location.id) ? cudaErrorMemoryAllocation
                                                               : cudaSuccess;
  });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  return driver_call([&](Machine& machine) {
    machine.memory.map(static_cast<int>(handle), {address(ptr), size});
    return cudaSuccess;
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t) {
  return driver_call([&](Machine& machine) {
    return machine.memory.release(address(ptr)) ? cudaSuccess : cudaErrorInvalidValue;
  });
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
