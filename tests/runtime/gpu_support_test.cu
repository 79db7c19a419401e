// A machine that cannot run the kernels is told what to do. These run in the emulator alone.

#include <gmock/gmock.h>

#include "moegraph/detail/gpu_support.h"
#include "moegraph/detail/launch.cuh"

namespace moegraph::test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

std::string message_of(cudaError_t status) {
  try {
    detail::check_cuda(status, "a call");
  } catch (const CudaError& error) {
    return error.what();
  }
  return "no error";
}

TEST(GpuSupport, AnOldDriverIsNamedWithTheOneNeeded) {
  const std::string needed = "for CUDA " + std::to_string(CUDART_VERSION / 1000) + ".";
  for (const cudaError_t status : {cudaErrorInsufficientDriver, cudaErrorUnsupportedPtxVersion}) {
    EXPECT_THAT(message_of(status),
                HasSubstr("The driver runs CUDA 12.8: install an NVIDIA driver " + needed));
  }
}

TEST(GpuSupport, AnUnsupportedGpuIsToldWhatWasBuilt) {
  EXPECT_THAT(message_of(cudaErrorNoKernelImageForDevice),
              HasSubstr("built for: sm_80 sm_90. From sm_80 on, install moegraph again"));
}

TEST(GpuSupport, AHiddenGpuPointsAtTheVariable) {
  EXPECT_THAT(message_of(cudaErrorNoDevice), HasSubstr("CUDA_VISIBLE_DEVICES"));
}

TEST(GpuSupport, OtherErrorsGetNoAdvice) {
  EXPECT_THAT(message_of(cudaErrorInvalidValue), EndsWith("a call failed: cudaErrorInvalidValue"));
}

TEST(GpuSupport, OnlyAGpuThatExistsIsAccepted) {
  EXPECT_NO_THROW(detail::require_gpu(1));
  EXPECT_THROW(detail::require_gpu(2), CudaError);
}

}  // namespace
}  // namespace moegraph::test
