import pytest
import torch

import moegraph
from moegraph import Status, Tally


def as_lists(totals):
    return [field.tolist() for field in totals]


def test_a_tally_adds_up_live_rows(device):
    totals = Tally.zeros(4, device)
    status = [Status.OK, Status.PADDED, Status.NONFINITE, Status.EMPTY]
    status = torch.tensor(status, dtype=torch.uint8, device=device)
    ids = torch.tensor([[0, 3], [2, 9], [3, -1], [4, -2]], device=device)
    moegraph.tally(totals, status, ids)
    assert as_lists(totals) == [[1, 1, 1, 1], [1, 0, 0, 2], [2]]
    moegraph.tally(totals, status[:1])
    assert as_lists(totals) == [[2, 1, 1, 1], [1, 0, 0, 2], [2]]


def test_each_call_of_a_graphed_step_counts_once(device):
    totals, expected = Tally.zeros(8, device), torch.zeros(8, dtype=torch.int64)

    @moegraph.graphed(buckets=(4,))
    def step(logits):
        ids, _, status = moegraph.gate(logits, 2, num_valid=moegraph.live_rows())
        moegraph.tally(totals, status, ids)
        return ids

    for rows in (3, 1, 4):
        expected += step(torch.randn(rows, 8, device=device)).flatten().cpu().bincount(minlength=8)
    assert step.stats()["replays"] == 2
    assert as_lists(totals) == [[8, 4, 0, 0], expected.tolist(), [0]]


def test_check_accepts_a_step_that_counts_and_reads_its_totals(device):
    totals = Tally.zeros(8, device)

    def step(logits):
        ids, _, status = moegraph.gate(logits, 2, num_valid=moegraph.live_rows())
        moegraph.tally(Tally(torch.zeros_like(totals.rows), *totals[1:]), status, ids)
        return logits + totals.picks

    report = moegraph.check(step, torch.randn(3, 8, device=device), buckets=(4,))
    assert report.ok, report


def gate(logits, totals, **options):
    return moegraph.gate(logits, 2, totals=totals, **options)


def route(logits, totals, **options):
    return moegraph.route(logits, 2, 4, totals=totals, **options)[0]


each_gate = pytest.mark.parametrize("pick", [gate, route])


@each_gate
@pytest.mark.parametrize("pad", ["mirror", "skip"])
@pytest.mark.parametrize("rows", [6, 700])
def test_a_gate_adds_what_tally_would(pick, pad, rows, device):
    logits = torch.randn(rows, 8, device=device)
    logits[1], logits[2, 5] = torch.nan, torch.inf
    totals, tallied = (Tally(*(field + 7 for field in Tally.zeros(8, device))) for _ in range(2))
    ids, _, status = pick(logits, totals, num_valid=rows - 2, pad=pad, shared_experts=1)
    moegraph.tally(tallied, status, ids[:, :2])
    picks = ids[:-2, :2].flatten().cpu().bincount(minlength=8) + 7
    assert as_lists(totals) == as_lists(tallied) == [[rows + 3, 9, 8, 8], picks.tolist(), [7]]


@each_gate
@pytest.mark.parametrize("place", ["in charge", "segment", "break", "after a break"])
def test_a_gate_in_a_step_counts_each_live_row_once(pick, place, device):
    """Padding shows only in a step that has taken charge of it, and never as live rows."""
    totals, expected = Tally.zeros(8, device), Tally.zeros(8, device)

    def count(logits):
        return pick(logits, totals).ids

    in_break, copy = moegraph.eager(count), moegraph.eager(torch.clone)
    function = {
        "in charge": lambda logits: pick(logits, totals, num_valid=moegraph.live_rows()).ids,
        "segment": count,
        "break": lambda logits: in_break(logits),
        "after a break": lambda logits: count(copy(logits)),
    }[place]
    step = moegraph.graphed(function, buckets=(4,))
    for rows in (3, 1, 4, 3, 3):
        logits = torch.randn(rows, 8, device=device)
        assert torch.equal(step(logits), pick(logits, expected).ids)
    expected.rows[Status.PADDED] = 6 if place == "in charge" else 0
    assert step.stats()["replays"] > 0
    assert as_lists(totals) == as_lists(expected)


@each_gate
def test_pad_values_alone_keep_padded_rows_out_of_the_picks(pick, device):
    totals = Tally.zeros(8, device)
    step = moegraph.graphed(lambda x: pick(x, totals).ids, buckets=(4,), pad_values={"x": 1.0})
    step.capture(torch.randn(4, 8, device=device), progress=False)
    assert not totals.picks.any() and totals.rows[Status.OK] == 0
    totals.rows.zero_()
    for rows in (3, 1):
        step(torch.randn(rows, 8, device=device))
    assert (totals.rows.tolist(), totals.picks.sum()) == ([4, 4, 0, 0], 8)


@each_gate
@pytest.mark.parametrize("leaks", [False, True])
def test_check_follows_the_totals_of_a_gate_as_state(pick, leaks, device):
    totals = Tally.zeros(8, device)

    def step(logits):
        picks_alone = totals._replace(rows=torch.zeros_like(totals.rows))
        # No row is passed as padded, so the step's own count does not apply either.
        doubled = torch.cat([logits, logits]) if leaks else logits
        pick(doubled, picks_alone, num_valid=None if leaks else moegraph.live_rows())
        return logits + 0 * totals.picks

    report = moegraph.check(step, torch.randn(3, 8, device=device), buckets=(4,))
    assert report.ok != leaks, report


@each_gate
def test_a_gate_refuses_totals_that_do_not_fit(pick, device):
    totals, logits = Tally.zeros(8, device), torch.randn(3, 8, device=device)
    for given, message in [
        (tuple(totals), "totals is .* expected a moegraph.Tally"),
        (totals._replace(picks=totals.picks[:7]), r"totals.picks has shape \[7\]"),
        (totals._replace(rows=totals.rows.int()), "totals.rows has dtype int32"),
        (totals._replace(rows=totals.picks[:4]), "totals.rows overlaps totals.picks"),
        (totals._replace(invalid=None), "totals.invalid is None"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pick(logits, given)
    assert not any(field.any() for field in totals)


def test_bad_arguments_change_nothing(device):
    totals, status = Tally.zeros(4, device), torch.zeros(2, dtype=torch.uint8, device=device)
    ids = torch.zeros(2, 2, dtype=torch.int32, device=device)
    for arguments, name in [
        ((tuple(totals), status), "totals"),
        ((totals, [0, 0]), "status"),
        ((totals, status.int()), "status"),
        ((totals, status, ids[:1]), "ids"),
        ((totals._replace(picks=totals.picks.int()), status, ids), "totals.picks"),
        ((totals._replace(picks=totals.rows), status, ids), "totals"),
    ]:
        with pytest.raises((TypeError, ValueError), match=rf"tally: .*{name}"):
            moegraph.tally(*arguments)
    assert not any(field.any() for field in totals)
