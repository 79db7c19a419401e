"""Makes a `backward` through a step raise, where it would leave out an argument's gradient."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from moegraph._native import CaptureError


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, results: list[torch.Tensor], written: list[int], *arguments: torch.Tensor
    ) -> Any:
        dirty = [arguments[at] for at in written]
        ctx.mark_dirty(*dirty)
        return *results, *dirty

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise CaptureError(
            "moegraph.graphed: backward has reached a step, which computes no gradients; call the "
            "plain function, or detach the step's arguments"
        )


def refusing_backward(
    results: list[torch.Tensor], arguments: Sequence[torch.Tensor], versions: list[int]
) -> Any:
    """`versions` are those that the arguments had before the step."""
    written = [
        at
        for at, version in enumerate(versions_of(arguments))
        if version != versions[at] and arguments[at].requires_grad
    ]
    # A borrowed result is a view, of which torch would refuse to rewrite the history.
    detached = [each.detach() for each in results]
    return _Step.apply(detached, written, *arguments)[: len(results)]  # type: ignore[no-untyped-call]


def versions_of(arguments: Sequence[torch.Tensor]) -> list[int]:
    return [0 if each.is_inference() else each._version for each in arguments]


def comes_from_steps(tensor: torch.Tensor) -> bool:
    """Whether it requires grad only because results of steps do."""
    waiting: list[Any] = [tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or not node.next_functions:  # a leaf
            return False
        if node not in seen and not isinstance(node, _Step._backward_cls):
            seen.add(node)
            waiting += [each for each, _ in node.next_functions if each is not None]
    return True
