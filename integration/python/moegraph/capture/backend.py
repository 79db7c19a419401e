"""What the C++ manager and the tracer ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from moegraph.capture.operators import Args, Kwargs, Operator


class Backend(ABC):
    """Records segments. `_native.pyi` gives the order of the manager's calls."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._final_check: Callable[[], None] | None = None

    def allocate(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        if not torch.is_inference_mode_enabled():
            return torch.empty(shape, dtype=dtype, device=self.device)
        with torch.inference_mode(False):  # or later calls could not write to it outside that mode
            return torch.empty(shape, dtype=dtype, device=self.device)

    def warm_up(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Runs an operator of the warm-up."""
        return op(*args, **kwargs)

    def record(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Adds an operator to the segment, and returns the tensors that replays will fill."""
        return op(*args, **kwargs)

    def check_after_segment(self, check: Callable[[], None]) -> None:
        """Defers `check` until recording has stopped. If it raises, the capture fails."""
        self._final_check = check

    def end_segment(self) -> Callable[[], object] | None:
        check, self._final_check = self._final_check, None
        replay = self._finish_segment()
        if check:
            check()
        return replay

    def abort_segment(self) -> None:
        self._final_check = None
        self._discard_segment()

    @abstractmethod
    def begin_call(self) -> None: ...

    @abstractmethod
    def begin_capture(self) -> None: ...

    @abstractmethod
    def end_capture(self) -> None: ...

    @abstractmethod
    def begin_segment(self) -> None: ...

    @abstractmethod
    def _finish_segment(self) -> Callable[[], object] | None: ...

    @abstractmethod
    def _discard_segment(self) -> None: ...
