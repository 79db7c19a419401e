#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "staging/transfer.h"

namespace moegraph::detail {

// Gathers copies into as few launches as can be. They run in no order among themselves, outside
// any segment, and their tensors must last until `flush`.
class Stager {
 public:
  explicit Stager(Stream stream) : stream_(stream) {}

  // Copies `source` to the first rows of a contiguous buffer, and fills the others.
  void copy_in(const TensorView& source, const TensorView& buffer, Word fill = {});

  // Copies the first rows of a contiguous buffer to `target`.
  void copy_out(const TensorView& buffer, const TensorView& target);

  // The count travels in the launch's parameters, so no host buffer has to outlive the call.
  void set_count(const TensorView& buffer, std::int64_t count);

  void flush();

 private:
  void add(const Transfer& transfer);

  Stream stream_;
  std::array<Transfer, kMaxTransfers> pending_;
  std::size_t count_ = 0;
};

}  // namespace moegraph::detail
