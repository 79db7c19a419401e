"""Routers and experts that moegraph cannot stand in for, and that run as they are, in a break."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from moegraph import capture


class InBreak(nn.Module):
    """Calls the model's own module in each step, on the tensors that transformers would give it."""

    def __init__(self, module: nn.Module, sequences: Callable[[Tensor], Tensor]) -> None:
        """`sequences` turns a bucket's rows into [batch, length, ...]."""
        super().__init__()
        vars(self)["_module"] = module  # not a child: it is the model's, and is left as it is
        self._sequences = sequences
        self._run_in_break = capture.eager(self._run)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_module"], name)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rows = hidden_states.shape[:-1].numel()
        arguments = (hidden_states, *args), kwargs
        # A graph holds the tokens as [rows, ...] or as one sequence, [1, rows, ...].
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        batched = tuple(t.dim() > 2 or (t.dim() == 2 and len(t) != rows) for t in tensors)
        flags = iter(batched)

        def to_rows(tensor: Tensor) -> Tensor:
            if next(flags):
                return tensor[0]
            return tensor if tensor.dim() > 1 else capture.whole(tensor)  # a router's bias

        results, batched = self._run_in_break(tree_map_only(Tensor, to_rows, arguments), batched)
        flags = iter(batched)
        return tree_map_only(Tensor, lambda t: t[None] if next(flags) else t, results)

    def _run(self, arguments: Any, batched: tuple[bool, ...]) -> tuple[Any, tuple[bool, ...]]:
        flags, copies = iter(batched), []

        def restore(tensor: Tensor) -> Tensor:
            is_batched = next(flags)
            if not is_batched and tensor.dim() < 2:
                return tensor
            live = self._sequences(tensor) if is_batched else tensor[: capture.live_count()]
            copies.append((live, live.clone()))  # It may keep them, and these belong to the graph.
            return copies[-1][1]

        args, kwargs = tree_map_only(Tensor, restore, arguments)
        results = self._module(*args, **kwargs)
        for live, copy in copies:  # It may also write to them.
            live.copy_(copy)
        tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]
        rows = tree_map_only(Tensor, lambda t: t.flatten(0, 1) if t.dim() > 2 else t, results)
        return rows, tuple(tensor.dim() > 2 for tensor in tensors)
