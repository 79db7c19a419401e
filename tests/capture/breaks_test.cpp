#include "capture/capture_test.h"

namespace moegraph::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Breaks : public CaptureTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Breaks);

TEST_P(Breaks, RunOnceACallBetweenTheirSegments) {
  // State of the moment: a graph would freeze it.
  Tensor offset;
  Ints live_counts;
  const Step step = [&](Frame& frame) {
    Tensor x = frame.arguments()[0];
    for (int layer = 0; layer < 2; ++layer) {
      x = frame.eager([&, input = doubled(frame, x)](Frame& inner) {
        live_counts.push_back(static_cast<int>(inner.live_count()));
        return Values{{add(inner, input, offset)}};
      })[0];
    }
    return returning(doubled(frame, x));
  };
  int value = 0;
  for (const int rows : {3, 4, 9, 3}) {
    offset = upload(Ints{100 * ++value});
    live_counts.clear();
    EXPECT_EQ(call(step, Ints(rows, value)), Ints(rows, 608 * value));
    EXPECT_THAT(live_counts, ElementsAre(rows, rows));
  }
  EXPECT_THAT(counts(), ElementsAre(1, 2, 1));
  EXPECT_EQ(manager->stats().segments, 3);
}

TEST_P(Breaks, MayReadTheBucketsRowsOnTheHost) {
  Ints seen;
  const Step step = [&](Frame& frame) {
    frame.eager([&, input = doubled(frame, frame.arguments()[0])](Frame&) {
      seen = download<int>(input);
      return Values{};
    });
    return double_step(frame);
  };
  for (const int i : {1, 5}) {
    call(step, {i, 2, 3});
    EXPECT_THAT(seen, ElementsAre(2 * i, 4, 6, 0));
  }
}

TEST_P(Breaks, MayReturnTheLiveRowsOnly) {
  const Step step = [&](Frame& frame) {
    const auto results = frame.eager([&](Frame& inner) {
      const Tensor live = upload(Ints(inner.live_count(), 7));
      return Values{{live}, {live, false, -1}, whole(upload(Ints{1, 2, 3, 4, 5}))};
    });
    return Outputs{{whole(results[0]), whole(results[1]), whole(results[2])}};
  };
  run(step, {{upload(Ints(4))}});
  const Results results = run(step, {{upload(Ints(3))}});
  EXPECT_THAT(download<int>(results.tensors[0]), ElementsAre(7, 7, 7, 0));
  EXPECT_THAT(download<int>(results.tensors[1]), ElementsAre(7, 7, 7, -1));
  EXPECT_THAT(download<int>(results.tensors[2]), ElementsAre(1, 2, 3, 4, 5));
}

TEST_P(Breaks, RunInACallWithoutRowsAndLeaveNoEmptySegment) {
  int runs = 0;
  const Break count = [&](Frame&) {
    ++runs;
    return Values{};
  };
  const Step step = [&](Frame& frame) {
    frame.eager(count);
    frame.eager([&](Frame& inner) {
      inner.eager(count);
      return Values{};
    });
    return double_step(frame);
  };
  EXPECT_THAT(call(step, {}), IsEmpty());
  EXPECT_THAT(call(step, {}), IsEmpty());
  EXPECT_EQ(runs, 4);
  EXPECT_THAT(call(step, {4}), ElementsAre(8));
  EXPECT_THAT(counts(), ElementsAre(1, 2, 0));
  EXPECT_EQ(manager->stats().segments, 1);
}

TEST_P(Breaks, LeaveIntermediatesAliveAcrossThem) {
  const Step step = [](Frame& frame) {
    const Tensor residual = doubled(frame, frame.arguments()[0]);
    const Tensor branch = frame.eager(
        [residual](Frame& inner) { return Values{{doubled(inner, doubled(inner, residual))}}; })[0];
    return returning(add(frame, doubled(frame, branch), residual));
  };
  int value = 0;
  for (const int rows : {1, 8, 2, 7}) {
    ++value;
    EXPECT_EQ(call(step, Ints(rows, value)), Ints(rows, 18 * value));
  }
}

TEST_P(Breaks, MustKeepTheLayoutOfTheirResults) {
  const Values proper{{upload(Ints{1, 2, 3})}};
  Values returned = proper;
  const Step step = [&](Frame& frame) {
    return returning(frame.eager([&](Frame&) { return returned; })[0]);
  };
  call(step, {0, 0, 0});
  const auto returning_instead = [&](const Values& values) {
    returned = values;
    return calling(step);
  };
  EXPECT_THAT(returning_instead({}), cannot_capture("0 tensors"));
  EXPECT_THAT(returning_instead({{poisoned(DType::kInt32, {2})}}), cannot_capture("[2]"));
  EXPECT_THAT(returning_instead({{poisoned(DType::kInt32, {3, 2})}}), cannot_capture("[3, 2]"));
  EXPECT_THAT(returning_instead({{poisoned(DType::kInt64, {3})}}), cannot_capture("int64"));
  EXPECT_THAT(returning_instead({whole(poisoned(DType::kInt32, {4}))}), cannot_capture("whole"));
  returned = proper;
  EXPECT_THAT(call(step, {0, 0, 0}), ElementsAre(1, 2, 3));
  EXPECT_THAT(counts(), ElementsAre(1, 1, 0));
}

}  // namespace
}  // namespace moegraph::test
