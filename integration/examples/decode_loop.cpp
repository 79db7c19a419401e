// A decode loop without torch. Each step replays a graph of gate and alignment, breaks for the
// caller's own experts, and replays a graph of the sampler. It takes a GPU if there is one.

#include <moegraph/manager.h>
#include <moegraph/route.h>
#include <moegraph/sample.h>
#include <moegraph/stream_backends.h>

#include <iostream>

#include "toy_model.h"

#if MOEGRAPH_WITH_CUDA
#include <cuda_runtime.h>
#endif

namespace {

namespace mg = moegraph;
using enum mg::DType;

std::shared_ptr<mg::Backend> choose_backend(const mg::Threads& threads) {
#if MOEGRAPH_WITH_CUDA
  cudaStream_t stream = nullptr;
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess) {
    return std::make_shared<mg::CudaBackend>(mg::Stream(0, stream));
  }
#endif
  return std::make_shared<mg::HostBackend>(threads);
}

mg::TensorView view(const mg::TensorView& tensor) { return tensor; }

// Runs twice for each bucket, to warm up and to record. After that only the break runs.
mg::Outputs step(mg::Frame& frame) {
  const auto arguments = frame.arguments();  // router logits, seeds, position
  const std::int64_t rows = frame.rows();
  const mg::Padding padding{.num_valid = frame.live_rows()};
  const auto buffer = [&](const mg::Dims& shape, mg::DType dtype = kInt32) {
    return view(frame.allocate(dtype, shape));  // the frame keeps the memory to the end of the call
  };

  const std::int64_t slots = mg::align_capacity(rows * toy::kPicks, toy::kExperts, toy::kBlock);
  const mg::Gating gating{.ids = buffer({rows, toy::kPicks}),
                          .weights = buffer({rows, toy::kPicks}, kFloat32),
                          .status = buffer({rows}, kUInt8)};
  const mg::Alignment alignment{.sorted_ids = buffer({slots}),
                                .block_experts = buffer({slots / toy::kBlock}),
                                .total = buffer({1}),
                                .counts = buffer({toy::kExperts}),
                                .offsets = buffer({toy::kExperts + 1}),
                                .slots = buffer({rows, toy::kPicks}),
                                .invalid = buffer({1})};
  mg::route(arguments[0], toy::kPicks, toy::kBlock, {.gate = {.padding = padding}}, gating,
            alignment, buffer({mg::align_workspace_size(toy::kExperts)}), frame.stream());

  const auto logits = frame.eager([=](mg::Frame& now) {
    return std::vector<mg::Value>{
        {toy::experts(alignment, gating, now.live_count(), now.stream())}};
  });

  const mg::Tensor tokens = frame.allocate(kInt64, {rows});
  const mg::SampleOptions options{.seeds = arguments[1],
                                  .positions = arguments[2],
                                  .filters = {.top_k = std::int64_t{20}, .top_p = 0.9F},
                                  .padding = padding};
  mg::sample(logits[0], options, {view(tokens), buffer({rows}, kUInt8)}, frame.stream());
  return {.values = {{tokens}}};
}

void decode() {
  const mg::OpenMpThreads threads;
  const auto backend = choose_backend(threads);
  const mg::Stream stream = backend->stream();
  mg::Manager manager(backend, {.buckets = mg::Buckets({2, 4})});

  std::vector<std::int64_t> tokens{1, 2, 3, 4};
  std::vector<std::int64_t> seeds{11, 22, 33, 44};
  for (std::int64_t position = 0; !tokens.empty(); ++position) {
    const std::vector<mg::Value> arguments{
        {toy::router(tokens, stream)},
        {toy::to_device(seeds, stream)},
        {toy::to_device(std::vector(tokens.size(), position), stream)}};
    tokens = toy::to_host<std::int64_t>(manager.run(step, arguments).tensors[0], stream);
    for (const std::int64_t token : tokens) std::cout << token << ' ';
    std::cout << '\n';
    if (position % 2 == 1) tokens.pop_back(), seeds.pop_back();  // a request ends
  }
  const mg::Stats stats = manager.stats();
  std::cout << stats.captures << " captures, " << stats.replays << " replays and "
            << stats.padded_rows << " padded rows on " << to_string(stream.device()) << '\n';
}

}  // namespace

int main() try { decode(); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
