"""The interface of `check`: its arguments, steps, and the report."""

import dataclasses
import itertools
import pickle

import pytest
import torch

import moegraph

CALLS = 0
TOTAL = torch.zeros(())


def centre(x):
    return x - x.mean(0)


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_a_step_lends_its_options_and_keeps_its_graphs(device):
    cache = torch.zeros(8, 2, device=device)

    def store(x, slots):
        cache[slots] = x
        return x

    step = moegraph.graphed(store, buckets=(4, 6), pad_values={"slots": 7})
    examples = torch.randn(3, 2, device=device), torch.tensor([2, 4, 1], device=device)
    step(*examples)
    stats = step.stats()

    report = moegraph.check(step, *examples)
    assert report.ok, report
    assert report.buckets == [4, 6]
    assert step.stats() == stats
    step(*examples)
    assert (step.stats()["captures"], step.stats()["replays"]) == (1, 1)

    assert kinds(moegraph.check(store, *examples, buckets=(4,))) == ["padding leak"]
    assert moegraph.check(store, *examples, buckets=(4,), pad_values={"slots": 7})
    assert not moegraph.check(step, *examples, buckets=(4,), pad_values={"slots": 2})


def test_a_graphed_method_and_keyword_examples():
    class Model:
        @moegraph.graphed(buckets=(2,))
        def step(self, x, *, centred):
            return centre(x) if centred else x

    assert moegraph.check(Model().step, torch.randn(2, 3), centred=False)
    assert not moegraph.check(Model().step, x=torch.randn(2, 3), centred=True)


def test_declared_pad_values_get_no_poison_and_integers_come_from_the_examples():
    @moegraph.eager
    def inspect(ids, temperature):
        if (temperature[moegraph.live_count() :] != 1).any() or set(ids.tolist()) - {0, 10, 20}:
            pytest.fail("poison where there must be none")

    examples = torch.tensor([10, 20]), torch.rand(2)
    assert moegraph.check(inspect, *examples, buckets=(4,), pad_values={"temperature": 1})


def test_a_reachable_generic_alias_is_left_alone():
    hints = {"x": list[int]}
    assert moegraph.check(lambda x: x * len(hints), torch.randn(2, 3), buckets=(2,))


def test_examples_of_zeros_hide_nothing():
    report = moegraph.check(lambda x: x * x.flip(0), torch.zeros(4, 3), buckets=(4,))
    assert kinds(report) == ["padding leak"]


def test_default_buckets_hold_the_examples():
    assert moegraph.check(torch.tanh, torch.randn(20, 2)).buckets == [1, 2, 4, 8, 32]


def test_what_could_not_be_checked_is_noted():
    bias, steps = torch.randn(2, 3), itertools.count()
    shift = moegraph.eager(lambda x: x + next(steps))
    report = moegraph.check(lambda x: shift(x + bias), torch.randn(2, 3), buckets=(2, 4))
    assert report.ok, report
    assert report.buckets == [2]
    assert "bucket 4 was left" in str(report)
    assert "the result was not compared" in str(report)


def test_a_lazy_module_stays_lazy():
    layer, x = torch.nn.LazyLinear(2), torch.randn(2, 3)
    assert moegraph.check(layer, x, buckets=(2,))
    assert layer.has_uninitialized_params()
    assert layer(x[:, :1]).shape == (2, 2)


def test_slots_are_restored_though_empty_or_hidden():
    class Slotted:
        __slots__ = ("scale", "total")

    class Hiding(Slotted):
        scale = property(lambda self: Slotted.scale.__get__(self))

    state = Hiding()
    Slotted.scale.__set__(state, 2)

    @moegraph.eager
    def count(x):
        state.total = getattr(state, "total", 0) + 1
        Slotted.scale.__set__(state, state.scale + 1)
        return x * state.total * state.scale

    report = moegraph.check(count, torch.ones(2), buckets=(2,))
    assert (report.findings, report.notes) == ([], [])
    assert state.scale == 2
    assert not hasattr(state, "total")


def test_an_error_on_the_examples_is_raised_with_the_state_restored():
    def fn(x):
        global CALLS
        CALLS += 1
        TOTAL.add_(1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        moegraph.check(fn, torch.randn(2))
    assert (CALLS, TOTAL.item()) == (0, 0)
    assert moegraph.live_rows() is None


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3, torch.ones(2)), {}, TypeError, "fn is int"),
        ((torch.add, torch.ones(2), torch.ones(3)), {}, ValueError, "expected 2 rows"),
        ((centre, torch.ones(0)), {}, ValueError, "x has shape .0.; expected at least one row"),
        ((centre, torch.ones(2)), {"buckets": ()}, ValueError, "buckets is empty"),
        ((centre, torch.ones(2)), {"pad_values": {"y": 1}}, ValueError, "pad_values has 'y'"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        moegraph.check(*arguments, **options)


def test_a_failed_assertion_shows_the_finding():
    report = moegraph.check(centre, torch.randn(3, 2), buckets=(2, 4))
    (finding,) = report.findings

    with pytest.raises(AssertionError) as whole:
        assert report.ok, report
    for part in (finding.line, "return x - x.mean(0)", finding.cause, finding.remedy):
        assert part in str(whole.value)

    with pytest.raises(AssertionError) as brief:
        assert report
    assert f"padding leak at test_check.py:{centre.__code__.co_firstlineno + 1}" in str(brief.value)
    assert finding.cause in str(brief.value)
    assert pickle.loads(pickle.dumps(report)).findings == report.findings


def test_no_tensor_or_storage_is_printed(device, monkeypatch):
    @dataclasses.dataclass(eq=False)
    class Settings:
        scale: torch.Tensor

    settings = Settings(torch.ones(3, device=device))
    names = {settings.scale: "scale"}
    scaled = moegraph.eager(lambda x, settings: x * settings.scale * len(names))
    inner = moegraph.graphed(torch.tanh, buckets=(2,))
    nested = moegraph.eager(lambda x: inner(x))

    def fn(x):
        return nested(scaled(x, settings)), Settings(settings.scale)

    def fail(*args, **kwargs):
        pytest.fail("check printed device memory")

    monkeypatch.setattr(torch._tensor_str, "_str", fail)
    monkeypatch.setattr(torch.UntypedStorage, "__repr__", fail)
    x = torch.randn(2, 3, device=device)
    assert moegraph.check(fn, x, buckets=(2,))


def test_a_check_adds_nothing_to_the_graph_of_a_nested_step(device):
    def inner_bytes(run):
        inner = moegraph.graphed(lambda x: x.repeat(1, 1 << 21).mul_(2).amax(1), buckets=(2,))
        run(moegraph.eager(lambda x: inner(x)), torch.ones(2, 1, device=device))
        return inner.stats()["bytes"]

    checked = inner_bytes(lambda fn, x: moegraph.check(fn, x, buckets=(2,)))
    assert checked == inner_bytes(lambda fn, x: fn(x))


def test_a_dict_that_lists_keys_it_does_not_store_is_restored():
    class Lazy(dict):
        def __iter__(self):
            return iter(["unloaded", *super().__iter__()])

    table = Lazy(scale=2)
    assert moegraph.check(lambda x: x * table["scale"], torch.ones(2), buckets=(2,))
    assert list(dict.items(table)) == [("scale", 2)]
