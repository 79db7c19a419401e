#pragma once

#include <bit>
#include <cstdint>

#include "moegraph/detail/portable.h"

namespace moegraph::detail {

// Division by a multiplication (Granlund and Montgomery, 1994): a GPU has no instruction for it.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value)
      : shift_(static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)))),
        factor_(static_cast<std::uint32_t>(ceil_div<std::uint64_t>(1ULL << (31 + shift_), value))) {
  }

  // For any dividend that is not negative.
  MOEGRAPH_HD int divide(int dividend) const {
    return static_cast<int>(high_product(2 * static_cast<std::uint32_t>(dividend), factor_) >>
                            shift_);
  }

 private:
  int shift_ = 0;
  std::uint32_t factor_ = 0;
};

}  // namespace moegraph::detail
