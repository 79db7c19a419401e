"""The known failures of tests/cases.json, through the Python API: eager, and replayed."""

import json
from pathlib import Path

import pytest
import torch

import moegraph

CASES = json.loads((Path(__file__).parents[2] / "cases.json").read_text())["cases"]
SEEDS = 400
PER_ROW = {"is_padding", "seeds", "temperature", "top_k", "top_p", "min_p"}
SPARE_ROWS = 3


def expand(values):
    """Spells out "nan", "inf" and {length, fill, step, at}."""
    if isinstance(values, list):
        return [expand(value) for value in values]
    if isinstance(values, dict):
        fill, step, at = (
            expand(values.get("fill", 0.0)),
            values.get("step", 0),
            values.get("at", {}),
        )
        return [expand(at.get(str(i), fill + step * i)) for i in range(values["length"])]
    return float(values) if isinstance(values, str) else values


def repeats(case):
    return SEEDS if case["op"] == "sample" else case.get("repeat", 1)


def build(case, device):
    """The first argument, the other arguments that have rows, and the rest."""
    dtype = getattr(torch, case.get("dtype", "int32" if case["op"] == "align" else "float32"))
    first = torch.tensor(expand(case["rows"]), dtype=dtype, device=device).repeat(repeats(case), 1)
    per_row, rest = {}, {}
    for name, value in case["args"].items():
        if name == "index_dtype":
            rest[name] = getattr(torch, value)
        elif not isinstance(value, list | dict):
            rest[name] = value
        elif name in PER_ROW:
            per_row[name] = torch.tensor(expand(value), device=device).repeat(repeats(case))
        else:
            rest[name] = torch.tensor(expand(value), dtype=torch.float32, device=device)
    if case["op"] == "sample":
        per_row["seeds"] = torch.arange(SEEDS, device=device).repeat_interleave(len(case["rows"]))
        rest["positions"] = 0
    return first, per_row, rest


def run_eager(op, first, per_row, rest):
    return op(first, **per_row, **rest)


def run_replayed(op, first, per_row, rest, spare_rows):
    """Captures on a full bucket of other values, so only a true replay gives the result."""
    rest = dict(rest)
    num_valid = rest.pop("num_valid", 2**31 - 1)

    def fn(first, per_row):
        return op(first, **per_row, **rest, num_valid=moegraph.live_rows().clamp(max=num_valid))

    bucket = len(first) + spare_rows
    step = moegraph.graphed(fn, buckets=(bucket,))
    step(
        first.new_ones(bucket, first.shape[1]),
        {name: tensor.new_zeros(bucket) for name, tensor in per_row.items()},
    )
    result = step(first, per_row)
    assert (step.stats()["captures"], step.stats()["replays"]) == (1, 1)
    return result


def without_spare_rows(alignment, expect, block_size):
    """A bucket makes N, which is the filler, and the capacity larger."""
    pairs = alignment.slots.numel()
    filler = pairs + SPARE_ROWS * alignment.slots.shape[1]
    capacity = len(expect["sorted_ids"])
    assert (alignment.sorted_ids[capacity:] == filler).all()
    sorted_ids = alignment.sorted_ids[:capacity]
    assert ((sorted_ids < pairs) | (sorted_ids == filler)).all()
    return alignment._replace(
        sorted_ids=sorted_ids.clamp(max=pairs),
        block_experts=alignment.block_experts[: capacity // block_size],
    )


@pytest.mark.parametrize("mode", ["eager", "replayed", "replayed with padding"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, mode, device):
    op, expect = getattr(moegraph, case["op"]), case["expect"]

    def run():
        if mode == "eager":
            return run_eager(op, *build(case, device))
        return run_replayed(op, *build(case, device), 0 if mode == "replayed" else SPARE_ROWS)

    if "refused" in expect:
        with pytest.raises((ValueError, TypeError), match=expect["refused"]):
            run()
        return

    result = run()
    if case["op"] == "align" and mode == "replayed with padding":
        result = without_spare_rows(result, expect, case["args"]["block_size"])
    if case["op"] == "gate":
        assert result.ids.dtype == getattr(torch, case["args"].get("index_dtype", "int32"))
    for name, wanted in expect.items():
        if name == "drawn":
            by_row = result.tokens.view(SEEDS, -1).T.tolist()
            assert [sorted(set(tokens)) for tokens in by_row] == wanted
        elif name == "weights":
            weights = torch.tensor(wanted * repeats(case), dtype=torch.float32)
            torch.testing.assert_close(result.weights.cpu(), weights, atol=1e-4, rtol=0)
        else:
            assert getattr(result, name).tolist() == wanted * repeats(case), name
