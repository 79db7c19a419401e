#include "capture/capture_test.h"
#include "support/cuda_calls.h"

namespace moegraph::test {
namespace {

using testing::ElementsAre;
using testing::Throws;

struct Surprise : std::exception {};

class CaptureFailures : public CaptureTest {
 protected:
  // Nothing of the failed call is kept. Its bucket can be captured and replayed, and eager work
  // runs.
  void expect_usable() {
    EXPECT_THAT(counts(), ElementsAre(0, 0, 0));
    EXPECT_THAT(call(double_step, {1, 2, 3}), ElementsAre(2, 4, 6));
    EXPECT_THAT(call(double_step, {4, 5, 6}), ElementsAre(8, 10, 12));
    EXPECT_EQ(call(double_step, Ints(9, 1)), Ints(9, 2));
    EXPECT_THAT(counts(), ElementsAre(1, 1, 1));
  }

  // Does `misdeed` amid the work of one pass.
  static Step in_pass(Pass pass, const std::function<void(Frame&)>& misdeed) {
    return [=](Frame& frame) {
      const Tensor twice = doubled(frame, frame.arguments()[0]);
      if (frame.pass() == pass) misdeed(frame);
      return returning(doubled(frame, twice));
    };
  }
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(CaptureFailures);

TEST_P(CaptureFailures, BadArgumentsAreRefusedBeforeTheStepRuns) {
  const Step step = [](Frame&) -> Outputs { throw Surprise(); };
  const Tensor x = upload(Ints{1, 2, 3});
  EXPECT_THAT([&] { run(step, {{x}, {upload(Ints{1, 2})}}); },
              refused_with("argument 1", "[2]", "3 rows"));
  Tensor elsewhere = x;
  elsewhere.device = Device::cuda(7);
  EXPECT_THAT([&] { run(step, {{elsewhere}}); }, refused_with("argument 0", "cuda:7"));
  EXPECT_THAT([&] { run(nullptr, {{x}}); }, refused_with("step is empty"));
  EXPECT_THAT([&] { make_manager(-1); }, refused_with("max_graphs is -1"));
  EXPECT_THAT([] { return Manager(nullptr); }, refused_with("backend is null"));
  expect_usable();
}

TEST_P(CaptureFailures, ACallWithinTheCallersOwnRecordingIsRefused) {
  const Tensor x = upload(Ints{1, 2, 3});
  const Stream own = backend->stream();
  const auto expect_refusal = [&] {
    EXPECT_THAT([&] { run(double_step, {{x}}); }, cannot_capture("captured into another graph"));
  };
  if (own.device().is_cuda()) {
    record(expect_refusal);  // throws if the refusal has harmed that capture
  } else {
    own.host().begin_recording();
    expect_refusal();
    EXPECT_TRUE(own.host().end_recording().empty());
  }
  expect_usable();
}

TEST_P(CaptureFailures, AStepsExceptionPassesThrough) {
  for (const Pass pass : {Pass::kWarmUp, Pass::kRecord}) {
    EXPECT_THAT(calling(in_pass(pass, [](Frame&) { throw Surprise(); })), Throws<Surprise>());
  }
  expect_usable();
}

TEST_P(CaptureFailures, ABreaksExceptionLeavesItsGraph) {
  bool fails = true;
  const Step step = [&](Frame& frame) {
    frame.eager([&](Frame&) { return fails ? throw Surprise() : Values{}; });
    return double_step(frame);
  };
  for (const int value : {1, 2}) {
    fails = true;
    EXPECT_THAT(calling(step, {9}), Throws<Surprise>());
    fails = false;
    EXPECT_THAT(call(step, {value}), ElementsAre(2 * value));
  }
  EXPECT_THAT(counts(), ElementsAre(1, 1, 0));
}

TEST_P(CaptureFailures, ThePassesMustAgree) {
  const auto take_break = [](Frame& frame) { frame.eager([](Frame&) { return Values{}; }); };
  EXPECT_THAT(calling(in_pass(Pass::kWarmUp, take_break)), cannot_capture("breaks"));
  EXPECT_THAT(calling(in_pass(Pass::kRecord, take_break)), cannot_capture("breaks"));
  const auto take_memory = [](Frame& frame) { frame.allocate(DType::kInt32, {1 << 24}); };
  EXPECT_THAT(calling(in_pass(Pass::kRecord, take_memory)), cannot_capture("warm-up"));
  const Step fickle = [](Frame& frame) {
    return frame.pass() == Pass::kRecord ? Outputs{} : double_step(frame);
  };
  EXPECT_THAT(calling(fickle), cannot_capture("0 tensors"));
  expect_usable();
}

TEST_P(CaptureFailures, AResultHasRowsOrIsWhole) {
  const Step step = [](Frame& frame) { return returning(frame.live_rows()); };
  EXPECT_THAT(calling(step), cannot_capture("expected 4 rows"));
  expect_usable();
}

TEST_P(CaptureFailures, TheHostCountIsForBreaksOnly) {
  const auto read_count = [](Frame& frame) { frame.live_count(); };
  EXPECT_THAT(calling(in_pass(Pass::kWarmUp, read_count)), cannot_capture("live_count"));
  expect_usable();
}

TEST_P(CaptureFailures, AStepCannotReenterItsPool) {
  const auto other = make_manager();
  const auto reenter = [&](Frame&) { other->run(reveal_step, {}); };
  EXPECT_THAT(calling(in_pass(Pass::kWarmUp, reenter)), cannot_capture("within"));
  EXPECT_THAT(calling(in_pass(Pass::kRecord, [&](Frame&) { manager->reset(); })),
              cannot_capture("within"));
  expect_usable();
}

class CudaCaptureFailures : public CaptureFailures {};
MOEGRAPH_TEST_ON_GPUS(CudaCaptureFailures);

TEST_P(CudaCaptureFailures, AnIllegalCallIsACaptureError) {
  const auto wait = [&](Frame&) { synchronize(); };
  const auto take_memory = [&](Frame&) { allocate(device(), DType::kInt32, {1}); };
  EXPECT_THAT(calling(in_pass(Pass::kRecord, wait)), cannot_capture("cudaStreamSynchronize"));
  EXPECT_THAT(calling(in_pass(Pass::kRecord, take_memory)), cannot_capture("cudaMalloc"));
  expect_usable();
}

TEST_P(CudaCaptureFailures, ASideStreamMustBeJoined) {
  if constexpr (detail::kWithCuda) {
    Rig side(device());
    const auto forking = [&](bool joins) -> Step {
      return [&, joins](Frame& frame) {
        const Tensor& x = frame.arguments()[0];
        const Tensor sum = frame.allocate(DType::kInt32, x.shape);
        wait_for_cuda(side.stream(), frame.stream());
        add_on(side.stream(), sum, x, x);
        if (joins) wait_for_cuda(frame.stream(), side.stream());
        return returning(sum);
      };
    };
    EXPECT_THAT(calling(forking(false)), cannot_capture("side stream"));
    expect_usable();
    for (const int value : {1, 2})
      EXPECT_THAT(call(forking(true), {value}), ElementsAre(2 * value));
  }
}

TEST_P(CudaCaptureFailures, TheStreamMustBeCapturable) {
  if constexpr (detail::kWithCuda) {
    EXPECT_THAT([&] { return CudaBackend(Stream(device().index, nullptr)); },
                refused_with("stream"));
    EXPECT_THAT([] { return CudaBackend(Rig().stream()); }, refused_with("stream"));
  }
}

}  // namespace
}  // namespace moegraph::test
