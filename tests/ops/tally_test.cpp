#include "moegraph/tally.h"

#include "ops/stage.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

using testing::ElementsAre;

class Tallies : public BackendTest {
 protected:
  Tally zeros(std::int64_t experts) {
    const auto total = [&](std::int64_t size) {
      return stage.ints(Ints(size), {size}, DType::kInt64);
    };
    return {.rows = total(4), .picks = total(experts), .invalid = total(1)};
  }

  TensorView statuses(const Ints& values) {
    return stage.ints(values, {std::ssize(values)}, DType::kUInt8);
  }

  Stage stage{*this, Layout::kColumnMajor};
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Tallies);

TEST_P(Tallies, CountsRowsByStatusAndPicksOfUnpaddedRows) {
  const Tally totals = zeros(3);
  tally(totals, statuses({0, 1, 2, 3, 200, 0}),
        stage.ints({2, 0, /**/ 1, 99, /**/ 2, -1, /**/ 0, 1, /**/ 3, -2, /**/ 2, 2}, {6, 2}),
        stream());
  EXPECT_THAT(stage.read_ints(totals.rows), ElementsAre(2, 1, 1, 2));
  EXPECT_THAT(stage.read_ints(totals.picks), ElementsAre(2, 1, 4));
  EXPECT_THAT(stage.read_ints(totals.invalid), ElementsAre(2));
}

TEST_P(Tallies, CountsEachPairOfManyRowsOnce) {
  Random random{9};
  for (const auto& [rows, experts, k] : {std::array{257, 4096, 64}, {1000, 5, 3}, {0, 8, 2}}) {
    for (const DType dtype : kIndexTypes) {
      Ints status, ids, by_status(4), picks(experts);
      for (int row = 0; row < rows; ++row) {
        ++by_status[status.emplace_back(random.integer(0, 3))];
        for (int pick = 0; pick < k; ++pick) {
          picks[ids.emplace_back(random.integer(0, experts - 1))] += status.back() != 1 ? 1 : 0;
        }
      }
      const Tally totals = zeros(experts);
      tally(totals, statuses(status), stage.ints(ids, {rows, k}, dtype), stream());
      EXPECT_EQ(stage.read_ints(totals.rows), by_status);
      EXPECT_EQ(stage.read_ints(totals.picks), picks);
      EXPECT_THAT(stage.read_ints(totals.invalid), ElementsAre(0));
    }
  }
}

TEST_P(Tallies, EachReplayAddsToTotalsPast32Bits) {
  constexpr std::int64_t kStart = 0xFFFFFFFF;
  Tally totals = zeros(0);
  totals.rows = stage.ints({kStart, 0, 0, 0}, {4}, DType::kInt64);
  const TensorView status = statuses({0, 3, 0});
  const auto replay = record([&] { tally(totals, status, std::nullopt, stream()); });
  replay();
  replay();
  EXPECT_THAT(stage.read_ints(totals.rows), ElementsAre(kStart + 4, 0, 0, 2));
}

TEST_P(Tallies, RefusesWhatDoesNotFit) {
  const TensorView status = statuses({0, 0});
  const TensorView ids = stage.ints({0, 1}, {2, 1});
  Tally narrow = zeros(2);
  narrow.picks = stage.ints({0, 0}, {2});
  EXPECT_THAT([&] { tally(narrow, status, ids, stream()); },
              refused_with("moegraph.tally:", "totals.picks", "int32", "int64"));
  EXPECT_THAT([&] { tally(zeros(0), status, ids, stream()); }, refused_with("E is 0"));
  EXPECT_THAT([&] { tally(zeros(4097), status, ids, stream()); }, refused_with("to 4096"));
  EXPECT_THAT([&] { tally(zeros(2), status.first_rows(1), ids, stream()); },
              refused_with("ids", "T=1"));
}

}  // namespace
}  // namespace moegraph::test
