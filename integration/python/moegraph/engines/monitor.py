"""A model's health and load: counted on its device, inside the graphs, and read apart from them."""

import logging
import math
import time
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moegraph import ops
from moegraph._native import MAX_EXPERTS
from moegraph.results import Status, Tally

# A row of totals is a `Tally` laid end to end: the rows by status, the invalid ids, the picks.
_INVALID, _PICKS = len(Status), len(Status) + 1
# The totals without picks: the sampler's, those of passes outside any graph, then each bucket's.
_SAMPLER, _UNGRAPHED, _FIRST_BUCKET, _SLOTS = 0, 1, 2, 256


class Monitor:
    """Counting only launches, so it can be captured. `poll` and `read` cannot."""

    seconds_between_lines = 10.0

    def __init__(
        self,
        layers: int,
        device: torch.device | str,
        logger: logging.Logger,
        seconds_between_warnings: float = 10.0,
    ) -> None:
        # Nothing may be allocated during a capture, which is where some engines first show how
        # many experts a layer has, and which buckets there are.
        with torch.inference_mode(False):
            self._gates = torch.zeros(layers, _PICKS + MAX_EXPERTS, dtype=torch.long, device=device)
            self._others = self._gates.new_zeros(_SLOTS, _PICKS)
        self.layers = layers
        self._experts = [0] * layers
        self._slots: dict[int, int] = {}  # by the bucket's rows
        self._counts_passes: int | None = None  # the layer whose statuses are in the passes' slots
        self._logger = logger
        self._quiet_seconds = seconds_between_warnings
        self.reset()

    def reset(self) -> None:
        """Forgets what was counted, as after a warm-up. Graphs go on counting."""
        self._gates.zero_()
        self._others.zero_()
        self._in_flight: tuple[list[Tensor], torch.Event] | None = None
        self._logged_at = time.monotonic()
        self._warned_at, self._warned_of = -math.inf, (0, 0)

    def continue_from(self, earlier: "Monitor") -> None:
        """Takes over the totals of a model that has since been moved, cast or edited."""
        self._others.copy_(earlier._others)
        self._slots, self._warned_of = dict(earlier._slots), earlier._warned_of
        if earlier.layers == self.layers:
            self._gates.copy_(earlier._gates)
            self._experts = list(earlier._experts)

    def totals(self, layer: int, experts: int) -> Tally:
        """For the layer's gate to count in, or for `tally`."""
        self._experts[layer] = experts
        return _as_tally(self._gates[layer], experts)

    def totals_in_engine(self, layer: int, logits: Tensor) -> Tally:
        """For an engine with graphs of its own, whose passes only show in their first gate."""
        totals = self.totals(layer, logits.shape[1])
        if self._counts_passes is None:
            self._counts_passes = layer
        if layer != self._counts_passes:
            return totals
        can_tell = logits.is_cuda and not torch.compiler.is_compiling()
        slot = self._slot(logits.shape[0], can_tell and torch.cuda.is_current_stream_capturing())
        return Tally(self._others[slot, :_INVALID], totals.picks, totals.invalid)

    def count_pass(self, status: Tensor, graphed: bool) -> None:
        """Once for each forward pass, with a status that tells which of its rows are padding."""
        ops.tally(_as_tally(self._others[self._slot(len(status), graphed)]), status)

    def count_samples(self, status: Tensor, live: Tensor | None = None) -> None:
        if live is not None:
            status = status.masked_fill(~live, Status.PADDED.value)
        ops.tally(_as_tally(self._others[_SAMPLER]), status)

    def read(self) -> dict[str, Any]:
        """The totals, as docs/observing.md lists them. Waits for the device."""
        others, gates = (totals.cpu() for totals in self._totals())
        layers = zip(gates[:, _PICKS:].tolist(), self._experts, strict=True)
        load = [picks[:experts] for picks, experts in layers if experts]
        return {"tokens_per_expert": load} | self._health(others, gates)

    def poll(self, wait: bool = False) -> None:
        """After a step: warns of repaired samples, and now and then logs a line of totals.

        Unless it may `wait`, it reports what a GPU has sent since an earlier call.
        """
        if self._in_flight:
            if not (wait or self._in_flight[1].query()):
                return
            (copies, arrival), self._in_flight = self._in_flight, None
            arrival.synchronize()
            self._report(copies)
        wanted = [self._others[:_UNGRAPHED]]
        if time.monotonic() - self._logged_at >= self.seconds_between_lines:
            self._logged_at = time.monotonic()
            wanted = self._totals() if self._logger.isEnabledFor(logging.INFO) else wanted
        if wait or self._others.is_cpu:
            self._report([totals.cpu() for totals in wanted])
        else:
            # torch makes such copies into pinned memory, so the host does not wait for them.
            copies = [totals.to("cpu", non_blocking=True) for totals in wanted]
            stream = torch.accelerator.current_stream(self._others.device)
            self._in_flight = copies, stream.record_event()

    def _slot(self, rows: int, graphed: bool) -> int:
        if graphed and rows in self._slots:  # A recording reads this entry alone, and none after.
            return self._slots[rows]
        if graphed and (free := _FIRST_BUCKET + len(self._slots)) < _SLOTS:
            self._slots[rows] = free
            return free
        return _UNGRAPHED

    def _totals(self) -> list[Tensor]:
        widest = max(self._experts, default=0)
        return [self._others, self._gates[:, : _PICKS + widest]]

    def _health(self, others: Tensor, gates: Tensor) -> dict[str, Any]:
        slots = sorted(self._slots.copy().items())  # A capture on another thread may add one.
        counts = others[: _FIRST_BUCKET + len(slots)].tolist()
        buckets = {rows: counts[slot] for rows, slot in slots if any(counts[slot])}
        passes = [sum(column) for column in zip(*counts[_UNGRAPHED:], strict=True)]
        rows, padding = sum(passes), passes[Status.PADDED]
        layers = gates[:, :_PICKS].tolist()
        if self._counts_passes is not None:
            layers[self._counts_passes] = passes
        seen = list(compress(layers, self._experts))
        return {
            "tokens": rows - padding,
            "empty_rows": counts[_SAMPLER][Status.EMPTY],
            "nonfinite_rows": counts[_SAMPLER][Status.NONFINITE],
            "gate_empty_rows": [row[Status.EMPTY] for row in seen],
            "gate_nonfinite_rows": [row[Status.NONFINITE] for row in seen],
            "invalid_ids": sum(row[_INVALID] for row in seen),
            "bucket_hits": {size: sum(row) // size for size, row in buckets.items()},
            "bucket_padding": {size: row[Status.PADDED] for size, row in buckets.items()},
            "padding_waste": padding / max(rows, 1),
        }

    def _report(self, copies: list[Tensor]) -> None:
        sampled = copies[0][_SAMPLER].tolist()
        counts = sampled[Status.EMPTY], sampled[Status.NONFINITE]
        if counts != self._warned_of and time.monotonic() - self._warned_at >= self._quiet_seconds:
            self._warned_at, self._warned_of = time.monotonic(), counts
            self._logger.warning(
                "moegraph: so far, %d rows of logits had nothing to choose from and gave token 0; "
                "%d more held NaN or +Inf",
                *counts,
            )
        if len(copies) > 1:
            self._logger.info("moegraph: %s", self._summary(*copies))

    def _summary(self, others: Tensor, gates: Tensor) -> str:
        stats = self._health(others, gates)
        parts = [f"{stats['tokens']} tokens so far, padding waste {stats['padding_waste']:.1%}"]
        if hits := stats["bucket_hits"]:
            parts.append("bucket hits " + " ".join(f"{size}:{n}" for size, n in hits.items()))
        # This runs on the engine's thread, so the experts are never walked in Python.
        picks, experts = gates[:, _PICKS:], self._experts
        if used := int(picks.count_nonzero()):
            layers = zip(picks.amax(1).tolist(), picks.sum(1).tolist(), experts, strict=True)
            peaks = [most * count / max(total, 1) for most, total, count in layers]
            layer = peaks.index(max(peaks))
            parts.append(
                f"busiest is expert {int(picks[layer].argmax())} of MoE layer "
                f"{sum(map(bool, experts[:layer]))} at {peaks[layer]:.1f}x an even share, "
                f"{sum(experts) - used} of {sum(experts)} unused"
            )
        return "; ".join([*parts, repairs(stats)])


def _as_tally(totals: Tensor, experts: int = 0) -> Tally:
    picks = totals[_PICKS : _PICKS + experts]
    return Tally(totals[:_INVALID], picks, totals[_INVALID:_PICKS])


def relative_load(tokens_per_expert: Sequence[int]) -> list[float]:
    """One layer's load, where 1 is an even share."""
    total = max(sum(tokens_per_expert), 1)
    return [tokens * len(tokens_per_expert) / total for tokens in tokens_per_expert]


def repairs(stats: dict[str, Any]) -> str:
    return (
        f"repaired rows: gate {sum(stats['gate_empty_rows'])} empty, "
        f"{sum(stats['gate_nonfinite_rows'])} non-finite, sampler {stats['empty_rows']} empty, "
        f"{stats['nonfinite_rows']} non-finite; {stats['invalid_ids']} invalid ids"
    )
