"""Health and load: the monitor that all adapters share, and `handle.stats()`."""

import json
import logging

import pytest
import torch
import transformers

import moegraph
from moegraph.engines.monitor import Monitor
from tiny_families import build_family
from tiny_models import build, greedy, prompts, stock_choices


def settle(monitor, device):
    """A GPU's totals are sent at one poll, and reported at a later one."""
    monitor.poll()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        monitor.poll()
        torch.cuda.synchronize(device)


@pytest.mark.parametrize(("quiet_seconds", "warnings"), [(0, 2), (3600, 1)])
def test_repaired_samples_are_all_counted_and_warnings_limited(
    device, caplog, quiet_seconds, warnings
):
    logits = torch.zeros(4, 8, device=device)
    healthy = moegraph.sample(logits).status
    logits[0], logits[1], logits[2, 3] = -torch.inf, torch.nan, torch.inf
    broken = moegraph.sample(logits).status
    monitor = Monitor(0, device, logging.getLogger("engine"), quiet_seconds)
    for status in (healthy, broken, healthy, broken, healthy):
        monitor.count_samples(status)
        settle(monitor, device)
    assert (monitor.read()["empty_rows"], monitor.read()["nonfinite_rows"]) == (4, 2)
    assert [record.args for record in caplog.records] == [(2, 1), (4, 2)][:warnings]


def test_the_log_has_a_line_when_it_is_due_and_nothing_of_the_warm_up(device, caplog):
    monitor = Monitor(2, device, logging.getLogger("engine"))
    status = torch.tensor([0, 2, 3, 1], dtype=torch.uint8, device=device)
    ids = torch.tensor([[1], [1], [7], [0]], device=device)
    caplog.set_level(logging.INFO, "engine")
    for seconds in (3600, 0):
        assert not caplog.messages
        monitor.reset()
        monitor.seconds_between_lines = seconds
        monitor.count_pass(status, graphed=True)
        monitor.count_pass(status[:1], graphed=False)
        moegraph.tally(monitor.totals(0, 2), status[:2], ids[1::2])
        moegraph.tally(monitor.totals(1, 4), status, ids)
        settle(monitor, device)
    assert caplog.messages == [
        "moegraph: 4 tokens so far, padding waste 20.0%; bucket hits 4:1; busiest is expert 1 of "
        "MoE layer 1 at 4.0x an even share, 3 of 6 unused; repaired rows: gate 1 empty, "
        "2 non-finite, sampler 0 empty, 0 non-finite; 1 invalid ids"
    ]


def test_an_engines_first_gate_counts_the_passes_and_keeps_its_repairs(device, caplog):
    monitor = Monitor(3, device, logging.getLogger("engine"))
    logits = torch.eye(4, device=device)
    logits[0], logits[1, 1] = torch.nan, torch.inf
    layers = {1: logits, 2: logits[[1, 1, 1, 1], :2]}  # Layer 0 is not on our gate.

    def forward():
        for layer, given in layers.items():
            moegraph.gate(given, 1, num_valid=3, totals=monitor.totals_in_engine(layer, given))

    forward()
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            forward()
        graph.replay()
    else:
        forward()
    stats = monitor.read()
    assert (stats["tokens"], stats["tokens_per_expert"]) == (6, [[2, 2, 2, 0], [0, 6]])
    assert (stats["gate_empty_rows"], stats["gate_nonfinite_rows"]) == ([2, 0], [2, 6])
    assert stats["bucket_hits"] == stats["bucket_padding"] == ({4: 1} if logits.is_cuda else {})

    caplog.set_level(logging.INFO, "engine")
    monitor.seconds_between_lines = 0
    monitor.poll(wait=True)
    assert "expert 1 of MoE layer 1 at 2.0x an even share, 2 of 6 unused" in caplog.text


def test_a_lone_request_is_counted_in_the_gates_launch(device, monkeypatch):
    model, batch = build("qwen3", device), prompts(device, 1)
    sequences = greedy(model, batch, 5)[:, :-1]
    choices = stock_choices(model, sequences, torch.ones_like(sequences).bool())[0]
    expected = [layer.flatten().bincount(minlength=8).tolist() for layer in choices.unbind(1)]

    def tally(totals, status, ids=None):
        assert ids is None
        moegraph.tally(totals, status)

    monkeypatch.setattr(moegraph.ops, "tally", tally)
    handle = moegraph.enable(model)
    greedy(model, batch, 5)
    assert handle.stats()["replays"] > 0
    assert (handle.stats()["tokens"], handle.stats()["tokens_per_expert"]) == (5, expected)


def test_an_engine_may_compile_the_counting():
    monitor = Monitor(2, "cpu", logging.getLogger("engine"))

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def layers(logits):
        for layer in range(2):
            moegraph.gate(logits, 1, num_valid=2, totals=monitor.totals_in_engine(layer, logits))

    for _ in range(2):
        layers(torch.eye(3))
    stats = monitor.read()
    assert (stats["tokens"], stats["tokens_per_expert"]) == (4, [[2, 2, 0]] * 2)


@pytest.mark.parametrize("family", ["qwen3", "deepseek"])
def test_stats_count_each_real_token_once(device, family):
    model, batch = build(family, device), prompts(device, 7, 2, 4)
    end = greedy(model, batch)[1, 8].item()
    sequences = greedy(model, batch, 6, eos_token_id=end)
    unfinished = (sequences[:, 7:-1] == end).cumsum(1) == 0
    assert not unfinished.all()
    live = torch.cat([batch["attention_mask"].bool(), unfinished], dim=1)
    choices = stock_choices(model, sequences[:, :-1], live)[live]
    expected = [layer.flatten().bincount(minlength=8).tolist() for layer in choices.unbind(1)]

    handle = moegraph.enable(model, buckets=(4, 32))
    assert (handle.stats()["tokens"], handle.stats()["tokens_per_expert"]) == (0, [])
    greedy(model, batch, 6, eos_token_id=end)
    stats, tokens, steps = handle.stats(), int(live.sum()), unfinished.shape[1]
    assert stats["tokens_per_expert"] == expected
    assert stats["tokens"] == tokens
    assert stats["bucket_hits"] == {4: steps, 32: 1}
    assert stats["bucket_padding"] == {4: 4 * steps - (tokens - 13), 32: 32 - 13}
    assert stats["padding_waste"] == pytest.approx(1 - tokens / (32 + 4 * steps))
    json.dumps(stats)

    # New weights mean new graphs, and another probe of the routers.
    model.lm_head.weight.data = model.lm_head.weight.data.clone()
    greedy(model, batch, 6, eos_token_id=end)
    assert handle.stats()["captures"] == 2 * stats["captures"]
    assert handle.stats()["tokens_per_expert"] == [[2 * n for n in row] for row in expected]


def test_a_gate_s_repairs_are_told_by_layer_and_cause(device):
    model = build("mixtral", device)
    handle = moegraph.enable(model, buckets=(2, 4))
    weight = model.model.layers[1].mlp.gate.weight.data
    for broken in (weight[3], weight):
        broken.fill_(torch.nan)
        greedy(model, prompts(device, 5, 3), 2)
    stats = handle.stats()
    assert (stats["gate_nonfinite_rows"], stats["gate_empty_rows"]) == ([0, 10], [0, 10])
    assert (stats["tokens"], stats["bucket_hits"]) == (20, {2: 2})


def test_a_router_that_stays_is_counted_with_its_invalid_ids(device, monkeypatch):
    model = build_family("phimoe", transformers.PhimoeForCausalLM, device)
    router = next(type(m) for m in model.modules() if type(m).__name__ == "PhimoeTopKRouter")
    forward = router.forward

    def second_pick_is_wild(self, hidden_states):
        logits, weights, ids = forward(self, hidden_states)
        return logits, weights, torch.cat([ids[:, :1], ids[:, 1:] + 100], dim=1)

    monkeypatch.setattr(router, "forward", second_pick_is_wild)
    with pytest.warns(match="keeps its router"):
        handle = moegraph.enable(model)
    greedy(model, prompts(device, 5, 2), 3)
    stats = handle.stats()
    assert [sum(layer) for layer in stats["tokens_per_expert"]] == [11, 11]
    assert stats["invalid_ids"] == 22
