"""The self-test. Each probe raises if a promise does not hold on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

import moegraph
from moegraph import Status

_EXPERTS, _PICKS, _BLOCK, _VOCABULARY = 384, 8, 16, 151_936
# The first rows of every batch, and the status that each must get.
_HOSTILE_STATUS = [Status.EMPTY, Status.EMPTY, Status.NONFINITE, Status.NONFINITE, Status.OK]

Probe = Callable[[torch.device], None]
Results = dict[str, Tensor]


def suited_to(device: torch.device) -> dict[str, Probe]:
    probes: dict[str, Probe] = {
        "hostile rows": hostile_rows,
        "eager against replay": eager_against_replay,
    }
    if device.type != "cpu":
        probes["GPU against CPU bits"] = against_cpu
    return probes


def hostile_rows(device: torch.device) -> None:
    rows, live = 8, 6
    results = _step(*_batch(rows, device), num_valid=live)
    expected = [*_HOSTILE_STATUS, Status.OK, Status.PADDED, Status.PADDED]
    for name in "gate status", "sample status":
        _require(results[name].tolist() == expected, f"{name} is {results[name].tolist()}")
    ids = results["ids"].sort().values
    _require(ids.min() >= 0 and ids.max() < _EXPERTS, "an expert id is out of range")
    _require(ids.diff().min() > 0, "a row has an expert twice")
    _require(results["weights"].isfinite().all(), "a weight is not finite")
    listed = results["sorted ids"][results["sorted ids"] < rows * _PICKS].sort().values
    _require(listed.tolist() == list(range(live * _PICKS)), "the live pairs are not listed once")
    tokens = results["tokens"]
    _require(tokens.min() >= 0 and tokens.max() < _VOCABULARY, "a token is out of range")


def eager_against_replay(device: torch.device) -> None:
    def by_rows(*batch: Tensor) -> Results:
        results = _step(*batch, num_valid=moegraph.live_rows())
        del results["sorted ids"]  # its length and its filler depend on the bucket
        return results

    step = moegraph.graphed(by_rows, buckets=(16,))
    for rows in 16, 7, 11:
        batch = _batch(rows, device)
        _require_same(step(*batch), by_rows(*batch), f"in a replay of {rows} rows")
    _require(step.stats()["replays"] == 2, "the step was not replayed")


def against_cpu(device: torch.device) -> None:
    for rows, sampled in (5, 5), (200, 64), (4096, 8):  # each has launch plans of its own
        batch = _batch(rows, torch.device("cpu"), sampled)
        on_gpu = _step(*(tensor.to(device) for tensor in batch))
        _require_same(on_gpu, _step(*batch), f"from the CPU's at {rows} rows")


def _batch(rows: int, device: torch.device, sampled: int | None = None) -> tuple[Tensor, ...]:
    """The router's logits, the sampler's, and its seeds and top-k."""
    generator = torch.Generator().manual_seed(rows)
    seeds = torch.arange(sampled or rows)
    router = torch.randn(rows, _EXPERTS, generator=generator)
    logits = 3 * torch.randn(len(seeds), _VOCABULARY, generator=generator)
    for values in router, logits:
        values[0] = torch.nan
        values[1] = -torch.inf
        values[2, ::3] = torch.nan
        values[3, 5] = torch.inf
        values[4] = 1.0
    batch = router.bfloat16(), logits.bfloat16(), seeds, seeds % 2 * 50
    return tuple(tensor.to(device) for tensor in batch)


def _step(*batch: Tensor, num_valid: int | Tensor | None = None) -> Results:
    router, logits, seeds, top_k = batch
    gating, alignment = moegraph.route(router, _PICKS, _BLOCK, num_valid=num_valid)
    samples = moegraph.sample(
        logits, seeds=seeds, positions=0, top_k=top_k, top_p=0.9, num_valid=num_valid
    )
    return {
        "ids": gating.ids,
        "weights": gating.weights,
        "gate status": gating.status,
        "sorted ids": alignment.sorted_ids,
        "slots": alignment.slots,
        "tokens": samples.tokens,
        "sample status": samples.status,
    }


def _require_same(results: Results, expected: Results, where: str) -> None:
    for name, tensor in results.items():
        bits, expected_bits = (t.cpu().view(torch.uint8) for t in (tensor, expected[name]))
        _require(torch.equal(bits, expected_bits), f"the bits of {name} differ {where}")


def _require(condition: bool | Tensor, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)
