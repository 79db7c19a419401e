#include "moegraph/detail/format.h"

namespace moegraph::detail {

void append_erased(fmt::memory_buffer& text, fmt::string_view pattern, fmt::format_args args) {
  fmt::vformat_to(fmt::appender(text), pattern, args);
}

}  // namespace moegraph::detail
