#pragma once

#include <memory>
#include <mutex>

#include "capture_references.h"
#include "moegraph/backend.h"

namespace moegraph::python {

// Forwards to a Python recorder, and runs on torch's current stream.
class PythonBackend final : public Backend {
 public:
  // The backend's lock, for one manager: what the backend creates meanwhile goes on its list.
  class Use {
   public:
    Use(PythonBackend& backend, References& references);
    ~Use() { backend_.references_ = previous_; }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    PythonBackend& backend_;
    std::unique_lock<std::recursive_mutex> lock_;
    References* previous_;
  };

  PythonBackend(nb::handle device, nb::object recorder);

  // Under the lock, before a manager submits anything.
  void begin_call() { recorder_.attr("begin_call")(); }

  Stream stream() override;
  Tensor allocate(DType dtype, const Dims& shape) override;
  Tensor allocate_intermediate(DType dtype, const Dims& shape) override;
  void begin_capture() override { recorder_.attr("begin_capture")(); }
  void end_capture() override { recorder_.attr("end_capture")(); }
  void begin_segment() override { recorder_.attr("begin_segment")(); }
  std::unique_ptr<Segment> end_segment() override;
  void abort_segment() override { recorder_.attr("abort_segment")(); }

  int traverse(visitproc visit, void* arg) const;
  void clear() { recorder_ = nb::none(); }

 private:
  Device device_;
  nb::object recorder_;
  References* references_ = nullptr;
};

}  // namespace moegraph::python
