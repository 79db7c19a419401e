"""Sees every operator of a step's two passes: applies the rules, and follows the tensors."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from moegraph._native import unfollowed
from moegraph.capture.errors import USE_A_BREAK, Fault, refusal, user_line
from moegraph.capture.modes import DispatchMode, never_compiled
from moegraph.capture.operators import Args, Kwargs, Launch, OpCall, Operator, tensors_in, traits_of
from moegraph.capture.tracing.guard import Guard
from moegraph.capture.tracing.ledger import Block, Kind
from moegraph.capture.tracing.observer import Observer
from moegraph.capture.tracing.rewrites import REWRITES, without_uploads
from moegraph.capture.tracing.rules import check_operator, reshaped


class Tracer(DispatchMode):  # type: ignore[no-untyped-call]
    """One pass over a step's function. `launch` gets the operators that do work on the device."""

    def __init__(
        self,
        launch: Launch,
        observer: Observer,
        guard: Guard | None = None,
    ) -> None:
        super().__init__()
        self._device = observer.device
        self._launch = launch
        self._observer = observer
        self._ledger = observer.ledger
        self._guard = guard
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}  # with their lines

    @contextmanager
    def tracing(self) -> Iterator[None]:
        # A cast that autocast cached in the warm-up would be missing from the graph.
        caches_casts = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            with self:
                yield
        finally:
            torch.set_autocast_cache_enabled(caches_casts)

    def adopt(self, tensor: torch.Tensor) -> None:
        """Notes a tensor object that arose in this pass."""
        if not self._has_seen(tensor):
            # Finding the line takes time, and only a recording reports it.
            self._seen[id(tensor)] = weakref.ref(tensor), user_line() if self._guard else "unknown"

    def read(self, tensor: torch.Tensor) -> None:
        if self._guard and self._is_by_closure(tensor):
            self._guard.watch(tensor, self._ledger.time // 2)

    def kept_line(self, *kinds: Kind) -> str | None:
        """Where a tensor of these kinds arose that is still alive. Garbage does not count."""
        return self._kept_line(lambda block: block.kind in kinds)

    def keeps_written_tensor(self) -> bool:
        """One that the pass made."""
        return self._kept_line(_is_made_and_written) is not None

    @never_compiled
    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if traits_of(func, self._device.type).composite:  # whole only in inference mode
            return self.run_in_parts(func, args, kwargs)
        if func in REWRITES and self._has_input_on_device(OpCall(func, args, kwargs)):
            with self:
                if (result := REWRITES[func](*args, **kwargs)) is not None:
                    return result
        with torch._C.DisableTorchFunction():
            if func.namespace in ("aten", "moegraph", "moegraph_transformers"):
                return unfollowed(self._run, func, args, kwargs)
            # A CUDA graph freezes what the Python of a custom operator reads.
            return self._run(func, args, kwargs)

    def _run(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        call = OpCall(op, args, kwargs)
        is_literal = op is torch.ops.aten.lift_fresh.default
        if is_literal:
            self._ledger[args[0]] = Block(Kind.MADE)
            self.adopt(args[0])
        works_on_device = self._check(call) and (call.launches or is_literal)
        result = self._observer.run(call, self._on_device if works_on_device else OpCall.run)
        for tensor in tensors_in(result):
            if not _is_dense(tensor):
                raise refusal(f"{op} gives a sparse or nested tensor")
            if not any(tensor is other for other in call.inputs):
                self.adopt(tensor)
        return result

    def _on_device(self, call: OpCall) -> Any:
        return self._launch(without_uploads(call, self._device))

    def _has_input_on_device(self, call: OpCall) -> bool:
        return any(tensor.device == self._device for tensor in call.inputs)

    def _check(self, call: OpCall) -> bool:
        """Raises unless a replay can do without this call's Python. False for host arithmetic."""
        op, inputs = call.op, call.inputs
        for tensor in inputs:
            if not _is_dense(tensor):
                raise refusal(f"{op} takes a sparse or nested tensor")
            if tensor.device != self._device and not self._observer.is_host_constant(tensor):
                raise refusal(f"{op} reads a tensor on {tensor.device} in a step on {self._device}")
            self.read(tensor)
        reshapes = torch.Tag.inplace_view in op.tags and call.name != "detach_"
        if reshapes and self._is_by_closure(call.args[0]):
            raise reshaped(str(op), "made outside the step", user_line())

        target = call.kwargs.get("device") or (call.written[0].device if call.written else None)
        arrives = target is not None and _names(target, self._device)
        if not arrives and not self._has_input_on_device(call):
            if call.draws:
                cause = f"{op} draws on the host, so every replay would get the same numbers"
                raise refusal(cause, "draw on the step's device", Fault.HOST_DRAW)
            return not inputs and target is None
        check_operator(call, self._device)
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

    def _kept_line(self, matches: Callable[[Block], bool]) -> str | None:
        if self._living_line(matches):
            gc.collect()
        return self._living_line(matches)

    def _living_line(self, matches: Callable[[Block], bool]) -> str | None:
        for reference, line in self._seen.values():
            if (tensor := reference()) is not None and matches(self._ledger[tensor]):
                return line
        return None


def _is_made_and_written(block: Block) -> bool:
    return block.kind is Kind.MADE and block.last_write >= 0 and block.pitch is None


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _names(target: torch.device, device: torch.device) -> bool:
    return target.type == device.type and target.index in (None, device.index or 0)
