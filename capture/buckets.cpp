#include "moegraph/buckets.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "errors.h"

namespace moegraph {

Buckets::Buckets() : sizes_{1, 2, 4, 8, 16, 32, 64, 128, 256} {}

Buckets::Buckets(std::vector<std::int64_t> sizes) : sizes_(std::move(sizes)) {
  const detail::Checker check = detail::capture_checker();
  if (sizes_.empty()) check.fail("buckets is empty; expected at least one size");
  for (const std::int64_t size : sizes_) {
    check.in_range("a bucket", size, 1, std::numeric_limits<std::int32_t>::max());
  }
  std::ranges::sort(sizes_);
  sizes_.erase(std::ranges::unique(sizes_).begin(), sizes_.end());
}

std::optional<std::int64_t> Buckets::fit(std::int64_t rows) const {
  const auto found = std::ranges::lower_bound(sizes_, rows);
  if (found == sizes_.end()) return std::nullopt;
  return *found;
}

}  // namespace moegraph
