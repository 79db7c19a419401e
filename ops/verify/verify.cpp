#include "moegraph/verify.h"

#include <vector>

#include "common/checks.h"
#include "common/submit.h"
#include "verify/params.h"

namespace moegraph {

void detail::run_on_cpu(const AcceptParams& params, const Threads& /*threads*/) {
  std::vector<bool> awaits_child(params.rows);
  for (unsigned row = 0; row < params.rows; ++row) {
    const int parent = params.matching_parent(row);
    const bool follows = parent >= 0 && awaits_child[parent];
    if (follows) awaits_child[parent] = false;
    awaits_child[row] = follows || parent == DraftTree::kFirst;
    params.accepted(row) = awaits_child[row] ? 1 : 0;
  }
}

void verify(const TensorView& logits, const Drafts& drafts, const SampleOptions& options,
            const Samples& out, const TensorView& accepted, Stream stream) {
  const detail::Checker check("verify", stream.device());
  detail::SampleParams params = detail::check_sample(check, logits, options, out);
  const std::int64_t rows = params.rows;
  check.input("drafts", drafts.tokens, detail::kSignedIdTypes, {{"T", rows}});
  check.input("parents", drafts.parents, detail::kSignedIdTypes, {{"T", rows}});
  check.output("accepted", accepted, std::array{DType::kBool}, {{"T", rows}});
  if (rows == 0) return;

  const detail::DraftTree tree{detail::SignedColumn(drafts.tokens),
                               detail::SignedColumn(drafts.parents)};
  if (params.history.size > 0) {
    params.drafts = tree;
    params.has_edits = true;
  }
  detail::submit(params, stream);
  detail::submit(
      detail::AcceptParams{tree, params.tokens, params.status,
                           detail::Strided<std::uint8_t>(accepted), static_cast<unsigned>(rows)},
      stream);
}

}  // namespace moegraph
