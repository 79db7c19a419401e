"""Running totals of what the gate and the sampler did. docs/operations.md defines them."""

from torch import Tensor

from moegraph.ops import arguments as _arguments
from moegraph.ops import operators as _operators
from moegraph.results import Tally

_tally = _operators.find("tally")


def tally(totals: Tally, status: Tensor, ids: Tensor | None = None) -> None:
    """Adds T rows to `totals`, in place and without a synchronisation.

    Args:
        status: uint8 [T], of a gate or a sampler.
        ids: [T, k], a gate's. Those of padded rows are passed over, and so is -1.
    """
    op = "tally"
    if not isinstance(totals, Tally):
        _arguments.refuse_type(op, "totals", totals, "a moegraph.Tally")
    _tally(
        _arguments.tensor(op, "totals.rows", totals.rows),
        _arguments.tensor(op, "totals.picks", totals.picks),
        _arguments.tensor(op, "totals.invalid", totals.invalid),
        _arguments.tensor(op, "status", status),
        _arguments.optional_tensor(op, "ids", ids),
    )
