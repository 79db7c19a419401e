"""Foresees from a user's function which of a model's attributes it may set.

It goes by names. One too many costs a break, and `step_watch.py` notices one that it misses.
"""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import FunctionType

from torch import nn
from transformers import PreTrainedConfig

from moegraph.capture.tracing.reading.objects import in_cell


def assigned_by(function: FunctionType) -> Iterator[str]:
    """A config's attribute comes as `config.name`."""
    instructions = list(dis.get_instructions(function.__code__))
    unrelated = _unrelated_variables(function, instructions)
    owners: dict[str, object] = {}  # of each attribute that `+=` or the like has read
    for owner, now, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if now.opname == "COPY" and after.opname == "LOAD_ATTR":
            owners[after.argval] = owner.argval
        elif now.opname == "STORE_ATTR":
            name = owners.pop(now.argval, owner.argval)
            if name not in unrelated:
                yield f"config.{now.argval}" if name == "config" else now.argval


def _unrelated_variables(
    function: FunctionType, instructions: list[dis.Instruction]
) -> set[object]:
    """Those that hold no part of a model: its own object, what it makes, and the user's state."""
    code = function.__code__
    outside = {name: function.__globals__.get(name) for name in code.co_names}
    outside |= zip(code.co_freevars, map(in_cell, function.__closure__ or ()), strict=True)
    of_a_model = nn.Module | PreTrainedConfig | None
    names: set[object] = {
        name for name, each in outside.items() if not isinstance(each, of_a_model)
    }
    names.update(
        store.argval
        for call, store in pairwise(instructions)
        if call.opname.startswith("CALL") and store.opname == "STORE_FAST"
    )
    scope = code.co_qualname.rpartition(".")[0]
    is_method = scope and not scope.endswith("<locals>")
    return names | {"self"} if is_method else names
