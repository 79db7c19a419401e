#include "capture/backend.h"

#include <stdexcept>
#include <utility>

#include "current_stream.h"
#include "tensors.h"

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

PythonBackend::Use::Use(PythonBackend& backend, References& references, nb::handle key)
    : backend_(backend), lock_(backend.mutex(), std::try_to_lock) {
  if (!lock_) {
    // The lock's holder needs the GIL to finish.
    const nb::gil_scoped_release release;
    lock_.lock();
  }
  previous_ = std::exchange(backend_.references_, &references);
  previous_key_ = std::exchange(backend_.key_, key);
}

PythonBackend::Use::~Use() {
  backend_.references_ = previous_;
  backend_.key_ = previous_key_;
}

PythonBackend::PythonBackend(nb::handle device, nb::object recorder)
    : device_(to_device(device)), recorder_(std::move(recorder)) {}

Stream PythonBackend::stream() { return current_stream(device_); }

void PythonBackend::begin_call() {
  // torch takes microseconds to make a stream's Python object, and nanoseconds to give its handle.
  CUstream_st* handle = stream().cuda();
  if (device_.is_cuda() && last_stream_ == handle) return;
  recorder_.attr("begin_call")();
  last_stream_ = handle;
}

Tensor PythonBackend::allocate_by(const auto& method, DType dtype, const Dims& shape) {
  const nb::object allocated = method(to_python(dtype), to_python(shape));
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

Tensor PythonBackend::allocate(DType dtype, const Dims& shape) {
  return allocate_by(recorder_.attr("allocate_static"), dtype, shape);
}

Tensor PythonBackend::allocate_transient(DType dtype, const Dims& shape) {
  return allocate_by(recorder_.attr("allocate"), dtype, shape);
}

Tensor PythonBackend::allocate_intermediate(DType dtype, const Dims& shape) {
  return allocate_by(recorder_.attr("allocate_intermediate"), dtype, shape);
}

Tensor PythonBackend::pin(const Tensor& intermediate) {
  return to_tensor(recorder_.attr("pin")(to_python(intermediate)), *references_);
}

std::int64_t PythonBackend::pool_bytes() {
  return nb::cast<std::int64_t>(recorder_.attr("pool_bytes")());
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
