"""vLLM keeps settings by request slot, and moegraph takes them by row. One launch gathers all."""

from torch import Tensor
from vllm.triton_utils import tl, triton

_BLOCK = 1024


def gather(slots: Tensor, *settings: Tensor, depths: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each setting by row, with 0 where the slot is -1, which is how vLLM pads.

    Given each row's depth in its chain of drafts, the rows' parents come last.
    """
    rows = len(slots)
    gathered = tuple(slots.new_empty(rows, dtype=setting.dtype) for setting in settings)
    parents = None if depths is None else depths.new_empty(rows)
    _gather[(triton.cdiv(rows, _BLOCK),)](gathered, parents, settings, slots, depths, rows, _BLOCK)
    return gathered if parents is None else (*gathered, parents)


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _gather(
    gathered: "tl.tuple",  # quoted, since vLLM's placeholder for a missing Triton lacks it
    parents: tl.tensor,
    settings: "tl.tuple",
    slots: tl.tensor,
    depths: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = row < rows
    slot = tl.load(slots + row, mask=exists, other=-1)
    for i in tl.static_range(len(settings)):
        value = tl.load(settings[i] + slot, mask=slot >= 0, other=0)
        tl.store(gathered[i] + row, value, mask=exists)
    if depths is not None:
        depth = tl.load(depths + row, mask=exists, other=0)
        tl.store(parents + row, tl.where(depth > 0, row - 1, -1), mask=exists)
