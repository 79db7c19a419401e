#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "moegraph/backend.h"
#include "references.h"

namespace moegraph::python {

// Forwards to a Python recorder, and runs on torch's current stream.
class PythonBackend final : public Backend {
 public:
  // The backend's lock, for one manager: what the backend creates meanwhile goes on its list.
  class Use {
   public:
    Use(PythonBackend& backend, References& references, nb::handle key = {});
    ~Use();
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    PythonBackend& backend_;
    std::unique_lock<std::recursive_mutex> lock_;
    References* previous_;
    nb::handle previous_key_;
  };

  PythonBackend(nb::handle device, nb::object recorder);

  // The key of the call in progress.
  nb::handle key() const { return key_; }

  Stream stream() override;
  void begin_call() override;
  Tensor allocate(DType dtype, const Dims& shape) override;
  Tensor allocate_intermediate(DType dtype, const Dims& shape) override;
  void begin_capture() override { recorder_.attr("begin_capture")(); }
  void end_capture() override { recorder_.attr("end_capture")(); }
  void begin_segment() override { recorder_.attr("begin_segment")(); }
  std::unique_ptr<Segment> end_segment() override;
  void abort_segment() override { recorder_.attr("abort_segment")(); }
  Tensor allocate_transient(DType dtype, const Dims& shape) override;
  Tensor pin(const Tensor& intermediate) override;
  std::int64_t pool_bytes() override;
  void undo_pool_growth() override { recorder_.attr("undo_pool_growth")(); }

  int traverse(visitproc visit, void* arg) const;
  void clear() { recorder_ = nb::none(); }

 private:
  Tensor allocate_by(const auto& method, DType dtype, const Dims& shape);

  Device device_;
  nb::object recorder_;
  References* references_ = nullptr;
  nb::handle key_;
  std::optional<CUstream_st*> last_stream_;
};

}  // namespace moegraph::python
