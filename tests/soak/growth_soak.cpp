// Ten times the rows may cost about ten times as much. Both sizes are measured in one run.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ctime>

#include "moegraph/dispatch.h"
#include "ops/verify.h"
#include "soak/heap.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

constexpr std::int64_t kUsualRows = 65536;
constexpr std::int64_t kExperts = 32;
constexpr std::int64_t kPicks = 2;
constexpr std::int64_t kHidden = 32;

// The tensors of a call, and what launches it.
using Prepare = std::function<std::function<void()>(Rig&, std::int64_t rows)>;

struct Cost {
  double seconds = HUGE_VAL;  // of the processor, so that other processes hardly count
  double bytes = 0;           // the call's tensors and all that it allocates
};

Cost cost_of(const Prepare& prepare, Device device, std::int64_t rows) {
  Rig rig(device, 1);
  Cost cost;
  cost.bytes = static_cast<double>(peak_heap_of([&] {
    const std::function<void()> launch = prepare(rig, rows);
    for (int round = 0; round < (device.is_cuda() ? 1 : 5); ++round) {
      rig.synchronize();
      const std::clock_t start = std::clock();
      launch();
      rig.synchronize();
      cost.seconds =
          std::min(cost.seconds, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    }
  }));
  return cost;
}

// Time has room for the caches, which the larger size outgrows. A square law would give 100.
void expect_linear(const char* name, std::int64_t rows, const Prepare& prepare) {
  const auto ratios = [&](Device device) {
    const Cost usual = cost_of(prepare, device, rows);
    const Cost tenfold = cost_of(prepare, device, 10 * rows);
    return Cost{tenfold.seconds / usual.seconds, tenfold.bytes / usual.bytes};
  };
  const Cost cpu = ratios(Device::cpu());
  const Cost emulated = ratios(Device::cuda(0));
  fmt::print("{}, {} to {} rows: CPU time x{:.1f}, memory x{:.1f}; emulator's time x{:.1f}\n", name,
             rows, 10 * rows, cpu.seconds, cpu.bytes, emulated.seconds);
  EXPECT_LT(cpu.seconds, 25);
  EXPECT_LT(cpu.bytes, 10.5);
  EXPECT_LT(emulated.seconds, 25);
}

// Filled in pieces, so that no copy on the host counts as the call's memory.
template <class Draw>
Tensor filled(Rig& rig, std::int64_t rows, std::int64_t columns, const Draw& draw) {
  constexpr std::int64_t kPiece = 16;
  using Element = decltype(draw(0))::value_type;
  const Tensor tensor = allocate(rig.device(), dtype_of<Element>(), {rows, columns});
  for (std::int64_t row = 0; row < rows; row += kPiece) {
    rig.overwrite(restrided(tensor, {kPiece * columns}, {1}, row * columns),
                  draw(kPiece * columns));
  }
  return tensor;
}

Tensor normals(Rig& rig, std::int64_t rows, std::int64_t columns) {
  Random random(0);
  return filled(rig, rows, columns, [&](std::int64_t count) { return random.normals(count); });
}

Tensor indices(Rig& rig, std::int64_t rows, std::int64_t columns, std::int64_t limit) {
  Random random(0);
  return filled(rig, rows, columns, [&](std::int64_t count) {
    return random.integers(count, 0, static_cast<int>(limit) - 1);
  });
}

TEST(Growth, OfRouteIsLinear) {
  expect_linear("route", kUsualRows, [](Rig& rig, std::int64_t rows) {
    const auto ints = [&](const Dims& shape) {
      return allocate(rig.device(), DType::kInt32, shape);
    };
    const std::int64_t length = align_capacity(rows * kPicks, kExperts, 16);
    const std::array gating{ints({rows, kPicks}),
                            allocate(rig.device(), DType::kFloat32, {rows, kPicks}),
                            allocate(rig.device(), DType::kUInt8, {rows})};
    const std::array out{ints({length}),       ints({length / 16}),  ints({1}), ints({kExperts}),
                         ints({kExperts + 1}), ints({rows, kPicks}), ints({1})};
    return [=, &rig, logits = normals(rig, rows, kExperts),
            workspace = ints({align_workspace_size(kExperts)})] {
      route(logits, kPicks, 16, {}, {gating[0], gating[1], gating[2]},
            {out[0], out[1], out[2], out[3], out[4], out[5], out[6]}, workspace, rig.stream());
    };
  });
}

// NOLINTBEGIN(cppcoreguidelines-slicing): each view's memory has an owner that outlives it
TEST(Growth, OfDispatchAndCombineIsLinear) {
  expect_linear("dispatch and combine", kUsualRows, [](Rig& rig, std::int64_t rows) {
    const std::int64_t pairs = rows * kPicks;
    return [&rig, sorted_ids = restrided(indices(rig, pairs, 1, pairs), {pairs}, {1}),
            slots = indices(rig, rows, kPicks, pairs), weights = normals(rig, rows, kPicks),
            x = normals(rig, rows, kHidden),
            y = allocate(rig.device(), DType::kFloat32, {pairs, kHidden}),
            out = allocate(rig.device(), DType::kFloat32, {rows, kHidden})] {
      const Alignment alignment{.sorted_ids = sorted_ids, .slots = slots};
      dispatch(x, alignment, y, rig.stream());
      combine(y, alignment, weights, out, rig.stream());
    };
  });
}

TEST(Growth, OfSampleIsLinear) {
  expect_linear("sample", 256, [](Rig& rig, std::int64_t rows) {
    return [&rig, logits = normals(rig, rows, 8192),
            tokens = allocate(rig.device(), DType::kInt64, {rows}),
            status = allocate(rig.device(), DType::kUInt8, {rows})] {
      sample(logits, {.filters = {.top_p = 0.9F}}, {tokens, status}, rig.stream());
    };
  });
}
// NOLINTEND(cppcoreguidelines-slicing)

}  // namespace
}  // namespace moegraph::test
