"""Notices when anything that a graph's segments read has changed."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moegraph._native import places
from moegraph.capture.errors import Fault, refusal, user_line
from moegraph.capture.tracing.reading import facts
from moegraph.capture.tracing.reading.objects import Fact, Source
from moegraph.capture.tracing.reading.reads import Reads
from moegraph.capture.tracing.state import State


class _Read(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    place: bytes
    source: Source
    segments: set[int]


class Guard:
    """All of the state is checked before a replay, and each segment's again after a break."""

    def __init__(self) -> None:
        self._tensors: dict[int, _Read] = {}
        self._state = State()
        self._by_segment: defaultdict[int, State] = defaultdict(State)
        self._spoilt_by: str | None = None

    def watch(self, tensor: torch.Tensor, segment: int) -> None:
        """One that the recording reaches by closure."""
        if id(tensor) not in self._tensors:
            source = Source("the tensor", user_line())
            self._tensors[id(tensor)] = _Read(weakref.ref(tensor), places([tensor]), source, set())
        self._tensors[id(tensor)].segments.add(segment)

    def watch_call(self, fn: Callable[..., Any], args: tuple[Any, ...], name: str) -> None:
        self._state.watch_call(fn, args, name)

    def watched(self) -> list[torch.Tensor]:
        """Until it is sealed."""
        tensors = (read.tensor() for read in self._tensors.values())
        return [tensor for tensor in tensors if tensor is not None]

    def spoil(self, cause: str) -> None:
        """Has the next call capture again."""
        self._spoilt_by = cause

    def seal(self, reads: Reads | None) -> None:
        """Ends the watching. Raises if the function itself replaced a tensor that it reads."""
        for read in self._tensors.values():
            if (tensor := read.tensor()) is None or places([tensor]) != read.place:
                raise refusal(
                    "the step replaces a tensor that it reads here, and a replay would go on "
                    "reading the old one",
                    "update it in place, with copy_()",
                    Fault.STALE_ADDRESS,
                    read.source.line,
                )
            for state in self._states_of(read.segments):
                state.watch_tensor(tensor, read.source)
        self._tensors.clear()
        for node in reads.objects if reads else ():
            for fact, (source, segments) in node.facts.items():
                if not _is_implied(fact, node.facts):
                    for state in self._states_of(segments):
                        fact.watch(state, node.value, *fact.arguments, source)
        self._state.watch_call(torch.get_default_dtype, (), "torch's default dtype")
        self._state.watch_call(_kernel_switches, (), "a switch of torch's kernels, such as TF32")
        self._state.seal()

    def is_stale(self) -> bool:
        return self._spoilt_by is not None or self._state.first_change() is not None

    def staleness(self) -> str:
        return self._spoilt_by or self._state.change()

    def has_changed_again(self) -> bool:
        if self._state.holds():
            return False
        self._state.seal()
        return True

    def take_state_of(self, segment: int) -> State:
        """Unsealed. It is for the break before that segment to check."""
        return self._by_segment.pop(segment, None) or State()

    def _states_of(self, segments: set[int]) -> list[State]:
        """No break comes before the first segment."""
        return [self._state, *(self._by_segment[at] for at in segments if at)]


def _kernel_switches() -> object:
    """A graph keeps the kernels that these chose."""
    c: Any = torch._C
    return (
        c._get_fp32_precision_getter("cuda", "matmul"),
        c._get_fp32_precision_getter("cuda", "conv"),
        c._get_cublas_allow_fp16_reduced_precision_reduction(),
        c._get_cublas_allow_bf16_reduced_precision_reduction(),
        c._get_cublas_allow_fp16_accumulation(),
        c._get_flash_sdp_enabled(),
        c._get_mem_efficient_sdp_enabled(),
        c._get_math_sdp_enabled(),
        c._get_cudnn_sdp_enabled(),
        c._get_deterministic_algorithms(),
    )


def _is_implied(fact: Fact, others: dict[Fact, Any]) -> bool:
    return fact.watch is facts.not_none and Fact(fact.arguments[0], fact.arguments[1:]) in others
