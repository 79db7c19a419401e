"""Which arguments of an operator are indices, and what they may hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moegraph.capture.operators import OpCall, has_mask

_ALONG_A_DIMENSION = {
    *("gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
_BY_A_LIST = {"index", "index_put", "index_put_impl", "unsafe_index"}


class Index(NamedTuple):
    values: torch.Tensor
    size: int
    lowest: int = 0
    dimension: int | None = None  # of the operator's first argument

    def stray(self) -> int | None:
        """A value that is out of range."""
        values = self.values.long()
        outside = values[(values < self.lowest) | (values >= self.size)]
        return int(outside[0]) if len(outside) else None

    def picks_rows(self) -> bool:
        """Whether row r of the batch may go elsewhere than to row r of the first argument."""
        if self.dimension != 0 or self.values.dim() == 0 or self.values.numel() == 0:
            return False
        rows = self.values.reshape(len(self.values), -1)
        return bool((rows != torch.arange(len(rows), device=rows.device)[:, None]).any())


class OutOfRange(IndexError):
    """Raised ahead of the operator, whose assertion on a GPU would end the process's CUDA work."""


def indices_of(call: OpCall) -> Iterator[Index]:
    op, name, args = call.op, call.name.strip("_"), call.args
    if op.namespace == "moegraph":
        yield from _expert_ids(name, call.by_name())
    elif op.namespace != "aten":
        return
    elif name in _ALONG_A_DIMENSION and args[0].dim() > 0:
        size = args[0].shape[args[1]]
        yield Index(args[2], size, -size if name == "index_fill" else 0, args[1] % args[0].dim())
    elif name in _BY_A_LIST and not has_mask(args[1]):
        for dimension, (index, size) in enumerate(zip(args[1], args[0].shape, strict=False)):
            if index is not None:
                yield Index(index, size, -size, dimension)
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield Index(args[1], len(args[0]))
    elif name in ("take", "put"):
        yield Index(args[1], args[0].numel(), -args[0].numel())


def _expert_ids(name: str, given: dict[str, Any]) -> Iterator[Index]:
    """Our operations survive a wild id by dropping it, which hides the fault of its maker."""
    if name == "align":
        ids, experts = given["ids"], given["num_experts"]
    elif name == "experts":
        ids, experts = given["ids"], len(given["up_weight"])
    elif given.get("forced_ids") is not None:
        ids, experts = given["forced_ids"], given["logits"].shape[-1]
    else:
        return
    count = given.get("num_valid_tensor")
    count = given.get("num_valid") if count is None else count
    rows = len(ids) if count is None else max(int(count), 0)
    ids = ids.long()[:rows]
    if given.get("is_padding") is not None:
        ids = ids[~given["is_padding"][:rows]]
    yield Index(ids, experts, -1)
