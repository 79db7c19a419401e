"""Arguments that overlap, that a break keeps or writes to unseen, and that require grad."""

import pytest
import torch
from torch import nn

import moegraph


def update(left, right):
    left.add_(1)
    return right.mul_(3) + left


@pytest.mark.parametrize("first_call", ["overlaps", "is apart"])
@pytest.mark.parametrize(
    "views",
    [lambda x: (x, x), lambda x: (x[:, :3], x[:, 1:]), lambda x: (x[:3], x[1:])],
    ids=["same", "columns", "rows"],
)
def test_writes_through_overlapping_arguments_run_eagerly(device, views, first_call):
    step = moegraph.graphed(update)
    x, expected = torch.ones(2, 4, 4, device=device).unbind()
    if first_call == "is apart":
        step(*(view.clone() for view in views(x)))
    for _ in range(2):
        assert torch.equal(step(*views(x)), update(*views(expected)))
        assert torch.equal(x, expected)
    assert step.stats()["eager_reasons"]["aliases"] == 2


def test_arguments_that_interleave_or_are_only_read_still_replay(device):
    x = torch.ones(3, 4, device=device)
    writer, reader = moegraph.graphed(update), moegraph.graphed(torch.add)
    for _ in range(2):
        writer(x[:, :2], x[:, 2:]), reader(x, x)
    assert x[0].tolist() == [3, 3, 9, 9]
    assert writer.stats()["replays"] == reader.stats()["replays"] == 1


@pytest.mark.parametrize("written", ["state", "argument", "state by a break"])
def test_an_argument_that_is_part_of_the_state_sees_its_writes(device, written):
    state = torch.ones(4, 2, device=device)
    bump = moegraph.eager(lambda: state.add_(1))

    def fn(x):
        bump() if written.endswith("break") else (x if written == "argument" else state).add_(1)
        return x + state[0]

    step = moegraph.graphed(fn)
    step(state.clone())
    for _ in range(2):
        before = state[0, 0].item()
        assert step(state).unique().tolist() == [2 * (before + 1)]


@pytest.mark.parametrize("place", [lambda fn: fn, moegraph.eager], ids=["segment", "break"])
def test_a_write_through_data_is_copied_back(device, place):
    write = place(lambda x: x.data.add_(1))
    step, x = moegraph.graphed(lambda x: write(x) * 2), torch.zeros(3, device=device)
    assert [step(x)[0].item() for _ in range(3)] == [2, 4, 6]


def test_a_write_through_numpy_that_the_first_call_leaves_out_is_copied_back():
    amounts = [2, 1, 0]

    @moegraph.eager
    def write(x):
        if amount := amounts.pop():
            x.numpy()[:] += amount

    step, x = moegraph.graphed(lambda x: write(x)), torch.zeros(3)
    for _ in range(3):
        step(x)
    assert x.tolist() == [3] * 3


def test_a_step_within_a_break_writes_through_to_the_outer_caller(device):
    inner, writes = moegraph.graphed(lambda x: x.add_(1)), []
    sometimes = moegraph.eager(lambda x: inner(x) if writes else x)
    step, x = moegraph.graphed(lambda x: sometimes(x)), torch.zeros(2, device=device)
    step(x)
    writes.append(True)
    step(x), step(x)
    assert x.tolist() == [2, 2]


def test_autograd_learns_of_a_write_to_an_argument(device):
    weight, x = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    loss = (weight * x).sum()
    moegraph.graphed(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[:1], torch.detach], ids=["it", "view", "detached"]
)
@pytest.mark.parametrize("give", [lambda x: x, lambda x: x * 1], ids=["argument", "intermediate"])
def test_a_break_that_keeps_its_argument_gets_copies(device, mode, keep, give):
    log = []
    note = moegraph.eager(lambda x: log.append(keep(x)))
    step = moegraph.graphed(lambda x: (note(give(x)), x * 7)[1])
    with mode():
        for n in range(4):
            step(torch.full((1,), n, device=device))
    assert [each.item() for each in log] == [0, 1, 2, 3]
    assert step.stats()["replays"] == 3


@pytest.mark.filterwarnings("ignore:.*keeps changing")
def test_a_kept_tensor_shows_later_writes(device):
    log = []
    note = moegraph.eager(log.append)
    step = moegraph.graphed(lambda x: (note(y := x * 1), y.add_(10))[1])
    for n in range(9):
        step(torch.full((1,), n, device=device))
    assert [each.item() for each in log] == list(range(10, 19))


@pytest.mark.parametrize("breaks_after", [0, 1])
def test_a_break_that_begins_to_keep_is_refused_once(device, breaks_after):
    log, same = [], moegraph.eager(lambda x: x)
    note = moegraph.eager(lambda x: log.append(x) if x.item() >= 3 else None)

    def fn(x):
        note(x * 1)
        return same(x) if breaks_after else x

    step, batches = moegraph.graphed(fn), torch.arange(4, device=device).view(4, 1)
    for x in batches[:3]:
        step(x)
    with pytest.raises(moegraph.CaptureError, match=r"(?s)keeps a tensor.*note\(x \* 1\)"):
        step(batches[3])
    log.clear()
    for x in (*batches, *(batches + 4)):
        step(x)
    assert [each.item() for each in log] == [3, 4, 5, 6, 7]


def test_a_write_to_a_view_that_a_break_returns_is_refused_if_it_would_be_missed(device):
    same, x = moegraph.eager(lambda x: x), torch.ones(2, device=device)
    assert moegraph.graphed(lambda x: same(x * 1).mul_(2))(x).tolist() == [2, 2]
    for fn in lambda x: same(x).mul_(2), lambda x: (same(y := x * 1).mul_(2), y + 0):
        with pytest.raises(moegraph.CaptureError, match="would not show"):
            moegraph.graphed(fn)(x)


@pytest.mark.parametrize("max_graphs", [0, 1])
def test_a_backward_through_an_argument_that_a_step_wrote_to_raises(device, max_graphs):
    y = torch.ones(2, device=device, requires_grad=True) * 1
    moegraph.graphed(lambda y: (y.mul_(2), None)[1], max_graphs=max_graphs)(y)
    with pytest.raises(moegraph.CaptureError, match="computes no gradients"):
        y.sum().backward()


@pytest.mark.parametrize("borrow", [False, True])
def test_a_backward_through_a_step_raises(device, borrow):
    step = moegraph.graphed(nn.Linear(8, 8, device=device), borrow=borrow)
    x = torch.ones(3, 8, device=device, requires_grad=True)
    for _ in range(2):
        y = step(x).mul_(2)
        assert torch.equal(moegraph.gate(y[:, :4], 1).ids[:, 0], y[:, :4].argmax(1).int())
        with pytest.raises(moegraph.CaptureError, match="computes no gradients"):
            (y + x).sum().backward()
    with pytest.raises(ValueError, match="requires grad"):
        moegraph.gate(y + x, 1)
    assert not step(x.detach()).requires_grad
    with torch.no_grad():
        assert not step(x).requires_grad


def test_a_backward_raises_if_a_replay_has_overwritten_what_it_needs(device):
    x, state, kept, weight = (torch.ones(2, 4, device=device) for _ in range(4))
    step = moegraph.graphed(lambda x: x + state[1].add_(kept[0]))
    step(x)
    losses = [(weight.requires_grad_() * each).sum() for each in (state, kept)]
    step(x)
    assert step.stats()["replays"] == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[0].backward()
    losses[1].backward()
