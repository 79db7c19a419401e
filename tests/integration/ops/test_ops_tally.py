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
