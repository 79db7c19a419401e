"""Sees every operator of a step's two passes: applies the rules, and follows the tensors."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from moegraph.capture.errors import USE_A_BREAK, Fault, refusal, user_line
from moegraph.capture.guard import Guard
from moegraph.capture.operators import (
    COMPOSITE,
    Args,
    Kwargs,
    Operator,
    storage_id,
    tensors_in,
    traits_of,
    written_tensors,
)
from moegraph.capture.rewrites import REWRITES, without_uploads
from moegraph.capture.rules import FunctionRules, check_operator, reshaped


class Tracer(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """One pass over a step's function. `launch` gets the operators that do work on `device`."""

    def __init__(
        self,
        device: torch.device,
        launch: Callable[[Operator, Args, Kwargs], Any],
        guard: Guard | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[int] = set()  # storages that were written in place
        self._device = device
        self._launch = launch
        self._guard = guard
        self._after_break = False
        self._function_rules = FunctionRules(device, self._is_host_constant)
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}  # with their lines
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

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
            self._after_break = True

    def adopt(self, tensor: torch.Tensor, *, made: bool) -> None:
        """Notes a tensor that arose in this pass; `made` if its memory did too."""
        if made:
            self._made[storage_id(tensor)] = tensor.untyped_storage()
        if not self._has_seen(tensor):
            self._seen[id(tensor)] = weakref.ref(tensor), user_line() if self._guard else ""

    def read(self, tensor: torch.Tensor) -> None:
        if self._guard and self._is_by_closure(tensor):
            self._guard.watch(tensor, self._after_break)

    def has_made(self, tensor: torch.Tensor) -> bool:
        """Whether this pass took the tensor's memory from the device."""
        return tensor.device == self._device and storage_id(tensor) in self._made

    def check_nothing_kept(self) -> None:
        if self._kept_line():
            gc.collect()  # garbage in a cycle is not kept
        if line := self._kept_line():
            raise refusal(
                "the step keeps the tensor made here, and a replay would not renew that reference",
                "copy_() it into a tensor made outside the step, return it, or pass it to the "
                "break as an argument",
                Fault.STALE_ADDRESS,
                line,
            )

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        traits = traits_of(func, self._device.type)
        if traits.composite:  # these arrive whole only in inference mode
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        inputs = list(tensors_in(args, *kwargs.values()))
        if func in REWRITES and any(tensor.device == self._device for tensor in inputs):
            with self:
                if (result := REWRITES[func](*args, **kwargs)) is not None:
                    return result
        written = written_tensors(traits, args, kwargs)
        is_literal = func is torch.ops.aten.lift_fresh.default
        if is_literal:
            self.adopt(inputs[0], made=True)
        on_device = self._check(func, args, kwargs, inputs, written)

        if on_device and (traits.launches or is_literal):
            self.written.update(map(storage_id, written))
            result = self._launch(func, without_uploads(func, args, self._device), kwargs)
        else:
            result = func(*args, **kwargs)

        given = set(map(storage_id, inputs))
        for tensor in tensors_in(result):
            if not _is_dense(tensor):
                raise refusal(f"{func} gives a sparse or nested tensor")
            if not any(tensor is other for other in inputs):
                self.adopt(tensor, made=storage_id(tensor) not in given)
        return result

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
        return not self._has_seen(tensor) and storage_id(tensor) not in self._made

    def _is_host_constant(self, tensor: torch.Tensor) -> bool:
        return tensor.device != self._device and storage_id(tensor) in self._made

    def _kept_line(self) -> str | None:
        for reference, line in self._seen.values():
            tensor = reference()
            if tensor is not None and storage_id(tensor) in self._made:
                return line
        return None


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _names(target: torch.device, device: torch.device) -> bool:
    return target.type == device.type and target.index in (None, device.index or 0)
