#pragma once

#include <memory>
#include <vector>

#include "capture/add.h"
#include "moegraph/manager.h"
#include "moegraph/stream_backends.h"
#include "support/backend_test.h"

namespace moegraph::test {

using Ints = std::vector<int>;
using Values = std::vector<Value>;

// On contiguous int32 tensors.
inline void add_on(Stream stream, const Tensor& sum, const Tensor& left, const Tensor& right) {
  const Add add{static_cast<int*>(sum.data), static_cast<int*>(left.data),
                static_cast<int*>(right.data), sum.numel(), right.numel()};
  if (!stream.device().is_cuda()) {
    stream.host().submit([add] {
      for (std::int64_t i = 0; i < add.size; ++i) add(i);
    });
  } else if constexpr (detail::kWithCuda) {
    add_on_gpu(add, stream);
  }
}

inline void add_into(Frame& frame, const Tensor& sum, const Tensor& left, const Tensor& right) {
  add_on(frame.stream(), sum, left, right);
}

inline void add_at(Frame& frame, const Tensor& cache, const Tensor& slots) {
  const AddAt add{static_cast<int*>(cache.data), static_cast<int*>(slots.data), slots.numel()};
  if (!frame.stream().device().is_cuda()) {
    frame.stream().host().submit(add);
  } else if constexpr (detail::kWithCuda) {
    add_on_gpu(add, frame.stream());
  }
}

inline Tensor add(Frame& frame, const Tensor& left, const Tensor& right) {
  Tensor sum = frame.allocate(DType::kInt32, left.shape);
  add_into(frame, sum, left, right);
  return sum;
}

inline Tensor doubled(Frame& frame, const Tensor& x) { return add(frame, x, x); }
inline Value whole(const Tensor& tensor) { return {tensor, true}; }
inline Outputs returning(const Tensor& tensor) { return {{Value{tensor}}}; }

inline Outputs double_step(Frame& frame) { return returning(doubled(frame, frame.arguments()[0])); }

// Returns the static buffers, padded rows and all.
inline Outputs reveal_step(Frame& frame) {
  Outputs outputs;
  for (const Tensor& argument : frame.arguments()) outputs.values.push_back(whole(argument));
  return outputs;
}

inline auto cannot_capture(const char* cause) {
  return testing::ThrowsMessage<CaptureError>(testing::HasSubstr(cause));
}

inline std::shared_ptr<Backend> make_backend(Rig& rig) {
  if constexpr (detail::kWithCuda) {
    if (rig.device().is_cuda()) return std::make_shared<CudaBackend>(rig.stream());
  }
  return std::make_shared<HostBackend>(rig.stream().host().threads());
}

class CaptureTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    backend = make_backend(*this);
    manager = make_manager();
  }

  std::unique_ptr<Manager> make_manager(std::int64_t max_graphs = 64) {
    return std::make_unique<Manager>(backend, ManagerOptions{Buckets({2, 4, 8}), max_graphs});
  }

  Results run(const Step& step, const Values& arguments, const CallOptions& options = {}) {
    return manager->run(step, arguments, options);
  }

  // For a step of one argument and one result.
  Ints call(const Step& step, const Ints& x, const CallOptions& options = {}) {
    return first(run(step, {{upload(x)}}, options));
  }
  auto calling(const Step& step, const Ints& x = {1, 2, 3}) {
    return [this, step, x] { call(step, x); };
  }

  Ints first(const Results& results) { return download<int>(results.tensors.at(0)); }

  // Captures, replays and eager runs.
  Ints counts() const {
    const Stats stats = manager->stats();
    return {static_cast<int>(stats.captures), static_cast<int>(stats.replays),
            static_cast<int>(stats.eager_runs)};
  }

  std::shared_ptr<Backend> backend;
  std::unique_ptr<Manager> manager;
};

}  // namespace moegraph::test
