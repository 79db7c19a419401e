#include <thread>

#include "capture/capture_test.h"

namespace moegraph::test {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(Buckets, FitRowsToTheSmallestThatHoldsThem) {
  const Buckets buckets({8, 2, 8, 5});
  EXPECT_EQ(buckets.sizes().size(), 3);
  EXPECT_EQ(buckets.fit(0), 2);
  EXPECT_EQ(buckets.fit(5), 5);
  EXPECT_EQ(buckets.fit(6), 8);
  EXPECT_EQ(buckets.fit(9), std::nullopt);
  EXPECT_THAT([] { return Buckets(std::vector<std::int64_t>{}); }, refused_with("empty"));
  EXPECT_THAT([] { return Buckets({4, 0}); }, refused_with("bucket is 0"));
}

class Graphs : public CaptureTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Graphs);

TEST_P(Graphs, AreCapturedOnABucketsFirstUseAndThenReplayed) {
  std::vector<Pass> passes;
  const Step step = [&](Frame& frame) {
    passes.push_back(frame.pass());
    return double_step(frame);
  };
  EXPECT_THAT(call(step, {1, 2, 3}), ElementsAre(2, 4, 6));
  EXPECT_THAT(call(step, {4, 5, 6, 7}), ElementsAre(8, 10, 12, 14));
  EXPECT_THAT(passes, ElementsAre(Pass::kWarmUp, Pass::kRecord));
  EXPECT_THAT(call(step, {8}), ElementsAre(16));
  EXPECT_THAT(call(step, {9, 8, 7}), ElementsAre(18, 16, 14));
  EXPECT_THAT(counts(), ElementsAre(2, 2, 0));
  EXPECT_EQ(manager->stats().padded_rows, 3);
}

TEST_P(Graphs, HaveTheStepsEffectsOnceInEveryCall) {
  const Tensor seen = upload(Ints{0});
  const Step step = [&](Frame& frame) {
    add_into(frame, seen, seen, frame.live_rows());
    return Outputs{};
  };
  int expected = 0;
  for (const int rows : {3, 4, 1, 9, 0, 3}) {
    run(step, {{upload(Ints(rows))}});
    EXPECT_THAT(download<int>(seen), ElementsAre(expected += rows));
  }
}

TEST_P(Graphs, ReadWhatTheStepClosesOverInPlace) {
  const Tensor weight = upload(Ints{10});
  const Step step = [&](Frame& frame) {
    return returning(add(frame, frame.arguments()[0], weight));
  };
  EXPECT_THAT(call(step, {1}), ElementsAre(11));
  overwrite(weight, Ints{20});
  EXPECT_THAT(call(step, {1}), ElementsAre(21));
}

TEST_P(Graphs, AreSelectedByKeyDTypeAndOtherDimensions) {
  const auto pass_for = [&](const Value& argument, std::uint64_t key = 0) {
    return run(reveal_step, {argument}, {.key = key}).pass;
  };
  for (const Pass expected : {Pass::kWarmUp, Pass::kReplay}) {
    const std::int64_t rows = expected == Pass::kWarmUp ? 3 : 4;
    EXPECT_EQ(pass_for({poisoned(DType::kInt32, {rows, 2})}), expected);
    EXPECT_EQ(pass_for({poisoned(DType::kInt32, {rows, 2})}, 1), expected);
    EXPECT_EQ(pass_for({poisoned(DType::kFloat32, {rows, 2})}), expected);
    EXPECT_EQ(pass_for({poisoned(DType::kInt32, {rows, 3})}), expected);
    EXPECT_EQ(pass_for({poisoned(DType::kInt32, {rows, 2, 1})}), expected);
    EXPECT_EQ(pass_for(whole(poisoned(DType::kInt32, {4, 2}))), expected);
  }
  EXPECT_EQ(pass_for(whole(poisoned(DType::kInt32, {3, 2}))), Pass::kWarmUp);
}

TEST_P(Graphs, GiveWayToEagerRunsPastTheLimits) {
  manager = make_manager(/*max_graphs=*/1);
  EXPECT_EQ(call(double_step, Ints(9, 1)), Ints(9, 2));
  EXPECT_THAT(call(double_step, {1}), ElementsAre(2));
  EXPECT_THAT(call(reveal_step, {1, 2, 3}), ElementsAre(1, 2, 3));
  EXPECT_THAT(call(reveal_step, {1, 2, 3}, {.bucket = 4}), ElementsAre(1, 2, 3, 0));
  EXPECT_THAT(call(double_step, {5}), ElementsAre(10));
  EXPECT_THAT(counts(), ElementsAre(1, 1, 3));
}

TEST_P(Graphs, KeepAnEagerRunsIntermediatesToItsEnd) {
  std::weak_ptr<void> intermediate;
  const Step step = [&](Frame& frame) {
    intermediate = doubled(frame, frame.arguments()[0]).owner;
    EXPECT_FALSE(intermediate.expired());
    return double_step(frame);
  };
  EXPECT_EQ(call(step, Ints(9, 1)), Ints(9, 2));
  EXPECT_TRUE(intermediate.expired());
}

TEST_P(Graphs, TakeAForcedBucketThatHoldsTheCall) {
  EXPECT_THAT(call(reveal_step, {7}, {.bucket = 4}), ElementsAre(7, 0, 0, 0));
  EXPECT_THAT([&] { call(reveal_step, {7}, {.bucket = 3}); }, refused_with("3", "2, 4, 8"));
  EXPECT_THAT([&] { call(reveal_step, {1, 2, 3}, {.bucket = 2}); }, refused_with("3 rows"));
  EXPECT_THAT(counts(), ElementsAre(1, 0, 0));
}

TEST_P(Graphs, LeaveResultsToTheCallerUnlessBorrowed) {
  const Results captured = run(double_step, {{upload(Ints{1})}});
  const Results replayed = run(double_step, {{upload(Ints{2})}});
  const Results borrowed = run(double_step, {{upload(Ints{3})}}, {.borrow = true});
  EXPECT_THAT(first(borrowed), ElementsAre(6));
  const Results next = run(double_step, {{borrowed.tensors[0]}}, {.borrow = true});
  EXPECT_THAT(first(next), ElementsAre(12));
  EXPECT_EQ(next.tensors[0].data, borrowed.tensors[0].data);
  manager.reset();
  EXPECT_THAT(first(captured), ElementsAre(2));
  EXPECT_THAT(first(replayed), ElementsAre(4));
}

TEST_P(Graphs, TakeTheirBorrowedArgumentsBackInAnotherOrder) {
  const Step swap = [](Frame& frame) {
    return Outputs{{{frame.arguments()[1]}, {frame.arguments()[0]}}};
  };
  std::vector pair{upload(Ints{1, 2}), upload(Ints{3, 4})};
  for (int i = 0; i < 3; ++i) pair = run(swap, {{pair[0]}, {pair[1]}}, {.borrow = true}).tensors;
  EXPECT_THAT(download<int>(pair[0]), ElementsAre(3, 4));
  EXPECT_THAT(download<int>(pair[1]), ElementsAre(1, 2));
}

TEST_P(Graphs, KeepTheLiveCountOfEachQueuedCall) {
  const Tensor seen = upload(Ints{0});
  const Step step = [&](Frame& frame) {
    add_into(frame, seen, seen, frame.live_rows());
    return Outputs{};
  };
  const Tensor x = upload(Ints(8));
  for (const int rows : {8, 5, 6, 7}) run(step, {{restrided(x, {rows}, {1})}});
  EXPECT_THAT(download<int>(seen), ElementsAre(26));
}

TEST_P(Graphs, AreCapturedAgainAfterAResetOrWhenStale) {
  struct Watch : Companion {
    bool is_stale() const override { return stale; }
    bool stale = false;
  };
  std::weak_ptr<Watch> recorded;
  const Step step = [&](Frame& frame) {
    const auto watch = std::make_shared<Watch>();
    recorded = watch;
    return Outputs{double_step(frame).values, watch};
  };
  call(step, {1});
  manager->reset();
  EXPECT_TRUE(recorded.expired());
  EXPECT_EQ(manager->stats().graphs, 0);
  EXPECT_THAT(call(step, {2}), ElementsAre(4));
  EXPECT_THAT(call(step, {3}), ElementsAre(6));
  recorded.lock()->stale = true;
  EXPECT_THAT(call(step, {4}), ElementsAre(8));
  EXPECT_THAT(counts(), ElementsAre(3, 1, 0));
  EXPECT_EQ(manager->stats().invalidations, 1);
}

TEST_P(Graphs, ShareOnePoolAcrossBucketsAndManagers) {
  std::vector<void*> intermediates;
  const Step step = [&](Frame& frame) {
    const Tensor twice = doubled(frame, frame.arguments()[0]);
    if (frame.pass() == Pass::kRecord) intermediates.push_back(twice.data);
    return returning(doubled(frame, twice));
  };
  auto other = make_manager();
  for (int value = 1; value <= 4; ++value) {
    for (const int rows : {7, 1, 3})
      EXPECT_EQ(call(step, Ints(rows, value)), Ints(rows, 4 * value));
    std::swap(manager, other);
  }
  ASSERT_EQ(intermediates.size(), 6);
  EXPECT_THAT(intermediates, Each(intermediates[0]));
}

TEST_P(Graphs, SurviveThePoolsGrowthAndAnotherManagersEnd) {
  call(double_step, {1});
  const Ints large(1 << 20, 3);
  const Results results = make_manager()->run(double_step, Values{{upload(large, {2, 1 << 19})}});
  EXPECT_EQ(first(results), Ints(large.size(), 6));
  EXPECT_THAT(call(double_step, {2}), ElementsAre(4));
  EXPECT_THAT(counts(), ElementsAre(1, 1, 0));
}

TEST_P(Graphs, ServeSeveralThreads) {
  constexpr int kCallers = 4;
  constexpr int kCalls = 25;
  std::vector<Values> arguments(kCallers * kCalls);
  for (int i = 0; i < kCallers * kCalls; ++i) arguments[i] = {{upload(Ints(1 + i % 8, i))}};
  std::vector<Results> results(arguments.size());
  std::vector<std::thread> callers(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) {
    callers[caller] = std::thread([&, caller] {
      for (int i = caller; i < kCallers * kCalls; i += kCallers) {
        results[i] = run(double_step, arguments[i]);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  for (int i = 0; i < kCallers * kCalls; ++i) EXPECT_EQ(first(results[i]), Ints(1 + i % 8, 2 * i));
  EXPECT_THAT(counts(), ElementsAre(3, kCallers * kCalls - 3, 0));
}

}  // namespace
}  // namespace moegraph::test
