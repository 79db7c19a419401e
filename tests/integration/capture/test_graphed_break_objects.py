"""What a segment makes for a break is as new in each call as it is without a graph."""

import collections
import dataclasses
import functools
import threading
import time
import types

import numpy as np
import pytest
import torch

import moegraph


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int

    def add_one(self):
        self.value += 1
        return self.value


class Plain:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value


# Each puts a value into an object, and takes it out again.
HOLDERS = {
    "list": (lambda n: [n], lambda held: held[0]),
    "nested dict": (lambda n: {"a": [(n,)]}, lambda held: held["a"][0][0]),
    "set": (lambda n: {n}, min),
    "deque": (lambda n: collections.deque([n]), min),
    "ordered dict": (lambda n: collections.OrderedDict(a=n), lambda held: held["a"]),
    "namespace": (lambda n: types.SimpleNamespace(value=n), lambda held: held.value),
    "slots": (Slotted, lambda held: held.value),
    "bound method": (lambda n: Plain(n).get, lambda held: held()),
    "closure": (lambda n: lambda: n, lambda held: held()),
    "default": (lambda n: lambda n=n: n, lambda held: held()),
    "partial": (lambda n: functools.partial(int, n), lambda held: held()),
    "array": (lambda n: np.array([n, 0]), lambda held: int(held[0])),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_changing_value_is_not_frozen_in_an_object(device, holder):
    put, take = HOLDERS[holder]
    add = moegraph.eager(lambda x, held: x + take(held))
    step = moegraph.graphed(lambda x: add(x + 1, put(time.perf_counter_ns())))
    x = torch.zeros(1, dtype=torch.int64, device=device)
    assert all(time.perf_counter_ns() < step(x).item() for _ in range(3))


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_object_that_is_always_the_same_replays(device, holder):
    put, take = HOLDERS[holder]
    add = moegraph.eager(lambda x, held: x + take(held))
    step = moegraph.graphed(lambda x: add(x + 1, put(int("1000"))))
    x = torch.zeros(1, dtype=torch.int64, device=device)
    assert [step(x).item() for _ in range(3)] == [1001] * 3
    assert step.stats()["replays"] == 2


def test_a_changing_value_is_not_frozen_in_the_break_s_own_closure(device):
    def fn(x):
        now = time.perf_counter_ns()
        return moegraph.eager(lambda x: x + now)(x + 1)

    step, x = moegraph.graphed(fn), torch.zeros(1, dtype=torch.int64, device=device)
    assert all(time.perf_counter_ns() < step(x).item() for _ in range(3))


@moegraph.eager
def count(x, seen):
    if x.sum() > 2:
        seen.append(0)
    return x * len(seen)


def a_list_that_the_break_fills(x):
    return count(x + 1, [0])


def a_list_that_the_segment_changes(x):
    seen = [0]
    first = count(x * 0 + 1, seen)
    seen.append(0)
    return first + count(x * 0 + 1, seen)


@moegraph.eager
def advance(x, step):
    return x + (step() if x.sum() > 2 else 0)


def a_generator(x):
    return advance(x + 1, (n for n in range(9)).__next__)


def an_iterator(x):
    return advance(x + 1, functools.partial(next, iter([1, 2, 3])))


def a_closure(x):
    n = 0

    def step():
        nonlocal n
        return (n := n + 1)

    return advance(x + 1, step)


def a_slot(x):
    return advance(x + 1, Slotted(0).add_one)


def a_lock(x):
    return moegraph.eager(lambda x, lock: x + lock.acquire(False))(x + 1, threading.Lock())


@pytest.mark.parametrize("first", [0, 5], ids=["on replay", "from the start"])
@pytest.mark.parametrize(
    "fn",
    [
        a_list_that_the_break_fills,
        a_list_that_the_segment_changes,
        a_generator,
        an_iterator,
        a_closure,
        a_slot,
        a_lock,
    ],
)
def test_no_call_gets_the_object_as_another_has_left_it(device, fn, first):
    step = moegraph.graphed(fn)
    for value in (first, first, 5, 5, 0):
        x = torch.full((1,), value, device=device)
        assert torch.equal(step(x), fn(x))


def test_a_list_that_the_breaks_empty_again_replays(device):
    put = moegraph.eager(lambda x, stack: stack.append(x.max().item()))
    take = moegraph.eager(lambda x, stack: x * stack.pop())

    def fn(x):
        stack = []
        put(x * 2, stack)
        return take(x + 3, stack)

    step = moegraph.graphed(fn)
    assert [step(torch.full((1,), n, device=device)).item() for n in range(3)] == [0, 8, 20]
    assert step.stats()["replays"] == 2
