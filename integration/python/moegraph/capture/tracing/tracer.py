"""Sees every operator of a step's two passes: applies the rules, and follows the tensors."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from moegraph._native import unfollowed
from moegraph.capture.errors import USE_A_BREAK, Fault, refusal, user_line
from moegraph.capture.modes import DispatchMode, never_compiled
from moegraph.capture.operators import (
    COMPOSITE,
    Args,
    Kwargs,
    Operator,
    tensors_in,
    traits_of,
    written_tensors,
)
from moegraph.capture.tracing.guard import Guard
from moegraph.capture.tracing.ledger import Block, Kind, Ledger
from moegraph.capture.tracing.observer import Observer, call_operator
from moegraph.capture.tracing.rewrites import REWRITES, without_uploads
from moegraph.capture.tracing.rules import FunctionRules, check_operator, reshaped


class Tracer(DispatchMode):  # type: ignore[no-untyped-call]
    """One pass over a step's function. `launch` gets the operators that do work on `device`."""

    def __init__(
        self,
        device: torch.device,
        launch: Callable[[Operator, Args, Kwargs], Any],
        observer: Observer,
        guard: Guard | None = None,
    ) -> None:
        super().__init__()
        self._device = device
        self._launch = launch
        self._observer = observer
        self._ledger = observer.ledger
        self._guard = guard
        self._is_host_constant = functools.partial(_is_host_constant, self._ledger, device)
        self._function_rules = FunctionRules(device, self._is_host_constant)
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}  # with their lines

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A cast that autocast cached in the warm-up would be missing from the graph.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            with self._function_rules, self:
                yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For the length of a break."""
        self._function_rules.suspended = True
        try:
            with _disable_current_modes():
                yield
        finally:
            self._function_rules.suspended = False

    def adopt(self, tensor: torch.Tensor) -> None:
        """Notes a tensor object that arose in this pass."""
        if not self._has_seen(tensor):
            self._seen[id(tensor)] = weakref.ref(tensor), user_line() if self._guard else ""

    def read(self, tensor: torch.Tensor) -> None:
        if self._guard and self._is_by_closure(tensor):
            self._guard.watch(tensor, self._ledger.time // 2)

    def has_made(self, tensor: torch.Tensor) -> bool:
        """Whether this pass took the tensor's memory from the device."""
        return tensor.device == self._device and self._ledger[tensor].kind is Kind.MADE

    def kept_line(self, *kinds: Kind) -> str | None:
        """Where a tensor of these kinds arose that is still alive. Garbage does not count."""
        if self._living_line(kinds):
            gc.collect()
        return self._living_line(kinds)

    def keeps_written_tensor(self) -> bool:
        """One that the pass made."""
        self.kept_line(Kind.MADE)
        living = (
            tensor for reference, _ in self._seen.values() if (tensor := reference()) is not None
        )
        blocks = map(self._ledger.__getitem__, living)
        return any(b.kind is Kind.MADE and b.last_write >= 0 and b.pitch is None for b in blocks)

    @never_compiled
    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        traits = traits_of(func, self._device.type)
        if traits.composite:  # these arrive whole only in inference mode
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        inputs = tensors_in(args, *kwargs.values())
        if func in REWRITES and any(tensor.device == self._device for tensor in inputs):
            with self:
                if (result := REWRITES[func](*args, **kwargs)) is not None:
                    return result
        with torch._C.DisableTorchFunction():
            if func.namespace in ("aten", "moegraph", "moegraph_transformers"):
                return unfollowed(self._run, func, args, kwargs, inputs)
            # A CUDA graph freezes what the Python of a custom operator reads.
            return self._run(func, args, kwargs, inputs)

    def _run(self, op: Operator, args: Args, kwargs: Kwargs, inputs: list[torch.Tensor]) -> Any:
        traits = traits_of(op, self._device.type)
        is_literal = op is torch.ops.aten.lift_fresh.default
        if is_literal:
            self._ledger[inputs[0]] = Block(Kind.MADE)
            self.adopt(inputs[0])
        on_device = self._check(op, args, kwargs, inputs, written_tensors(traits, args, kwargs))
        launch = self._on_device if on_device and (traits.launches or is_literal) else call_operator
        result = self._observer.run(op, args, kwargs, launch)
        for tensor in tensors_in(result):
            if not _is_dense(tensor):
                raise refusal(f"{op} gives a sparse or nested tensor")
            if not any(tensor is other for other in inputs):
                self.adopt(tensor)
        return result

    def _on_device(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        return self._launch(op, without_uploads(op, args, self._device), kwargs)

    def _check(
        self,
        op: Operator,
        args: Args,
        kwargs: Kwargs,
        inputs: list[torch.Tensor],
        written: list[torch.Tensor],
    ) -> bool:
        """Raises unless a replay can do without this call's Python. False for host arithmetic."""
        for tensor in inputs:
            if not _is_dense(tensor):
                raise refusal(f"{op} takes a sparse or nested tensor")
            if tensor.device != self._device and not self._is_host_constant(tensor):
                raise refusal(f"{op} reads a tensor on {tensor.device} in a step on {self._device}")
            self.read(tensor)
        reshapes = torch.Tag.inplace_view in op.tags and op._opname != "detach_"
        if reshapes and self._is_by_closure(args[0]):
            raise reshaped(str(op), "made outside the step", user_line())

        target = kwargs.get("device") or (written[0].device if written else None)
        arrives = target is not None and _names(target, self._device)
        if not arrives and all(tensor.device != self._device for tensor in inputs):
            if torch.Tag.nondeterministic_seeded in op.tags:
                cause = f"{op} draws on the host, so every replay would get the same numbers"
                raise refusal(cause, "draw on the step's device", Fault.HOST_DRAW)
            return not inputs and target is None
        check_operator(op, args, kwargs, self._device)
        if (target is not None and not arrives) or any(
            tensor.device != self._device and tensor.dim() > 0 for tensor in inputs
        ):
            fault = Fault.HOST_DATA if arrives or target is None else Fault.HOST_READ
            raise refusal(f"{op} copies between devices", USE_A_BREAK, fault)
        return True

    def _has_seen(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._seen and self._seen[id(tensor)][0]() is tensor

    def _is_by_closure(self, tensor: torch.Tensor) -> bool:
        return not self._has_seen(tensor) and self._ledger[tensor].kind is Kind.STATE

    def _living_line(self, kinds: tuple[Kind, ...]) -> str | None:
        for reference, line in self._seen.values():
            tensor = reference()
            if tensor is not None and self._ledger[tensor].kind in kinds:
                return line
        return None


def _is_host_constant(ledger: Ledger, device: torch.device, tensor: torch.Tensor) -> bool:
    return tensor.device != device and ledger[tensor].kind is Kind.MADE


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _names(target: torch.device, device: torch.device) -> bool:
    return target.type == device.type and target.index in (None, device.index or 0)
