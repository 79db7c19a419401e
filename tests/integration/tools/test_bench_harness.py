"""The benchmark's timing, statistics and verdicts, on a clock that the work itself advances."""

from functools import reduce
from operator import xor

import pytest
import torch

import moegraph
from moegraph import _native
from moegraph.tools.bench import cases, report, sweep
from moegraph.tools.bench.cases import (
    MEMORY,
    OURS,
    Case,
    Missing,
    Setup,
    Side,
    Steps,
    Target,
    Trial,
    Wrong,
    require,
)
from moegraph.tools.bench.harness import measure
from moegraph.tools.bench.machine import Floor, measure_floor, readers, workspace_bytes
from moegraph.tools.bench.timing import Stopwatch, Timing, Work, record_cuda_graph

FLOOR = Floor(bytes_per_second=1e9, launch_seconds=1e-6)


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds

    def doubler(self, name, seconds, factor=2, start_up=0.0, **options):
        def prepare():
            self.seconds += start_up
            return run

        def run(x):
            self.seconds += seconds
            return factor * x

        return Side(name, prepare, **options)

    def decoder(self, name, set_up, step, **options):
        def run(count):
            self.seconds += set_up + count * step
            return count

        return Side(name, lambda: run, **options)


@pytest.fixture
def clock():
    return Clock()


def outcome_of(sides, stopwatch, targets=(), device="cpu", **options):
    def check(x, result):
        require(torch.equal(result, 2 * x), "not doubled")

    inputs = [torch.full((4,), float(n), device=device) for n in range(3)]
    case = Case("double it", lambda: Trial(sides, inputs, check, **options), targets=targets)
    return measure(case, stopwatch, FLOOR)


def test_median_and_spread_ignore_an_outlier():
    timing = Timing((4, 1000, 2, 1, 3))
    assert (timing.median, timing.spread) == (3, 2 / 3)


def test_sides_take_turns_and_a_slow_one_stops_early(clock):
    order = []

    def work(name, seconds):
        def do(turn):
            order.append(name)
            clock.seconds += seconds

        return Work(do)

    stopwatch = Stopwatch(rounds=5, round_seconds=1, side_seconds=10, clock=clock)
    fast, slow = stopwatch.interleave([work("f", 1), work("s", 8)])
    assert "".join(order) == "fs" + "sf" + "fs" + "f" + "f"
    assert (fast.samples, slow.samples) == ((1,) * 5, (8,) * 3)


def test_short_work_is_repeated_to_fill_a_round(clock):
    (timing,) = Stopwatch(rounds=3, round_seconds=1, side_seconds=9, clock=clock).interleave(
        [Work(lambda _: setattr(clock, "seconds", clock.seconds + 1 / 64), calls=2)]
    )
    assert timing.samples == (1 / 128,) * 3
    assert clock.seconds == (1 + 3 * 65) / 64  # a trial, then a warm-up turn before each round


def test_the_hosts_time_leaves_out_the_wait_for_the_device(clock):
    def spend(seconds):
        clock.seconds += seconds

    stopwatch = Stopwatch(rounds=3, round_seconds=1, clock=clock, synchronize=lambda: spend(4))
    works = [Work(lambda _: spend(1), host_only=host_only) for host_only in (True, False)]
    assert stopwatch.medians(works) == [1, 5]


def test_ratios_floor_and_verdicts(clock):
    sides = [
        clock.doubler(OURS, 0.01, start_up=0.09),
        clock.doubler("slow", 0.08, start_up=1.92, figures=lambda: {"MiB": 7}),
        clock.doubler("quick", 0.03),
        clock.doubler("variant", 0.005, aside=True),
    ]
    targets = [Target(2.9), Target(9, "slow"), Target(19, "slow", of="ready"), Target(1, "absent")]
    outcome = outcome_of(sides, Stopwatch(clock=clock), targets, bytes_moved=2_000_000, tokens=5)
    assert outcome.fastest_peer.name == "quick"
    assert outcome.ratio() == pytest.approx(3)
    assert outcome.ratio("slow", "ready") == pytest.approx(20)
    assert outcome.over_floor == pytest.approx(5)
    assert [*map(outcome.verdict, targets)] == ["reached", "missed", "reached", "not measured"]

    rows = [line.split("|")[1:9] for line in report.markdown({}, [outcome]).splitlines()]
    rows = [
        ",".join(cell.strip(" \N{MULTIPLICATION SIGN}") for cell in row).rstrip(",") for row in rows
    ]
    assert "it,10.0 ms ±0%,80.0 ms ±0%,30.0 ms ±0%,5.00 ms ±0%,3.00,2.00 ms,5.00" in rows
    assert "it,slow,62.5,2.00 s,7.00" in rows
    assert FLOOR.seconds(10) == 1e-6


def test_a_cold_case_evicts_before_each_call_and_takes_that_time_off(clock):
    is_cold = False

    def evict():
        nonlocal is_cold
        clock.seconds, is_cold = clock.seconds + 64, True

    def side(name, seconds):
        def run(x):
            nonlocal is_cold
            clock.seconds, is_cold = clock.seconds + seconds * is_cold, False
            return 2 * x

        return Side(name, lambda: run)

    sides = [side(OURS, 1), side("peer", 3), side("too quick to tell", 0)]
    outcome = outcome_of(sides, Stopwatch(clock=clock), evict=evict)
    assert [side.median for side in outcome.sides] == [1, 3, None]
    assert "noise of the eviction" in outcome.sides[2].reason


def test_a_step_leaves_out_its_side_s_set_up_and_is_held_against_floor_and_memory(clock):
    sides = [
        clock.decoder(OURS, 64, 2, figures=lambda: {MEMORY: 100}),
        clock.decoder("peer", 1, 6, figures=lambda: {MEMORY: 150}),
    ]
    trial = Trial(sides, [10], lambda *_: None, bytes_moved=10**9, steps=Steps(8, without=2))
    targets = [Target(3, "peer"), Target(0.8, cases.FLOOR), Target(2, "peer", of="memory")]
    outcome = measure(
        Case("step it", lambda: trial, targets=targets), Stopwatch(clock=clock), FLOOR
    )
    assert [side.median for side in outcome.sides] == [2, 6]
    assert [outcome.ratio(each.peer, each.of) for each in targets] == [3, 0.5, 1.5]
    assert [*map(outcome.verdict, targets)] == ["reached", "missed", "missed"]
    assert "| step it, memory | 100 MiB |" in report.markdown({}, [outcome])

    # The reader takes turns with the sides: here it is as slow as the peer's 10 tokens.
    floor = FLOOR._replace(reading=(lambda _: sides[1].prepare()(10), torch.zeros(250)))
    outcome = measure(Case("step it", lambda: trial), Stopwatch(clock=clock), floor)
    assert outcome.floor == pytest.approx(10**9 / 1000 * (1 + 6 * 10))


def test_a_step_s_sides_and_its_floor_are_timed_in_the_same_rounds(clock):
    def read(_):
        """Twice as fast once it has the host to itself."""
        clock.seconds += 0.04 if clock.seconds == ends[-1] else 0.08
        ends.append(clock.seconds)

    ends = [0]
    sides = [clock.decoder(OURS, 1, 0.1), clock.decoder("peer", 1, 0.5)]
    trial = Trial(sides, [10], lambda *_: None, bytes_moved=1000, steps=Steps(8, without=2))
    floor = FLOOR._replace(reading=(read, torch.zeros(250)))
    outcome = measure(Case("step it", lambda: trial), Stopwatch(1000, clock=clock), floor)
    assert outcome.ratio(cases.FLOOR) == pytest.approx(0.8)
    # A round takes 11.3 seconds, and the sixth passes the minute.
    assert [len(side.timing.samples) for side in outcome.sides] == [6, 6]


def test_a_verdict_names_its_peer_and_counts_the_absent(clock):
    def absent():
        raise Missing("not installed")

    sides = [clock.doubler(OURS, 0.01), clock.doubler("slow", 0.08), Side("quick", absent)]
    outcome = outcome_of(sides, Stopwatch(clock=clock), [Target(2)])
    assert "slow (fastest; 1 of 2 peers timed)" in report.markdown({}, [outcome])


@pytest.mark.parametrize(
    ("ours", "theirs", "behind"),
    [(12e-6, 10e-6, True), (10.9e-6, 10e-6, False), (1.2e-6, 1e-6, False)],
)
def test_behind_takes_both_margins(clock, ours, theirs, behind):
    sides = [clock.doubler(OURS, ours), clock.doubler("peer", theirs)]
    assert outcome_of(sides, Stopwatch(3, 1e-6, clock=clock)).behind == behind


def test_bad_peers_are_listed_and_never_compared(clock):
    def absent():
        raise Missing("not here")

    factors = [2, 2]  # enough for the checks
    sides = [
        clock.doubler(OURS, 1),
        # Right for the first input, which is zeros.
        clock.doubler("wrong later", 0.1, factor=3),
        Side("wrong", lambda: torch.ones_like),
        Side("absent", absent),
        Side("not installed", lambda: __import__("no_such_peer")),
        Side("raises", lambda: lambda x: x[99]),
        Side("raises when timed", lambda: lambda x: factors.pop() * x),
        clock.doubler("right", 2),
    ]
    outcome = outcome_of(sides, Stopwatch(clock=clock))
    statuses = ["ok", "wrong", "wrong", "missing", "missing", "failed", "failed", "ok"]
    assert [side.status for side in outcome.sides] == statuses
    assert outcome.ratio() == pytest.approx(2)
    text = report.markdown({}, [outcome])
    for reason in ("not doubled", "not here", "no_such_peer", "IndexError: index 99"):
        assert reason in text


def test_a_side_may_bring_its_own_check(clock):
    def tripled(x, result):
        require(torch.equal(result, 3 * x), "not tripled")

    sides = [
        clock.doubler(OURS, 1, factor=3, check=tripled),
        clock.doubler("peer", 1, check=tripled),
    ]
    outcome = outcome_of(sides, Stopwatch(clock=clock))
    assert [side.reason for side in outcome.sides] == ["", "not tripled"]


def record_on_the_cpu(fn):
    step = moegraph.graphed(lambda: moegraph.whole(fn()), borrow=True)
    step()
    return step


def test_a_replay_holds_many_calls_and_is_what_gets_checked(device, clock):
    record = record_cuda_graph if device.type == "cuda" else record_on_the_cpu

    def record_and_charge(fn):
        replay = record(fn)

        def charged():
            clock.seconds += 33
            return replay()

        return charged

    calls, buffer = [], torch.zeros(4, device=device)

    def counted(x):
        calls.append(x)
        return 2 * x

    sides = [
        Side(OURS, lambda: counted),
        Side("stateful", lambda: lambda x: buffer.add_(2 * x)),
    ]
    stopwatch = Stopwatch(rounds=3, clock=clock, record=record_and_charge)
    outcome = outcome_of(sides, stopwatch, device=device, bytes_moved=1)
    assert [side.status for side in outcome.sides] == ["ok", "wrong"]
    assert outcome.ours.timing.samples == (1, 1, 1)
    assert [int(x[0]) for x in calls[1:34]] == [0, 1, 2] * 11


def test_the_floor_takes_the_better_bandwidth(monkeypatch):
    medians = iter([[1.0], [0.5, 0.25, 0.5], [1e-6]])  # a copy, three ways to read, a launch
    monkeypatch.setattr(Stopwatch, "medians", lambda *_: next(medians))
    assert measure_floor(torch.device("cpu"), Stopwatch(), size=1024)[:2] == (4096, 1e-6)


def test_the_loop_that_measures_the_bandwidth_reads_every_word():
    words = torch.randint(2**62, (64 * torch.get_num_threads() * 3,))
    assert readers(words.device)[-1](words) == reduce(xor, words.tolist())


def test_workspace_is_what_was_allocated_besides_the_results(device):
    def run(x):
        x.new_empty(1000)
        result = x.new_empty(10)
        return result, result[:5]

    assert workspace_bytes(run, torch.zeros(1, device=device)) == 4000


def current(name):
    return next(one for one in _native.thresholds() if one.name == name)


def test_the_sweep_takes_the_best_candidate_unless_the_gain_is_noise(clock):
    threshold = next(one for one in _native.thresholds() if len(one.candidates) > 2)
    best, slight = [value for value in threshold.candidates if value != threshold.default][:2]

    def fit(costs, result=lambda value: torch.zeros(1)):
        def record(fn):
            cost = costs.get(current(threshold.name).value, 1.0)  # a graph keeps its plan
            return lambda: setattr(clock, "seconds", clock.seconds + cost)

        shape = sweep.Shape(lambda _: result(current(threshold.name).value), [None])
        return sweep.fit(threshold, {}, [shape], Stopwatch(3, clock=clock, record=record))

    found = fit({best: 0.5, slight: 0.99})
    assert (found.value, found.gains[best]) == (best, pytest.approx(2))
    assert f"  int {threshold.name} = {best};\n" in sweep.markdown([found])
    assert fit({slight: 0.99}).value == threshold.default
    with pytest.raises(Wrong, match="changes the result"):
        fit({}, torch.tensor)
    assert current(threshold.name).value == threshold.default


def test_the_sweep_has_shapes_for_every_threshold(device, monkeypatch):
    monkeypatch.setattr(sweep, "ROWS", (3,))
    monkeypatch.setattr(sweep, "BATCHES", (1,))
    monkeypatch.setattr(sweep.sampling, "VOCABULARIES", (20000,))
    stopwatch = Stopwatch(rounds=3, round_seconds=0)
    fits = list(sweep.refit(Setup(device, torch.bfloat16), stopwatch))
    assert [fit.name for fit in fits] == [one.name for one in _native.thresholds()]
    assert all(fit.value in current(fit.name).candidates for fit in fits)
    assert any(gain for fit in fits for gain in fit.gains.values())
