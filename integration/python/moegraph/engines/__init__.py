"""Adapters for inference engines. Each imports its engine only when it is switched on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from torch import nn

    from moegraph.engines.transformers.generate.handle import Handle
    from moegraph.results import Routing


def enable(model: nn.Module, *, buckets: Sequence[int] | None = None) -> Handle:
    """Makes `model.generate` replay piecewise graphs that hold moegraph's routing and sampler.

    `model` is one of transformers' generating mixture-of-experts models, or peft's wrapper of one.
    Anything else raises TypeError, and one that keeps its router warns. `buckets` are the token
    counts (batch times length) to capture. Enabling a model again returns the handle that it has.
    """
    from moegraph.engines.transformers.generate.handle import attach

    return attach(model, buckets)


def force_routing(model: nn.Module, routing: Routing) -> AbstractContextManager[None]:
    """Within this block, `model`'s forward pass gives its tokens the experts in `routing`.

    `routing` comes from `handle.record`. The weights are the routers' own for those experts, and
    carry gradients. `backward` may come later, under gradient checkpointing too. A routing that
    does not fit the model, or was recorded for other tokens, raises ValueError.
    """
    from moegraph.engines.transformers.moe.forcing import forced

    return forced(model, routing)
