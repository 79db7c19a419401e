#include "ops/routing_calls.h"
#include "ops/sampling_calls.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

// Leaves row 1 where it is and puts row 0 far before it, in memory that does not exist. Row 0 is
// padded, so this takes no gigabytes, and also shows that these paths never read a padded row.
void stretch(TensorView& two_rows) {
  constexpr std::int64_t kStride = (std::int64_t{1} << 32) + 64;
  const std::int64_t bytes = (kStride - two_rows.strides[0]) * size_of(two_rows.dtype);
  two_rows.data = static_cast<std::byte*>(two_rows.data) - bytes;
  two_rows.strides[0] = kStride;
}

class WideOffsets : public BackendTest {
 protected:
  static Floats peak_at_5(std::int64_t columns) {
    Floats logits(2 * columns);
    logits[columns + 5] = 99;
    return logits;
  }

  const RowPadding first_is_padded{.is_padding = {1, 0}};
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(WideOffsets);

TEST_P(WideOffsets, Gate) {
  for (const int experts : {64, 1024}) {
    GateCall call(*this, {.settings = {.experts = experts},
                          .logits = peak_at_5(experts),
                          .padding = first_is_padded});
    stretch(call.logits);
    call.launch();
    EXPECT_EQ(call.read().ids, (Ints{0, 5}));
  }
}

TEST_P(WideOffsets, Sample) {
  SampleCall call(*this, {.columns = 512, .logits = peak_at_5(512), .padding = first_is_padded});
  stretch(call.logits);
  call.launch();
  EXPECT_EQ(call.read().tokens, (Ints{0, 5}));
}

}  // namespace
}  // namespace moegraph::test
