// What the manager does about stale state, leaking padding and arguments that share memory.

#include "capture/capture_test.h"

namespace moegraph::test {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::Key;

// Holds while a number of the test's stays what it was.
class WatchesNumber : public Companion {
 public:
  explicit WatchesNumber(const int& number) : number_(number), seen_(number) {}
  bool is_stale() const override { return number_ != seen_; }
  std::string staleness() const override { return "the number"; }
  bool has_changed_again() override { return std::exchange(seen_, number_) != number_; }

 private:
  const int& number_;
  int seen_;
};

class Reports : public Companion {
 public:
  Reports(PaddedRows found, bool can_undo) : found_(found), can_undo_(can_undo) {}
  PaddedRows padded_rows() const override { return found_; }
  bool undo() override { return can_undo_; }

 private:
  PaddedRows found_;
  bool can_undo_;
};

class Safety : public CaptureTest {
 protected:
  // It leaks in the bucket of 4, where the tests give it 3 rows.
  Step mixing_step(bool can_undo) {
    return [this, can_undo](Frame& frame) {
      rows_seen.push_back(static_cast<int>(frame.rows()));
      Outputs outputs = double_step(frame);
      outputs.companion = std::make_shared<Reports>(
          frame.rows() == 4 ? PaddedRows::kLeaked : PaddedRows::kKeptOut, can_undo);
      return outputs;
    };
  }

  Ints rows_seen;
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Safety);

TEST_P(Safety, RunsEagerlyWhileStateKeepsChangingAndWarnsOnce) {
  std::vector<Warning> warnings;
  ManagerOptions options{Buckets({4})};
  options.warn = [&](const Warning& warning) { warnings.push_back(warning); };
  manager = std::make_unique<Manager>(backend, std::move(options));
  int number = 0;
  const Step step = [&](Frame& frame) {
    Outputs outputs = double_step(frame);
    outputs.companion = std::make_shared<WatchesNumber>(number);
    return outputs;
  };
  for (; number < 20; ++number) EXPECT_THAT(call(step, {number}), ElementsAre(2 * number));
  EXPECT_THAT(counts(), ElementsAre(6, 0, 14));
  EXPECT_THAT(warnings, ElementsAre(Field(&Warning::message, HasSubstr("the number keeps"))));
  for (int i = 0; i < 10; ++i) call(step, {1});
  EXPECT_THAT(counts(), ElementsAre(7, 5, 18));
}

TEST_P(Safety, StartsOverWithTheExactRowsAfterALeak) {
  const Step step = mixing_step(true);
  for (int i = 0; i < 2; ++i) EXPECT_THAT(call(step, {1, 2, 3}), ElementsAre(2, 4, 6));
  EXPECT_THAT(call(step, {5}), ElementsAre(10));
  EXPECT_THAT(rows_seen, ElementsAre(4, 3, 3, 1, 1));
  EXPECT_THAT(manager->stats().buckets, ElementsAre(Key(1), Key(3)));
  EXPECT_THAT([&] { call(step, {1, 2, 3}, {.bucket = 4}); }, cannot_capture("given bucket"));
}

TEST_P(Safety, RefusesALeakThatCannotBeUndoneOnlyOnce) {
  const Step step = mixing_step(false);
  EXPECT_THAT(calling(step), cannot_capture("padded rows have reached"));
  EXPECT_THAT(call(step, {1, 2, 3}), ElementsAre(2, 4, 6));
}

TEST_P(Safety, WritesThroughOverlappingArgumentsEagerly) {
  const Step step = [](Frame& frame) {
    for (const Tensor& each : frame.arguments()) add_into(frame, each, each, each);
    frame.mark_written(0);
    frame.mark_written(1);
    return Outputs{};
  };
  const Tensor x = upload(Ints{1, 2});
  EXPECT_THAT([&] { run(step, {{x}, {x}}); }, cannot_capture("shares memory"));
  EXPECT_THAT(download<int>(x), ElementsAre(1, 2));
  run(step, {{x}, {x}});
  EXPECT_THAT(download<int>(x), ElementsAre(4, 8));
  EXPECT_EQ(manager->stats().eager_reasons.aliases, 1);
}

TEST_P(Safety, DoublesItsStaticBuffersForBucketsThatAscend) {
  constexpr std::int64_t kWidth = 1 << 10;
  constexpr std::int64_t kMostRows = 40;
  std::vector<std::int64_t> sizes;
  for (std::int64_t rows = 1; rows <= kMostRows; ++rows) sizes.push_back(rows);
  manager = std::make_unique<Manager>(backend, ManagerOptions{Buckets(sizes)});
  for (const std::int64_t rows : sizes) {
    run([](Frame&) { return Outputs{}; }, {{poisoned(DType::kInt32, {rows, kWidth})}});
  }
  EXPECT_LE(manager->stats().bytes, 3 * kMostRows * kWidth * 4);
}

}  // namespace
}  // namespace moegraph::test
