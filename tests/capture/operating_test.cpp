// Capture ahead of time, the limits and their warnings, and what a manager holds.

#include "capture/capture_test.h"

namespace moegraph::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

constexpr std::int64_t kWidth = 1 << 12;  // the bucket of 8 outgrows the arena's first chunk

auto warning_of(Warning::Cause cause, const char* text) {
  return AllOf(Field(&Warning::cause, cause), Field(&Warning::message, HasSubstr(text)));
}

class Operating : public CaptureTest {
 protected:
  void configure(ManagerOptions options) {
    options.buckets = Buckets({2, 4, 8});
    options.warn = [this](const Warning& warning) { warnings.push_back(warning); };
    manager = std::make_unique<Manager>(backend, std::move(options));
  }

  void expect_wide_rows_doubled(std::int64_t rows) {
    const Ints x(rows * kWidth, 3);
    EXPECT_EQ(first(run(double_step, {{upload(x, {rows, kWidth})}})), Ints(x.size(), 6));
  }

  std::vector<Warning> warnings;
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Operating);

TEST_P(Operating, CapturesAheadOfTimeLargestFirstWithNoLiveRows) {
  std::vector<std::pair<std::int64_t, std::int64_t>> seen;
  const Step step = [&](Frame& frame) {
    frame.eager([&](Frame& inner) {
      seen.emplace_back(inner.rows(), inner.live_count());
      return Values{};
    });
    const Tensor& counter = frame.arguments()[1];
    add_into(frame, counter, counter, counter);
    frame.mark_written(1);
    return double_step(frame);
  };
  const Values examples{{upload(Ints{1, 2, 3})}, whole(upload(Ints{1}))};
  Ints progress;
  manager->capture(step, examples, 0, [&](std::int64_t done, std::int64_t total) {
    progress.push_back(static_cast<int>(10 * done + total));
  });
  manager->capture(step, examples);
  EXPECT_THAT(seen, ElementsAre(Pair(8, 0), Pair(4, 0), Pair(2, 0)));
  EXPECT_THAT(progress, ElementsAre(3, 13, 23, 33));
  EXPECT_THAT(download<int>(examples[1].tensor), ElementsAre(1));
  EXPECT_THAT(first(run(step, examples)), ElementsAre(2, 4, 6));
  EXPECT_THAT(download<int>(examples[1].tensor), ElementsAre(2));
  EXPECT_THAT(counts(), ElementsAre(3, 1, 0));
}

TEST_P(Operating, FitsSmallerBucketsIntoTheLargestsMemory) {
  manager->capture(double_step, Values{{poisoned(DType::kInt32, {1, kWidth})}});
  for (const int rows : {8, 1, 3, 1, 9}) expect_wide_rows_doubled(rows);
  const Stats stats = manager->stats();
  EXPECT_EQ(stats.bytes, 2 * 8 * kWidth * 4);
  EXPECT_EQ(stats.eager_reasons.too_many_rows, 1);
  for (const auto& [rows, hits] : {std::pair{2, 2}, {4, 1}, {8, 1}}) {
    const BucketStats& bucket = stats.buckets.at(rows);
    EXPECT_EQ(bucket.bytes, rows == 8 ? stats.bytes : 0);
    EXPECT_EQ(bucket.hits, hits);
    EXPECT_EQ(bucket.segments, 1);
    EXPECT_GT(bucket.capture_seconds, 0);
  }
}

TEST_P(Operating, RunsABucketPastTheBudgetEagerlyAndSaysSo) {
  configure({.memory_budget = 200'000});
  for (const int rows : {2, 8, 2, 7, 4, 3}) expect_wide_rows_doubled(rows);
  EXPECT_THAT(warnings, ElementsAre(warning_of(Warning::Cause::kMemoryBudget, "bucket of 8")));
  EXPECT_THAT(counts(), ElementsAre(2, 2, 2));
  EXPECT_EQ(manager->stats().eager_reasons.memory_budget, 2);
  EXPECT_EQ(manager->stats().bytes, (2 + 4 + 4) * kWidth * 4);
  EXPECT_EQ(backend->pool_bytes(), 4 * kWidth * 4);
  EXPECT_THAT([&] { configure({.memory_budget = -1}); }, refused_with("memory_budget is -1"));
}

TEST_P(Operating, GivesTheMemoryBackOnReset) {
  std::vector<std::weak_ptr<void>> held;
  const Step step = [&](Frame& frame) {
    Outputs outputs = double_step(frame);
    held = {frame.arguments()[0].owner, outputs.values[0].tensor.owner};
    return outputs;
  };
  const std::weak_ptr<void> result = run(step, {{upload(Ints{1})}}).tensors[0].owner;
  held.push_back(result);
  const auto alive = [&] { return std::ranges::count(held, false, &std::weak_ptr<void>::expired); };
  EXPECT_EQ(alive(), 3);
  manager->reset();
  EXPECT_EQ(alive(), 0);
  EXPECT_EQ(manager->stats().bytes, 0);
}

TEST_P(Operating, DebugsOnTheSamePaddedBuffersWithoutAGraph) {
  configure({.debug = true});
  std::vector<void*> buffers;
  const Step step = [&](Frame& frame) {
    buffers.push_back(frame.arguments()[0].data);
    return reveal_step(frame);
  };
  manager->capture(step, Values{{upload(Ints{1})}});
  EXPECT_THAT(buffers, IsEmpty());
  EXPECT_THAT(call(step, {1, 2, 3, 4}), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(call(step, {5, 6, 7}, {.key = 1}), ElementsAre(5, 6, 7, 0));
  EXPECT_THAT(buffers, ElementsAre(buffers.at(0), buffers.at(0)));
  EXPECT_EQ(manager->stats().eager_reasons.debug, 2);
  EXPECT_EQ(manager->stats().graphs, 0);
}

TEST_P(Operating, WarnsOnceOfWhatKeepsChanging) {
  const Tensor x = upload(Ints{1});
  const auto vary = [&](const std::function<void(int)>& calls) {
    configure({.max_graphs = 2});
    for (int n = 1; n <= 8; ++n) calls(n);
    EXPECT_EQ(manager->stats().graphs, 2);
  };
  vary([&](int n) { run(double_step, {{x}, {poisoned(DType::kInt32, {1, n})}}); });
  EXPECT_EQ(manager->stats().eager_reasons.max_graphs, 6);
  vary([&](int n) { call(double_step, {1}, {.key = static_cast<std::uint64_t>(n)}); });
  vary([&](int n) { call(double_step, Ints(n)); });
  EXPECT_THAT(warnings,
              ElementsAre(warning_of(Warning::Cause::kChangingArgument,
                                     "argument 1 keeps changing (now int32 [1, 3])"),
                          warning_of(Warning::Cause::kChangingKey, "key keeps changing (now 3)"),
                          warning_of(Warning::Cause::kTooManyBuckets, "max_graphs is 2")));
}

}  // namespace
}  // namespace moegraph::test
