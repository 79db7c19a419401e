#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "moegraph/backend.h"
#include "moegraph/detail/checker.h"
#include "moegraph/detail/format.h"

namespace moegraph::detail {

inline constexpr std::string_view kCaptureOperation = "graphed";

// For a caller's mistakes.
inline Checker capture_checker(Device device = Device::cpu()) {
  return {kCaptureOperation, device};
}

// For a step's mistakes.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw CaptureError(formatted("moegraph.{}: {}", kCaptureOperation,
                               formatted(message, std::forward<Args>(args)...)));
}

inline std::int64_t checked_bytes(DType dtype, const Dims& shape) {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    capture_checker().fail("a step allocated shape {}; expected no negative size",
                           to_string(shape));
  }
  return shape.product() * size_of(dtype);
}

// A name for a check that runs on every replay, formatted without the heap.
class Name {
 public:
  template <class... Args>
  explicit Name(fmt::format_string<Args...> text, Args&&... args) {
    append(text_, text, std::forward<Args>(args)...);
  }

  std::string_view view() const { return {text_.data(), text_.size()}; }

 private:
  fmt::memory_buffer text_;
};

}  // namespace moegraph::detail
