#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace moegraph {

// The row counts that graphs are captured for. A call is padded to the smallest that holds it.
class Buckets {
 public:
  // 1, 2, 4, ... 256.
  Buckets();

  // At least one size, each from 1 to 2^31 - 1, else std::invalid_argument. Order and repeats do
  // not matter.
  explicit Buckets(std::vector<std::int64_t> sizes);

  // Ascending and distinct.
  std::span<const std::int64_t> sizes() const { return sizes_; }

  // Nothing if `rows` is past the largest bucket.
  std::optional<std::int64_t> fit(std::int64_t rows) const;

 private:
  std::vector<std::int64_t> sizes_;
};

}  // namespace moegraph
