// The faults that engines meet with graphs, and what a steady replay may not do.

#include <algorithm>
#include <barrier>
#include <thread>

#include "capture/capture_test.h"

namespace moegraph::test {
namespace {

using testing::ElementsAre;

// 18 x, with a value that lives across two breaks, each of which allocates its result.
Outputs residual_step(Frame& frame) {
  const Tensor residual = doubled(frame, frame.arguments()[0]);
  Tensor x = residual;
  for (int layer = 0; layer < 2; ++layer) {
    x = frame.eager([x](Frame& inner) { return Values{{doubled(inner, x)}}; })[0];
  }
  return returning(add(frame, doubled(frame, x), residual));
}

class Serving : public CaptureTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Serving);

TEST_P(Serving, SendsTheWritesOfPaddedRowsToTheSpareSlot) {
  const Tensor cache = upload(Ints(5));
  const Step count_slots = [&](Frame& frame) {
    add_at(frame, cache, frame.arguments()[0]);
    return Outputs{};
  };
  manager->capture(count_slots, Values{{upload(Ints{0}), false, 4}});
  EXPECT_THAT(download<int>(cache), ElementsAre(0, 0, 0, 0, 14));
  for (const Ints& slots : {Ints{0, 1, 2, 3}, Ints{0, 1, 2}, Ints{0}}) {
    run(count_slots, {{upload(slots), false, 4}});
  }
  EXPECT_THAT(download<int>(cache), ElementsAre(3, 2, 2, 1, 16));
}

TEST_P(Serving, ReplaysBucketsInAnyOrderAroundLargeEagerRuns) {
  auto other = make_manager();
  other->capture(residual_step, Values{{upload(Ints{0})}});
  Ints order{1, 3, 8, 5000};
  int value = 0;
  do {
    for (const int rows : order) {
      ++value;
      ASSERT_EQ(call(residual_step, Ints(rows, value)), Ints(rows, 18 * value));
    }
    std::swap(manager, other);
  } while (std::ranges::next_permutation(order).found);
  EXPECT_THAT(counts(), ElementsAre(3, 33, 12));
}

TEST_P(Serving, NeverReusesWhatTheCallerOrABreakStillHolds) {
  std::vector<Tensor> kept;
  const Step step = [&](Frame& frame) {
    return returning(frame.eager([&, x = frame.arguments()[0]](Frame& inner) {
      kept.push_back(doubled(inner, x));
      return Values{{kept.back()}};
    })[0]);
  };
  constexpr int kCalls = 70;  // more blocks than the backend keeps track of
  for (int i = 0; i < kCalls; ++i) {
    const Tensor result = run(step, {{upload(Ints{i, i})}}).tensors[0];
    kept.push_back(result);
  }
  for (int i = 0; i < 2 * kCalls; ++i) ASSERT_EQ(download<int>(kept[i]), Ints(2, i / 2 * 2));
}

TEST_P(Serving, CapturesAgainWhenAWeightHasNewStorage) {
  Tensor weight = upload(Ints{10});
  struct Watch : Companion {
    explicit Watch(const Tensor& tensor) : weight(tensor), address(tensor.data) {}
    bool is_stale() const override { return weight.data != address; }
    const Tensor& weight;
    const void* address;
  };
  const Step step = [&](Frame& frame) {
    return Outputs{{{add(frame, frame.arguments()[0], weight)}}, std::make_shared<Watch>(weight)};
  };
  manager->capture(step, Values{{upload(Ints{0})}});
  EXPECT_THAT(call(step, {1}), ElementsAre(11));
  weight = upload(Ints{20});
  for (const int rows : {1, 8}) EXPECT_EQ(call(step, Ints(rows, 1)), Ints(rows, 21));
  EXPECT_EQ(manager->stats().invalidations, 1);
}

TEST_P(Serving, LetsGraphsGoWhileAnotherIsRecorded) {
  Rig rig(device());
  const Values one{{rig.upload(Ints{1})}};
  auto destroyed = std::make_unique<Manager>(make_backend(rig));
  Manager emptied(make_backend(rig));
  Results result = destroyed->run(residual_step, one);
  emptied.run(residual_step, one);
  const Step step = [&](Frame& frame) {
    const Tensor twice = doubled(frame, frame.arguments()[0]);
    if (frame.pass() == Pass::kRecord) {
      destroyed.reset();
      result = {};
      emptied.reset();
    }
    return returning(doubled(frame, twice));
  };
  for (const int value : {1, 2}) EXPECT_THAT(call(step, {value}), ElementsAre(4 * value));
  EXPECT_THAT(rig.download<int>(emptied.run(residual_step, one).tensors[0]), ElementsAre(18));
}

TEST_P(Serving, RunsManagersOnSeveralThreadsSideBySide) {
  constexpr int kThreads = 3;
  std::barrier all_recording(kThreads);
  const auto serve = [&](int value) {
    Rig rig(device(), 1);
    Manager own(make_backend(rig));
    const Step step = [&](Frame& frame) {
      if (frame.pass() == Pass::kRecord) all_recording.arrive_and_wait();
      return residual_step(frame);
    };
    for (const int rows : {4, 1, 3, 1}) {
      const Results results = own.run(step, Values{{rig.upload(Ints(rows, value))}});
      EXPECT_EQ(rig.download<int>(results.tensors[0]), Ints(rows, 18 * value));
    }
  };
  std::vector<std::jthread> threads(kThreads);
  for (int i = 0; i < kThreads; ++i) threads[i] = std::jthread(serve, i);
}

TEST_P(Serving, CallsAStepOfAnotherBackendFromABreakOnly) {
  Manager inner(make_backend(*this));
  const auto run_inner = [&](const Tensor& x) {
    return inner.run(double_step, Values{{x}}).tensors[0];
  };
  EXPECT_THAT(calling([&](Frame& frame) { return returning(run_inner(frame.arguments()[0])); }),
              cannot_capture("call it in a break"));
  const Step step = [&](Frame& frame) {
    return returning(
        frame.eager([&, x = frame.arguments()[0]](Frame&) { return Values{{run_inner(x)}}; })[0]);
  };
  for (const int value : {1, 2}) EXPECT_THAT(call(step, {value}), ElementsAre(2 * value));
}

TEST_P(Serving, ReplaysWithoutAllocatingOnTheDeviceOrWaitingForIt) {
  if (!blocking_calls()) GTEST_SKIP() << "only the emulator counts them";
  const Tensor x = upload(Ints(8, 1));
  Results results;
  const auto serve = [&] {
    for (const int rows : {8, 1, 3, 2, 7}) {
      for (const bool borrow : {true, false}) {
        manager->run(residual_step, Values{{restrided(x, {rows}, {1})}}, {.borrow = borrow},
                     results);
      }
    }
  };
  const auto cold = blocking_calls();
  serve();
  const auto steady = blocking_calls();
  const auto kernels = kernels_launched();
  for (int round = 0; round < 10; ++round) serve();
  EXPECT_GT(steady, cold);
  EXPECT_EQ(blocking_calls(), steady);
  EXPECT_EQ(kernels_launched(), kernels);
  EXPECT_EQ(first(results), Ints(7, 18));
}

}  // namespace
}  // namespace moegraph::test
