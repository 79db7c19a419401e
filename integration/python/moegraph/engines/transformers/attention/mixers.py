"""Modules that mix tokens in a way of their own, and run whole in a break.

They are state-space and linear attention layers, short convolutions and sparse attention.
"""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from moegraph import capture
from moegraph.engines.transformers.attention.dynamic import DynamicAttention


class Mixer(nn.Module):
    """Gives the model's own module its batch back, with the cache and the masks of the moment."""

    def __init__(self, module: nn.Module, context: DynamicAttention) -> None:
        super().__init__()
        self._run: Any = module.forward  # not a child: its routers, if any, stay as they are
        self._names = list(inspect.signature(module.forward).parameters)
        self._context = context
        self._run_in_break = capture.eager(self._run_on_sequences)
        context.needs_recurrent_mask()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        given = tuple(name for name in arguments if name in self._context.given_names)
        rows = {name: value for name, value in arguments.items() if name not in given}
        output, others = self._run_in_break(tree_map_only(Tensor, lambda t: t[0], rows), given)
        return (output[None], *[None] * others) if others else output[None]

    def _run_on_sequences(self, rows: dict[str, Any], given: tuple[str, ...]) -> tuple[Tensor, int]:
        """Returns the output's rows, and how many results follow it."""
        context = self._context
        # Copies, because a cache may keep a view, and the rows belong to the graph.
        arguments = tree_map_only(Tensor, lambda t: context.sequences(t).clone(), rows)
        arguments |= {name: context.given[name] for name in given}
        if "attention_mask" in arguments:
            arguments["attention_mask"] = context.mask(arguments["attention_mask"])
        results = self._run(**arguments)
        output, *others = results if isinstance(results, tuple) else (results,)
        if "prev_topk_indices" in given:
            context.given["prev_topk_indices"] = others[-1]
        return output.flatten(0, 1), len(others)
