#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "current_stream.h"
#include "moegraph/backend.h"
#include "tensors.h"

namespace moegraph::python {

// Forwards to a Python recorder, and runs on torch's current stream.
class PythonBackend final : public Backend {
  // The manager's call in progress.
  struct Call {
    References* references;
    nb::handle key;
  };

 public:
  // The backend's lock, for one manager: what the backend creates meanwhile goes on its list.
  class Use {
   public:
    Use(PythonBackend& backend, References& references, nb::handle key)
        : backend_(backend), lock_(backend.mutex(), std::try_to_lock) {
      if (!lock_) {
        // The lock's holder needs the GIL to finish.
        const nb::gil_scoped_release release;
        lock_.lock();
      }
      outer_ = std::exchange(backend_.call_, {&references, key});
    }
    ~Use() { backend_.call_ = outer_; }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    PythonBackend& backend_;
    std::unique_lock<std::recursive_mutex> lock_;
    Call outer_{};
  };

  PythonBackend(nb::handle device, nb::object recorder)
      : device_(to_device(device)), recorder_(std::move(recorder)) {}

  nb::handle key() const { return call_.key; }
  Stream stream() override { return current_stream(device_); }

  void begin_call() override {
    // torch takes microseconds to make a stream's Python object, and nanoseconds for its handle.
    CUstream_st* handle = stream().cuda();
    if (device_.is_cuda() && last_stream_ == handle) return;
    recorder_.attr("begin_call")();
    last_stream_ = handle;
  }

  Tensor allocate(DType dtype, const Dims& shape) override {
    return allocate_by(recorder_.attr("allocate_static"), dtype, shape);
  }
  Tensor allocate_transient(DType dtype, const Dims& shape) override {
    return allocate_by(recorder_.attr("allocate"), dtype, shape);
  }
  Tensor allocate_intermediate(DType dtype, const Dims& shape) override {
    return allocate_by(recorder_.attr("allocate_intermediate"), dtype, shape);
  }
  Tensor pin(const Tensor& intermediate) override {
    return to_tensor(recorder_.attr("pin")(to_python(intermediate)), *call_.references);
  }
  std::int64_t pool_bytes() override {
    return nb::cast<std::int64_t>(recorder_.attr("pool_bytes")());
  }
  void undo_pool_growth() override { recorder_.attr("undo_pool_growth")(); }

  void begin_capture() override { recorder_.attr("begin_capture")(); }
  void end_capture() override { recorder_.attr("end_capture")(); }
  void begin_segment() override { recorder_.attr("begin_segment")(); }
  void abort_segment() override { recorder_.attr("abort_segment")(); }
  std::unique_ptr<Segment> end_segment() override {
    const nb::object replay = recorder_.attr("end_segment")();
    if (replay.is_none()) return nullptr;
    return std::make_unique<PythonSegment>(call_.references->hold(replay));
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(recorder_.ptr());
    return 0;
  }
  void clear() { recorder_ = nb::none(); }

 private:
  struct PythonSegment final : Segment {
    explicit PythonSegment(Reference function) : replay(std::move(function)) {}
    void launch() override { nb::handle(replay.get())(); }

    Reference replay;
  };

  Tensor allocate_by(const auto& method, DType dtype, const Dims& shape) {
    Tensor tensor = to_tensor(method(to_python(dtype), to_python(shape)), *call_.references);
    // Staging trusts this memory, and torch's modes and defaults can change what a factory returns.
    if (tensor.dtype != dtype || tensor.shape != shape || tensor.device != device_ ||
        !tensor.is_contiguous()) {
      throw std::invalid_argument("moegraph.graphed: the recorder's tensor is not the contiguous " +
                                  std::string(name_of(dtype)) + " " + to_string(shape) + " on " +
                                  to_string(device_) + " that it was asked for");
    }
    return tensor;
  }

  Device device_;
  nb::object recorder_;
  Call call_{};
  std::optional<CUstream_st*> last_stream_;
};

}  // namespace moegraph::python
