#include "staging/stager.h"

#include <utility>

#include "staging/pad.h"

namespace moegraph::detail {

void Stager::copy_in(const TensorView& source, const TensorView& buffer, Word fill) {
  Transfer transfer = plan_transfer(source, buffer);
  transfer.fill = fill;
  add(transfer);
}

void Stager::copy_out(const TensorView& buffer, const TensorView& target) {
  Transfer transfer = plan_transfer(target, buffer);
  transfer.total = transfer.copied;
  transfer.to_dense = false;
  add(transfer);
}

void Stager::set_count(const TensorView& buffer, std::int64_t count) {
  copy_in(buffer.first_rows(0), buffer, encode_pad("the live count", count, buffer.dtype));
}

void Stager::add(const Transfer& transfer) {
  if (transfer.total == 0) return;
  if (count_ == pending_.size()) flush();
  pending_[count_++] = transfer;
}

void Stager::flush() {
  const std::span transfers(pending_.data(), std::exchange(count_, 0));
  if (transfers.empty()) return;
  if (!stream_.device().is_cuda()) {
    transfer_on_cpu(transfers, stream_.host().threads());
  } else if constexpr (kWithCuda) {
    transfer_on_gpu(transfers, stream_);
  }
}

}  // namespace moegraph::detail
