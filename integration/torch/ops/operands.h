#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "moegraph/tensor.h"

namespace moegraph::python {

// The tensors that the caller brought to one call.
class Operands {
 public:
  enum class Use : std::uint8_t { kRead, kWritten };

  void add(std::string_view name, const TensorView& view, Use use);

  // Throws std::invalid_argument if a written one shares a byte with any other. Views that
  // interleave, such as columns of one buffer, share none.
  void check_apart(std::string_view operation) const;

 private:
  struct Operand {
    std::string_view name;
    TensorView view;
    Use use;
    std::int64_t first_byte;
    std::int64_t last_byte;
  };

  static bool share_a_byte(const Operand& a, const Operand& b);

  std::vector<Operand> operands_;
};

}  // namespace moegraph::python
