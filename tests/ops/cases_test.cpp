// Runs tests/cases.json: eagerly, and replayed by the capture manager on a padded bucket.

#include "moegraph/manager.h"
#include "moegraph/stream_backends.h"
#include "ops/case_file.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

constexpr int kSeeds = 400;

TensorView view_of(const TensorView& tensor) { return tensor; }

// An operation on a call's logits or ids, and on any further tensors that have rows.
struct Operation {
  std::vector<TensorView> arguments;
  std::function<std::vector<Value>(Frame&, const Padding&)> run;
  Padding padding;
};

Operation gate_operation(const GateCall& call) {
  const auto run = [call](Frame& frame, const Padding& padding) -> std::vector<Value> {
    const Tensor ids = frame.allocate(call.out.ids.dtype, {frame.rows(), call.k});
    const Tensor weights = frame.allocate(DType::kFloat32, ids.shape);
    const Tensor status = frame.allocate(DType::kUInt8, {frame.rows()});
    GateOptions options = call.options;
    options.padding = padding;
    gate(frame.arguments()[0], call.k, options, {view_of(ids), view_of(weights), view_of(status)},
         frame.stream());
    return {{ids}, {weights}, {status}};
  };
  return {{call.logits}, run, call.options.padding};
}

Operation align_operation(const AlignCall& call) {
  const auto run = [call](Frame& frame, const Padding& padding) {
    const Tensor& ids = frame.arguments()[0];
    const std::int64_t capacity = align_capacity(ids.numel(), call.experts, call.block_size);
    std::vector<Value> out;
    for (const Dims& shape : {Dims{capacity}, Dims{capacity / call.block_size}, Dims{1},
                              Dims{call.experts}, Dims{call.experts + 1}, ids.shape, Dims{1}}) {
      out.push_back({frame.allocate(DType::kInt32, shape), shape.rank() == 1});
    }
    AlignOptions options = call.options;
    options.padding = padding;
    const auto field = [&](int i) { return view_of(out[i].tensor); };
    align(ids, call.experts, call.block_size, options,
          {field(0), field(1), field(2), field(3), field(4), field(5), field(6)}, call.workspace,
          frame.stream());
    return out;
  };
  return {{call.ids}, run, call.options.padding};
}

Operation sample_operation(const SampleCall& call) {
  const auto run = [](Frame& frame, const Padding& padding) -> std::vector<Value> {
    const auto in = frame.arguments();
    const Tensor tokens = frame.allocate(DType::kInt64, {frame.rows()});
    const Tensor status = frame.allocate(DType::kUInt8, {frame.rows()});
    sample(in[0], {.seeds = in[1], .filters = {in[2], in[3], in[4], in[5]}, .padding = padding},
           {view_of(tokens), view_of(status)}, frame.stream());
    return {{tokens}, {status}};
  };
  const Filters& filters = call.options.filters;
  const auto tensor = [](const auto& setting) { return std::get<TensorView>(setting); };
  return {{call.logits, tensor(call.options.seeds), tensor(filters.temperature),
           tensor(filters.top_k), tensor(filters.top_p), tensor(filters.min_p)},
          run};
}

class Cases : public BackendTest {
 protected:
  std::shared_ptr<moegraph::Backend> capture_backend() {
#if MOEGRAPH_WITH_CUDA
    if (device().is_cuda()) return std::make_shared<CudaBackend>(stream());
#endif
    return std::make_shared<HostBackend>(stream().host().threads());
  }

  // The graph is captured on poison, so that nothing right can be left over from the warm-up.
  std::vector<Tensor> replayed(const Operation& operation) {
    std::vector<TensorView> views = operation.arguments;
    if (operation.padding.is_padding) views.push_back(*operation.padding.is_padding);
    const std::int64_t rows = views[0].shape[0];
    std::vector<Value> real;
    std::vector<Value> junk;
    for (const TensorView& view : views) {
      real.push_back({Tensor{view}});
      Dims shape = view.shape;
      shape[0] = rows + kPaddedRows;
      junk.push_back({poisoned(view.dtype, shape)});
      if (view.dtype == DType::kBool) overwrite(junk.back().tensor, std::vector<char>(shape[0]));
    }

    const Step step = [&](Frame& frame) {
      Padding padding{.num_valid = frame.live_rows()};
      const std::int64_t own = std::get<std::int64_t>(operation.padding.num_valid);
      if (own < rows) padding.num_valid = own;
      if (operation.padding.is_padding) padding.is_padding = frame.arguments().back();
      return Outputs{operation.run(frame, padding)};
    };
    Manager manager(capture_backend(), {Buckets({rows + kPaddedRows})});
    manager.run(step, junk);
    const Results results = manager.run(step, real);
    synchronize();
    EXPECT_EQ(manager.stats().replays, 1);
    EXPECT_EQ(manager.stats().padded_rows, kPaddedRows);
    return results.tensors;
  }

  void run_gate(const Case& known, bool replay) {
    const GateCall call(*this, known.gate_problem());
    if (!replay) {
      call.launch();
      return known.expect(call.read());
    }
    const std::vector<Tensor> out = replayed(gate_operation(call));
    known.expect(reference::Gated{read_ints(*this, out[0]), download_floats(out[1]),
                                  read_ints(*this, out[2])});
  }

  void run_align(const Case& known, bool replay) {
    const AlignCall call(*this, known.align_problem());
    if (!replay) {
      call.launch();
      return known.expect(call.read(), 0);
    }
    const std::vector<Tensor> out = replayed(align_operation(call));
    const auto field = [&](int i) { return read_ints(*this, out[i]); };
    known.expect({field(0), field(1), field(2), field(3), field(4), field(5), field(6)},
                 kPaddedRows);
  }

  void run_sample(const Case& known, bool replay) {
    const SampleCall call(*this, known.sample_problem(kSeeds));
    if (!replay) {
      call.launch();
      return known.expect(call.read());
    }
    const std::vector<Tensor> out = replayed(sample_operation(call));
    known.expect(Sampled{read_ints(*this, out[0]), read_ints(*this, out[1])});
  }

  void run_all(bool replay) {
    const std::vector<Case> cases = Case::load_all();
    ASSERT_FALSE(cases.empty());
    for (const Case& known : cases) {
      SCOPED_TRACE(known.name());
      const auto run = [&] {
        if (known.operation() == "gate") return run_gate(known, replay);
        if (known.operation() == "align") return run_align(known, replay);
        ASSERT_EQ(known.operation(), "sample");
        run_sample(known, replay);
      };
      if (const auto word = known.refusal()) {
        EXPECT_THAT(run, refused_with(*word));
      } else {
        run();
      }
    }
  }

  static constexpr std::int64_t kPaddedRows = 3;
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Cases);

TEST_P(Cases, HoldEagerly) { run_all(false); }

TEST_P(Cases, HoldWhenPaddedAndReplayed) { run_all(true); }

}  // namespace
}  // namespace moegraph::test
