"""What a model's handle gives the decoding loop."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from moegraph.engines.transformers.generate.runner import GenerateRunner
from moegraph.engines.transformers.moe.recording import Recording
from moegraph.results import Verified


class Call(NamedTuple):
    """What the loop needs of a call, besides what transformers hands it."""

    model: Any
    runner: GenerateRunner
    turn: AbstractContextManager[Any]  # is held while this call uses a runner
    step: Callable[..., Tensor | Verified]  # that of the runner given first, in this call's turn
    add_to_stats: Callable[[Mapping[str, int]], None]
    change: Callable[[], str | None]  # names what has changed in the model since the call began
    leave_graphs: Callable[[str], None]  # tells the caller why, or raises
    warn: Callable[[str], None]
    assistant_runner: Callable[[Any], GenerateRunner | None]
    seeds: Tensor | None
    recording: Recording | None
