"""The operations' bindings and the C++ capture manager.

The manager reads tensors through ``data_ptr``, ``shape``, ``stride``, ``dtype`` and ``device``,
which a ``TorchFunctionMode`` sees, and copies their bytes itself, which no mode and no version
counter sees. Bad arguments raise ``ValueError`` or ``TypeError``; an exception from a callback
passes through unchanged.
"""

import enum
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, Protocol, TypeAlias, TypeVar

import torch

# (tensor, whole, pad value). A bare tensor stands for (tensor, False, 0); a 0-d one is whole.
_Value: TypeAlias = torch.Tensor | tuple[torch.Tensor, bool, int | float]

WITH_CUDA: bool
MAX_EXPERTS: int
MAX_PICKS: int
MAX_EXPERT_PAIRS: int
MAX_FEATURES: int
MAX_BLOCK_SIZE: int
MAX_VOCABULARY: int
MAX_BIASES: int
MAX_TOP_LOGPROBS: int
DEFAULT_BUCKETS: tuple[int, ...]
DEFAULT_MAX_GRAPHS: int

class Threshold:
    """A size at which a CUDA launch plan changes. None changes a result."""

    name: str
    operations: list[str]  # those whose plans read it
    value: int
    default: int
    candidates: list[int]  # ascending, with the default among them

def thresholds() -> list[Threshold]: ...
def set_thresholds(values: dict[str, int]) -> None:
    """Sets these, each to one of its candidates, and all others to their defaults.

    It holds for later launches of the whole process; a recorded graph keeps the plans that it has.
    """

def describe_plan(
    operation: str,
    rows: int,
    columns: int,
    k: int = 8,
    block_size: int = 16,
    groups: int = 1,
    device: int | None = None,
) -> str:
    """The launches of gate, align, route or sample in one line: equal lines, equal launches.

    ``columns`` is the number of experts or tokens. Without a CUDA ``device``, it plans for an H100.
    """

# Each operation has a binding of its name, which ops/operation.py looks up. It takes the arguments
# by name and a `Mode`, and gives NotImplemented if it has only checked them.
class Mode(enum.Enum):
    """What a call of an operation's binding is for; see ``integration/torch/ops/arguments.h``."""

    EAGER = 0
    CHECK = 1
    OPERATOR = 2
    RECORD = 3

def by_name(
    defaults: dict[str, Any], positional: int, args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> dict[str, Any] | None:
    """A call's arguments, or None if it does not fit. A default of ``...`` means none."""

class Launches:
    """Recorded work of the CPU's kernels. It keeps the tensors that it addresses."""

    @staticmethod
    def joined(parts: Sequence[Any], /) -> Launches: ...
    def __call__(self) -> None: ...

class Pointwise(enum.Enum):
    COPY = 0
    NEG = 1
    RSQRT = 2
    ADD = 3
    SUB = 4
    MUL = 5
    DIV = 6

# See small_operators.h and attention.h in ops/include/moegraph/detail/. These only record.
def pointwise(
    function: Pointwise, out: torch.Tensor, /, *inputs: torch.Tensor
) -> Launches | None: ...
def copy_to_slice(
    source: torch.Tensor, index: torch.Tensor, target: torch.Tensor, /
) -> Launches | None: ...
def row_means(x: torch.Tensor, out: torch.Tensor, /) -> Launches | None: ...
def attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    length: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    /,
) -> Launches: ...

class CaptureError(RuntimeError):
    """A step did something that a replay could not repeat."""

class Pass(enum.Enum):
    EAGER = 0  # for real, and no graph is kept
    WARM_UP = 1  # for real, on the static buffers: a graph's first call
    RECORD = 2  # right after the warm-up; work is recorded and breaks are skipped
    REPLAY = 3  # only breaks run

class LimitWarning:
    message: str
    limit: str  # its first part, if max_graphs was reached
    layout: str  # of ``argument``, if that keeps changing
    argument: int
    is_of_key: bool  # the key keeps changing

class PaddedRows(enum.Enum):
    HARMLESS = 0  # as far as is known
    HANDLED = 1  # the step has taken charge of them
    KEPT_OUT = 2  # they would reach a result or state, but this pass had none or kept them out
    LEAKED = 3  # they did, so this pass is void

class Interest(enum.Enum):
    LINES = 0  # the listener gets ``on_call``, ``on_line`` and ``on_return``
    CALLEES = 1
    NOTHING = 2  # nor what it calls

class _Listener(Protocol):
    was_displaced: bool

    def interest_in(self, frame: FrameType, /) -> Interest:
        """Asked once for each code object."""

_R = TypeVar("_R")

def follow(listener: _Listener, function: Callable[[], _R], /) -> _R:
    """Calls ``function`` under a trace function, which passes each event on to any outer one."""

def unfollowed(function: Callable[..., _R], /, *arguments: Any) -> _R:
    """Calls ``function`` with no trace function."""

class Watch:
    """Remembers Python state, as ``capture/tracing/state.py`` lists it."""

    def __init__(
        self,
        tables: list[Any],
        containers: list[Any],
        cells: list[Any],
        probes: list[Any],
        tensors: list[Any],
        /,
    ) -> None: ...
    def first_change(self) -> Any:
        """The name of what differs now, or None."""

def places(tensors: list[torch.Tensor], /) -> bytes:
    """Their addresses, dtypes, shapes and strides."""

_C = TypeVar("_C")  # a ``Companion`` of capture/tracing

class Backend:
    """Managers that share one take turns, and none may be called from within another's step."""

    def __init__(self, device: torch.device, recorder: object) -> None:
        """Forwards to ``recorder``, one of capture/backends. A CUDA ``device`` needs its index."""

class Frame:
    """As in moegraph/frame.h. It raises once the step or break that received it has returned."""

    kind: Pass
    arguments: list[torch.Tensor]  # one that a larger bucket shares has more than ``rows`` rows
    rows: int
    live_rows: torch.Tensor
    live_count: int

    def eager(self, work: Callable[[Frame], Sequence[_Value]], /) -> list[torch.Tensor]: ...
    def mark_written(self, argument: int, /) -> None: ...

_Step: TypeAlias = Callable[[Frame], tuple[Sequence[_Value], _C]]

class Manager:
    """As in moegraph/manager.h, with any hashable key. The cycle collector sees what it holds."""

    def __init__(
        self,
        backend: Backend,
        buckets: Sequence[int],
        max_graphs: int,
        memory_budget: int | None,
        debug: bool,
        # It also gets the call's key, and those of the graphs.
        warn: Callable[[LimitWarning, Any, list[Any]], None],
    ) -> None: ...
    def run(
        self,
        step: _Step[_C],
        arguments: Sequence[_Value],
        key: Hashable,
        bucket: int | None,
        borrow: bool,
    ) -> tuple[list[torch.Tensor], _C]: ...
    def capture(
        self,
        step: _Step[_C],
        examples: Sequence[_Value],
        key: Hashable,
        progress: Callable[[int, int], None],
    ) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    def reset(self) -> None: ...

class GpuSupport:
    driver_version: int
    toolkit_version: int
    architectures: list[int]

def create_stream(device: int, /) -> int:
    """The handle of a new CUDA stream, which is not ordered with the default one."""

def free_blas_workspaces(stream: int, /) -> None:
    """For torch 2.10 and 2.11 alone."""

def simd_target() -> str: ...
def gpu_support() -> GpuSupport: ...
def require_gpu(device: int, /) -> None: ...
