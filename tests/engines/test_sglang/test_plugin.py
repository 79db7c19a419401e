"""The entry point and the flag. test_server.py follows the flag into SGLang's own workers."""

import importlib
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from sglang.srt.layers import sampler
from sglang.srt.layers.moe import topk
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec
from sglang.srt.server_args import prepare_server_args

import moegraph.engines.sglang
import workers
from batches import batch_for, run
from moe_layers import SHAPES
from moegraph.engines.monitor import Monitor
from moegraph.engines.sglang import worker
from moegraph.engines.sglang.alignment import Aligner
from moegraph.engines.sglang.padding import LiveRows
from moegraph_plugins.sglang import SWITCH, register
from routers import forward_pass, router_for, select


@pytest.fixture(autouse=True)
def _switch(monkeypatch):
    monkeypatch.setenv(SWITCH, "0")


def test_nothing_changes_without_the_flag(tmp_path):
    server_args = prepare_server_args(workers.ARGUMENTS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(workers.describe, server_args, tmp_path).result() == {
            "modules": ["moegraph_plugins", "moegraph_plugins.sglang"],
            "wrapped": [],
            "sampler": "sglang.srt.layers.sampler",
            "counts live rows": False,
        }


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_flag_goes_into_the_environment(tmp_path, in_a_file):
    config = tmp_path / "config.yaml"
    config.write_text("enable-moegraph: true\n")
    flag = ["--config", str(config)] if in_a_file else ["--enable-moegraph"]
    prepare_server_args([*workers.ARGUMENTS, *flag])
    assert os.environ[SWITCH] == "1"


def test_workers_that_would_not_notice_the_flag_are_refused():
    with pytest.raises(SystemExit, match="--use-ray"):
        prepare_server_args([*workers.ARGUMENTS, "--enable-moegraph", "--use-ray"])
    assert os.environ[SWITCH] == "0"


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv(SWITCH, "yes")
    with pytest.raises(SystemExit, match="is 'yes'; expected 0 or 1"):
        register()


def test_a_version_that_does_not_fit_names_those_that_do(monkeypatch):
    monkeypatch.setattr(topk, "select_experts", lambda hidden_states, novelty: None)
    with pytest.raises(RuntimeError, match=r"supported is SGLang 1\.0.*novelty"):
        importlib.reload(moegraph.engines.sglang)


def test_a_hook_that_cannot_be_applied_stops_the_process(monkeypatch):
    """SGLang would log an Exception and go on."""
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setattr(worker, "install", worker.install.__wrapped__)
    monkeypatch.delattr(topk, "select_experts")
    with pytest.raises(SystemExit, match=r"--enable-moegraph: .*select_experts"):
        register()


def test_the_flag_wraps_what_it_replaces():
    assert len(workers.wrapped()) == 6


def test_another_device_is_refused():
    runner = ModelRunner.__new__(ModelRunner)
    runner.device = "xpu"
    with pytest.raises(RuntimeError, match="runs on xpu"):
        runner.initialize()


def test_the_table_says_what_stays_sglangs(caplog):
    """With graphs, which no server on a CPU reaches."""
    shape = SHAPES["Qwen3-MoE"]
    routers = [
        router_for(shape),
        router_for(shape),
        router_for(shape, output_format=topk.TopKOutputFormat.BYPASSED),
        router_for(shape, custom_routing_function=topk.fused_topk_torch_native),
        router_for(SHAPES["MiniMax-M2"]),
    ]
    runner = ModelRunner.__new__(ModelRunner)
    runner.model, runner.is_draft_worker = torch.nn.ModuleList(routers), False
    runner.prefill_cuda_graph_runner = runner.eager_runner = object()
    runner.decode_cuda_graph_runner, runner.device = object(), "cpu"

    def capture(runner):
        for router in routers[1:4]:
            select(router, shape.logits(2))
        for bias in (None, torch.zeros(2, 256)):
            select(routers[4], torch.randn(2, 256), dynamic_expert_bias=bias)

    caplog.set_level(logging.INFO)
    with get_exec().deterministic.override(rl_on_policy_target="fsdp"):
        runner.sampler = sampler.create_sampler()
        worker._Report(LiveRows(), Aligner())(capture, runner)
    gate, alignment, sampling, graphs = caplog.messages[-1].splitlines()[1:]
    assert gate.startswith("  gate       active    1 of 5 layers did not call select_experts")
    assert "1 of 5 layers stay SGLang's: the expert backend routes inside" in gate
    assert "1 of 5 layers stay SGLang's: the model has a routing function" in gate
    assert "), but stay SGLang's in batches where each token has a bias of its own" in gate
    assert alignment.startswith("  alignment  inactive  no expert backend called")
    assert sampling.startswith("  sampler    inactive  --rl-on-policy-target")
    assert graphs == "  graphs     active    SGLang's own (decode)"


def test_the_log_has_the_load_without_padding_or_the_capture(caplog, monkeypatch):
    shape = SHAPES["DeepSeek-V3"]
    routers = [router_for(shape), router_for(shape, shared=1)]
    runner = ModelRunner.__new__(ModelRunner)
    runner.model, runner.is_draft_worker, runner.device = torch.nn.ModuleList(routers), False, "cpu"
    runner.prefill_cuda_graph_runner = runner.decode_cuda_graph_runner = runner.eager_runner = None
    runner.sampler = sampler.create_sampler()

    def forward(_):
        with forward_pass(3):
            return [select(router, shape.logits(4))[1][:3, : shape.k] for router in routers]

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(Monitor, "seconds_between_lines", 0)
    worker._Report(LiveRows(), Aligner())(forward, runner)
    expected = [ids.flatten().bincount(minlength=shape.experts).tolist() for ids in forward(runner)]
    run(runner.sampler, torch.randn(1, 10), batch_for([{"temperature": 0}]))
    assert runner.sampler.monitor.read()["tokens_per_expert"] == expected
    assert "moegraph: 3 tokens so far, padding waste 25.0%; busiest is expert" in caplog.text
