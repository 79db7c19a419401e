"""moegraph's own operations, which can be told how many of their rows are live."""

import torch

from moegraph.capture.operators import Launch, OpCall, storage_id
from moegraph.capture.tracing.padding.labels import Labels, Rows

aten = torch.ops.aten

ROW_OUTPUTS = {"ids", "weights", "status", "slots", "tokens", "logprobs", "out"}
ROW_OUTPUTS |= {"output", "invalid_ids", "accepted", "top_ids", "top_logprobs", "kept"}
# Without a count, these would let padded rows into totals or a history.
COUNTING = {"align", "route", "remember", "tally"}
_NO_LIMIT = 2**63 - 1


def with_live_count(
    call: OpCall, labels: Labels, live: torch.Tensor, launch: Launch
) -> OpCall | None:
    """The call with `num_valid` at most `live`. None unless it is over the step's rows."""
    named = call.with_defaults()
    if "num_valid" not in named:
        return None
    subject = named["tokens"] if call.name == "remember" else call.args[0]
    rows = labels.rows_of(subject)
    if not rows or not subject.dim() or rows != Rows(0, rows.inner):
        return None
    given, limit = named["num_valid_tensor"], named["num_valid"]
    if given is not None and storage_id(given) == storage_id(live):
        return call
    if limit < 0 or (given is not None and not _is_count(given, live)):
        return None  # for the operation to refuse
    if len(subject) != labels.count:
        live = launch(OpCall(aten.mul.Tensor, (live, len(subject) // labels.count)))
    if given is not None:
        live = launch(OpCall(aten.minimum.default, (given.view(1), live)))
    elif limit != _NO_LIMIT:
        live = launch(OpCall(aten.clamp_max.default, (live, min(limit, len(subject)))))
    return OpCall(call.op, tuple((named | {"num_valid_tensor": live}).values()))


def _is_count(given: torch.Tensor, live: torch.Tensor) -> bool:
    return (given.dtype, given.numel(), given.device) == (live.dtype, 1, live.device)
