#pragma once

// The part of Rig that needs the CUDA runtime, real or emulated.

#include <functional>
#include <memory>

#include "moegraph/stream.h"

namespace moegraph::test {

std::shared_ptr<CUstream_st> create_cuda_stream(int device);
void synchronize_cuda(Stream stream);
void wait_for_cuda(Stream waiter, Stream awaited);  // on the device, through an event
std::function<void()> record_cuda(Stream stream, const std::function<void()>& work);

}  // namespace moegraph::test
