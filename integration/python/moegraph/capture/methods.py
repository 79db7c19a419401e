"""Gives each instance of a class its own step for a graphed method.

Graphs refer to their instance, so they must belong to it, or it would never be freed.
"""

import types
from collections.abc import Callable
from typing import Any

_ATTRIBUTE = "_moegraph_steps"


class _Steps(dict[Any, Any]):
    def __init__(self, owner: object = None) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        """A pickle or a deep copy of the instance begins without steps."""
        return dict, ()


def step_of(instance: object, method: Callable[..., Any], bind: Callable[[object], Any]) -> Any:
    attributes = getattr(instance, "__dict__", None)
    if not isinstance(attributes, dict):  # there is nowhere to put it
        return types.MethodType(method, instance)
    steps = attributes.get(_ATTRIBUTE)
    if getattr(steps, "owner", None) is not instance:  # a shallow copy has the original's
        steps = attributes[_ATTRIBUTE] = _Steps(instance)
    assert steps is not None
    return steps.get(method) or steps.setdefault(method, bind(instance))
