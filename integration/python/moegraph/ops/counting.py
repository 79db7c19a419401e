"""Running totals of what the gate and the sampler did. docs/operations.md defines them."""

from torch import Tensor

from moegraph.ops.operation import Operation
from moegraph.results import Tally


@Operation(
    "Tensor(a!) rows, Tensor(b!) picks, Tensor(c!) invalid, Tensor status, Tensor? ids",
    totals=Tally,
)
def tally(totals: Tally, status: Tensor, ids: Tensor | None = None) -> None:
    """Adds T rows to `totals`, in place and without a synchronisation.

    Args:
        status: uint8 [T], of a gate or a sampler.
        ids: [T, k], a gate's. Those of padded rows are passed over, and so is -1.
    """
