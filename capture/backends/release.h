#pragma once

// Freeing memory or a graph would invalidate a CUDA capture on the same thread, so it waits.

#include <memory>

#include "moegraph/tensor.h"

namespace moegraph::detail {

// Around each recording, on its thread.
void hold_releases();
void resume_releases();

// Lets go of `resource` now, or once this thread has stopped recording.
void release(std::shared_ptr<void> resource);

// As `allocate`, but the memory goes through `release`.
Tensor allocate_releasable(Device device, DType dtype, const Dims& shape);

}  // namespace moegraph::detail
