#include "common/checks.h"

namespace moegraph::detail {

RowMask check_padding(const Checker& check, const Padding& padding, std::int64_t rows) {
  RowMask mask;
  if (const auto* count = std::get_if<TensorView>(&padding.num_valid)) {
    if (count->dtype != DType::kInt32 || count->numel() != 1) {
      check.fail("num_valid has dtype {} and shape {}; expected one int32 element",
                 name_of(count->dtype), to_string(count->shape));
    }
    check.on_device("num_valid", *count);
    mask.device_count = static_cast<const std::int32_t*>(count->data);
  } else {
    mask.host_count = std::get<std::int64_t>(padding.num_valid);
  }
  if (padding.is_padding) {
    check.input("is_padding", *padding.is_padding, std::array{DType::kBool}, {{"T", rows}});
    mask.flags = Strided<const std::uint8_t>(*padding.is_padding);
  }
  return mask;
}

}  // namespace moegraph::detail
