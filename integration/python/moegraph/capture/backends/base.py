"""What the C++ manager and the tracer ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from moegraph.capture.operators import OpCall, fixed
from moegraph.capture.pytree import alias


class Backend(ABC):
    """Records segments, for the C++ manager.

    A capture is `begin_capture`, the warm-up, `begin_segment` and `end_segment` around each stretch
    of the recording pass, then `end_capture`, which comes even after a failure. Arguments are
    staged before it and results copied after it, always on torch's current stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.device_type = device.type  # torch makes that string anew for every reader
        self._final_check: Callable[[], None] | None = None

    def allocate(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """Contiguous and uninitialised: a result. Never within a segment."""
        if not torch.is_inference_mode_enabled():
            return torch.empty(shape, dtype=dtype, device=self.device)
        with torch.inference_mode(False):  # or later calls could not write to it outside that mode
            return torch.empty(shape, dtype=dtype, device=self.device)

    def allocate_static(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """The same for a static buffer, whose memory must never move."""
        tensor = self.allocate(dtype, shape)
        return alias(tensor, storage=fixed(tensor.untyped_storage()))

    def allocate_intermediate(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """The same for a break's result. Within a segment, it comes from the pool."""
        return self.allocate(dtype, shape)

    def pin(self, tensor: torch.Tensor, whole: bool = False) -> torch.Tensor:
        """An alias of a tensor that the recording made, which leaves the pool free to reuse it.

        The graph touches that memory only between the operators that made and last used it.
        """
        return alias(tensor, whole, self._unclaimed(tensor.untyped_storage()))

    def eager_pass(self) -> AbstractContextManager[object]:
        """Surrounds a run of the function that no tracer follows."""
        return nullcontext()

    def warm_up(self, call: OpCall) -> Any:
        """Runs an operator of the warm-up."""
        return call.run()

    def record(self, call: OpCall) -> Any:
        """Adds an operator to the segment, and returns the tensors that replays will fill."""
        return call.run()

    @abstractmethod
    def dry_run(self) -> AbstractContextManager[Callable[[], object]]:
        """Surrounds a run whose launches must change no state.

        Gives what to call afterwards if the tensors that it made are to have their values.
        """

    def check_after_segment(self, check: Callable[[], None]) -> None:
        """Defers `check` until recording has stopped. If it raises, the capture fails."""
        self._final_check = check

    def end_segment(self) -> Callable[[], object] | None:
        """What replays the segment, or None if it is empty. Stops recording even if it raises."""
        check, self._final_check = self._final_check, None
        replay = self._finish_segment()
        if check:
            check()
        return replay

    def abort_segment(self) -> None:
        """Comes in place of `end_segment` when the step raises."""
        self._final_check = None
        with suppress(RuntimeError):  # the error that caused the abort is the one to report
            self._finish_segment()

    @abstractmethod
    def pool_bytes(self) -> int: ...

    @abstractmethod
    def undo_pool_growth(self) -> None:
        """The last capture's graph is gone: gives back what it added, if that can be done."""

    @abstractmethod
    def _unclaimed(self, storage: torch.UntypedStorage) -> torch.UntypedStorage: ...

    @abstractmethod
    def begin_call(self) -> None:
        """Comes first in a call, under the lock. On a GPU, only if the stream has changed."""

    @abstractmethod
    def begin_capture(self) -> None: ...

    @abstractmethod
    def end_capture(self) -> None: ...

    @abstractmethod
    def begin_segment(self) -> None: ...

    @abstractmethod
    def _finish_segment(self) -> Callable[[], object] | None: ...
