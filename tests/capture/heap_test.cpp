// Only for the program that counts operator new, which the emulator would call itself.

#include "soak/heap.h"

#include "capture/capture_test.h"

namespace moegraph::test {
namespace {

class SteadyReplays : public CaptureTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(SteadyReplays);

TEST_P(SteadyReplays, NeverTouchTheHeapIn100000CallsOverMixedBuckets) {
  if (device().is_cuda()) GTEST_SKIP() << "the driver has a heap of its own";
  const Step step = [](Frame& frame) {
    const Tensor twice = doubled(frame, frame.arguments()[0]);
    frame.eager([twice](Frame& inner) {
      add_into(inner, twice, twice, doubled(inner, twice));
      return Values{};
    });
    return returning(doubled(frame, twice));
  };
  const Tensor x = upload(Ints(8, 1));
  Results results;
  const auto serve = [&](int calls) {
    for (int i = 0; i < calls; ++i) {
      const Value argument{restrided(x, {1 + i * 3 % 8}, {1})};
      manager->run(step, {&argument, 1}, {.borrow = i % 3 == 0}, results);
    }
  };
  EXPECT_GT(peak_heap_of([&] { serve(24); }), 0);
  EXPECT_EQ(peak_heap_of([&] { serve(100'000); }), 0);
  EXPECT_EQ(first(results), Ints(6, 12));
}

}  // namespace
}  // namespace moegraph::test
