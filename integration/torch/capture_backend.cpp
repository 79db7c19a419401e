#include "capture_backend.h"

#include <stdexcept>
#include <utility>

#include "capture_tensors.h"
#include "torch_stream.h"

namespace moegraph::python {
namespace {

class PythonSegment final : public Segment {
 public:
  explicit PythonSegment(Reference replay) : replay_(std::move(replay)) {}

  void launch() override { nb::handle(replay_.get())(); }

 private:
  Reference replay_;
};

}  // namespace

PythonBackend::Use::Use(PythonBackend& backend, References& references)
    : backend_(backend), lock_(backend.mutex(), std::try_to_lock) {
  if (!lock_) {
    // The lock's holder needs the GIL to finish.
    const nb::gil_scoped_release release;
    lock_.lock();
  }
  previous_ = std::exchange(backend_.references_, &references);
}

PythonBackend::PythonBackend(nb::handle device, nb::object recorder)
    : device_(to_device(device)), recorder_(std::move(recorder)) {}

Stream PythonBackend::stream() { return current_stream(device_); }

Tensor PythonBackend::allocate(DType dtype, const Dims& shape) {
  const nb::object allocated =
      recorder_.attr("allocate")(to_python(dtype), to_python({shape.begin(), shape.end()}));
  Tensor tensor = to_tensor(allocated, *references_);
  // Staging trusts this memory, and torch's modes and defaults can change what a factory returns.
  if (tensor.dtype != dtype || tensor.shape != shape || tensor.device != device_ ||
      !tensor.is_contiguous()) {
    throw std::invalid_argument("moegraph.graphed: the recorder's tensor is not the contiguous " +
                                std::string(name_of(dtype)) + " " + to_string(shape) + " on " +
                                to_string(device_) + " that it was asked for");
  }
  return tensor;
}

// A Python step makes its intermediates through torch, whose graphs bring their own pool.
Tensor PythonBackend::allocate_intermediate(DType dtype, const Dims& shape) {
  return allocate(dtype, shape);
}

std::unique_ptr<Segment> PythonBackend::end_segment() {
  const nb::object replay = recorder_.attr("end_segment")();
  if (replay.is_none()) return nullptr;
  return std::make_unique<PythonSegment>(references_->hold(replay));
}

int PythonBackend::traverse(visitproc visit, void* arg) const {
  Py_VISIT(recorder_.ptr());
  return 0;
}

}  // namespace moegraph::python
