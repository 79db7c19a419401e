#pragma once

// Uses fmt, which nvcc cannot always compile: keep it out of .cu files.

#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "moegraph/detail/format.h"
#include "moegraph/tensor.h"

namespace moegraph::detail {

// An expected dimension, named as in the documentation.
struct Axis {
  static constexpr std::int64_t kAny = -1;

  std::string_view name;
  std::int64_t size = kAny;
  bool or_more = false;
};

// Argument checks that run in every build. Each throws std::invalid_argument with the operation,
// the argument, the value received and what is accepted.
class Checker {
 public:
  using DTypes = std::span<const DType>;  // empty accepts any

  Checker(std::string_view operation, Device device);

  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) const {
    throw std::invalid_argument(
        formatted("moegraph.{}: {}", operation_, formatted(message, std::forward<Args>(args)...)));
  }

  void in_range(std::string_view name, std::int64_t value, std::int64_t low,
                std::int64_t high) const;

  void on_device(std::string_view name, const TensorView& tensor) const;
  void input(std::string_view name, const TensorView& tensor, DTypes dtypes,
             std::initializer_list<Axis> axes) const;

  // As `input`, and no two elements may share an address.
  void output(std::string_view name, const TensorView& tensor, DTypes dtypes,
              std::initializer_list<Axis> axes) const;

 private:
  std::string_view operation_;
  Device device_;
};

}  // namespace moegraph::detail
