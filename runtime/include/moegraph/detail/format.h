#pragma once

// fmt is used as headers only, and its formatting engine takes seconds to compile. Through these
// functions it is compiled once. nvcc cannot always compile fmt: keep this out of .cu files.

#include <fmt/format.h>

#include <string>

namespace moegraph::detail {

void append_erased(fmt::memory_buffer& text, fmt::string_view pattern, fmt::format_args args);

template <class... Args>
void append(fmt::memory_buffer& text, fmt::format_string<Args...> pattern, Args&&... args) {
  append_erased(text, pattern, fmt::make_format_args(args...));
}

template <class... Args>
std::string formatted(fmt::format_string<Args...> pattern, Args&&... args) {
  fmt::memory_buffer text;
  append_erased(text, pattern, fmt::make_format_args(args...));
  return {text.data(), text.size()};
}

}  // namespace moegraph::detail
