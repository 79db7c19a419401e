"""The `moegraph` command as `run.sh --rehearse` runs it, on the stand-in for a GPU.

Emulated kernels are slow, so the benchmark keeps a small case or two of each kind. The clock is a
counter, so that no figure can pass for a measurement, and the sweep moves no threshold.
"""

import itertools
import sys
from functools import partial, partialmethod
from types import SimpleNamespace
from unittest.mock import patch

from moegraph.tools import cli
from moegraph.tools.bench import (
    command,
    experts,
    generation,
    machine,
    routing,
    sampling,
    sweep,
    timing,
)
from moegraph.tools.demo import comparison


def replace(module, **values):
    """Unlike an assignment, it fails for a name that the module no longer has."""
    patch.multiple(module, **values).start()


def count_instead_of_timing():
    clock = partial(next, itertools.count())
    replace(timing.Stopwatch, __init__=partialmethod(timing.Stopwatch.__init__, clock=clock))
    replace(comparison, time=SimpleNamespace(perf_counter=clock))
    # Servers are processes of their own, with real clocks, and a step is a difference of two times.
    left_out = "serving", "decoding"
    replace(command, SUITES=[suite for suite in command.SUITES if suite not in left_out])


def shrink():
    # One router has a bias and groups. These sizes have targets, so `--quick` keeps them.
    routers = {name: router for name, router in routing.ROUTERS.items() if "256/8" in name}
    replace(routing, ROUTERS=routers, ROWS=(16,))
    replace(sampling, VOCABULARIES=(151936,), BATCHES=(1,))
    # Enough rows for some candidates to change the plan.
    replace(sweep, ROWS=(128,), BATCHES=(1,), _HIDDEN_SIZE=64)
    for suite in routing, sampling:
        replace(suite, rotation=lambda *_: 2)
        # A counter cannot tell a call from the eviction before it.
        replace(suite, warm_and_cold=lambda setup, case: [case])
    replace(experts, EXPERTS=16, HIDDEN=64, INTERMEDIATE=32, ROWS=(1, 16))
    replace(timing, CALLS_PER_GRAPH=2)
    replace(machine, measure_floor=partial(machine.measure_floor, size=1024))
    replace(generation, trial=partial(generation.trial, new_tokens=4))
    small = {"vocab_size": 512, "hidden_size": 64, "moe_intermediate_size": 16}
    replace(generation, _QWEN3=generation._QWEN3 | small | {"num_hidden_layers": 2})


if __name__ == "__main__":
    count_instead_of_timing()
    shrink()
    sys.exit(cli.main())
