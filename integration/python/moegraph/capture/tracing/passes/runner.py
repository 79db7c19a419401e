"""Runs the passes that the manager asks for, and leaves the thread as it found it."""

import gc
import traceback

from moegraph import _native
from moegraph.capture.errors import interrupt_behind, refusal, user_line
from moegraph.capture.modes import SavedModes
from moegraph.capture.pytree import Value
from moegraph.capture.tracing.companion import Companion
from moegraph.capture.tracing.passes.call import Call
from moegraph.capture.tracing.passes.eager import run_eagerly
from moegraph.capture.tracing.passes.recording import Recording
from moegraph.capture.tracing.passes.warm_up import WarmUp
from moegraph.capture.tracing.streams import stop_reporting


class Runner:
    """The passes of one call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._warm_up: WarmUp | None = None

    def run_pass(self, frame: _native.Frame) -> tuple[list[Value], Companion]:
        modes = SavedModes()
        try:
            return self._run(frame)
        except BaseException as error:
            if interrupt := interrupt_behind(error):
                # Context managers that it has left suspended must end now, and not later.
                for each in (interrupt, error):
                    traceback.clear_frames(each.__traceback__)
                gc.collect(1)
                modes.restore()
                stop_reporting()
                raise interrupt from None
            is_surprise = isinstance(error, Exception) and frame.kind == _native.Pass.RECORD
            if not is_surprise or isinstance(error, _native.CaptureError):
                raise
            cause = f"this ran in the warm-up, but recording it raised {error!r}"
            raise refusal(cause, line=user_line(error)) from error

    def _run(self, frame: _native.Frame) -> tuple[list[Value], Companion]:
        if frame.kind == _native.Pass.EAGER:
            return run_eagerly(self._call, frame)
        if frame.kind == _native.Pass.WARM_UP:
            self._warm_up = WarmUp(self._call, frame)
            return self._warm_up.run()
        assert self._warm_up
        return Recording(self._warm_up, frame).run()
