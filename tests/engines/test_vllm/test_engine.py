"""Whole engines, on the worker of interpreted_worker.py."""

import asyncio
import json
import math
import os
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from vllm import SamplingParams, _custom_ops
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.worker_base import WorkerBase

import interpreted_worker
import moegraph_plugins.vllm
from generation import MASKS, ON, generate, worker_of
from launches import launches
from moegraph.engines.monitor import Monitor
from moegraph.engines.vllm.gate import Gate, gate_for
from moegraph.tools import cli

SPAWNED = {"distributed_executor_backend": "mp"}
PROMPTS = ["one two one two one", "a"]
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def greedy_tokens(checkpoint):
    """What transformers generates."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompts = [torch.tensor([tokenizer.encode(prompt)]) for prompt in PROMPTS]
    return [model.generate(ids, max_new_tokens=4)[0, -4:].tolist() for ids in prompts]


def test_spawned_workers_generate_the_same_with_the_flag_off_and_on(start, greedy_tokens, capfd):
    stock = start(**SPAWNED)
    [(pid, modules, native)] = stock.collective_rpc("traces_of_moegraph")
    assert pid != os.getpid()
    assert (modules, native) == ({"moegraph_plugins"}, False)
    expected = generate(stock, PROMPTS, GREEDY)
    assert "moegraph in vLLM" not in capfd.readouterr().out

    engine = start(**SPAWNED, **ON)
    [(_, modules, native)] = engine.collective_rpc("traces_of_moegraph")
    assert (modules, native) == ({"moegraph", "moegraph_plugins"}, True)
    output = capfd.readouterr().out
    assert output.count("moegraph in vLLM") == 1
    assert "gate       active    2 of 2 layers (padded rows follow row 0)" in output
    assert "alignment  active" in output
    assert "sampler    active" in output and "  drafts  " not in output
    assert "graphs     inactive  vLLM captures no CUDA graphs" in output

    actual = generate(engine, PROMPTS, GREEDY)
    assert [x.token_ids for x in actual] == [x.token_ids for x in expected] == greedy_tokens
    assert [x.cumulative_logprob for x in actual] == pytest.approx(
        [x.cumulative_logprob for x in expected], abs=1e-4
    )


def test_without_the_flag_no_hook_is_replaced(start):
    align = _custom_ops.moe_align_block_size
    engine = start(additional_config={"moegraph": False}, **MASKS)
    settings = [{"top_k": 256, "top_p": 0.9}, {"top_k": 50, "top_p": 0.9, "seed": 1}]
    generate(engine, ["a", "a"], [SamplingParams(max_tokens=1, **each) for each in settings])
    worker = worker_of(engine)
    router = worker.get_model().model.layers[0].mlp.experts.router
    assert _custom_ops.moe_align_block_size is align
    assert type(worker.model_runner.sampler) is Sampler
    processor = engine.llm_engine.input_processor
    for owner, hook in ((router, "_compute_routing"), (processor, "process_inputs")):
        assert getattr(owner, hook).__func__ is getattr(type(owner), hook)

    construct = WorkerBase.__init__
    moegraph_plugins.vllm.register()
    assert WorkerBase.__init__ is construct


def test_a_mixed_batch_keeps_seeds_grammars_and_the_other_requests(start, greedy_tokens, log):
    engine = start(**ON)
    seeded = SamplingParams(temperature=1.5, top_k=20, seed=3, max_tokens=4, ignore_eos=True)
    grammar = StructuredOutputsParams(choice=["yes", "not"])
    choice = SamplingParams(structured_outputs=grammar, max_tokens=3)
    nothing = SamplingParams(max_tokens=1, allowed_token_ids=[64], bad_words=["a"])
    assert engine.get_tokenizer().encode("a") == [64]

    [alone] = generate(engine, ["a"], seeded)
    mixed = generate(engine, ["a"] * 4, [nothing, GREEDY, choice, seeded])
    assert mixed[0].token_ids == [0]
    assert "1 rows of logits had nothing to choose from" in log.text
    assert mixed[1].token_ids == greedy_tokens[1]
    assert mixed[2].text in ("yes", "not")
    assert mixed[3].token_ids == alone.token_ids != greedy_tokens[1]


def test_sampling_masks_need_no_top_k(start):
    engine = start(**ON, **MASKS)
    nucleus = SamplingParams(top_p=0.3, seed=1, max_tokens=3, ignore_eos=True, logprobs=20)
    [output] = generate(engine, ["a"], nucleus)
    assert nucleus.top_k == 0 and len(output.sampling_mask.token_ids) == 3
    for kept, logprobs in zip(output.sampling_mask.token_ids, output.logprobs, strict=True):
        masses = {token: math.exp(entry.logprob) for token, entry in logprobs.items()}
        assert kept == sorted(token for token, mass in masses.items() if mass > 1e-9)
        assert sum(masses.values()) == pytest.approx(1)

    # As the server admits it.
    admitted = engine.llm_engine.input_processor.process_inputs_async(
        "0", {"type": "token", "prompt_token_ids": [1]}, nucleus, ("generate",)
    )
    assert asyncio.run(admitted).params.top_p == 0.3
    for refused in ({}, {"temperature": 0, "top_k": 5}):
        with pytest.raises(ValueError, match="sampling distribution replay requires"):
            generate(engine, ["a"], SamplingParams(**refused))


def test_no_request_waits_for_one_of_the_adapters_kernels_to_compile(start):
    with launches() as launched:
        start(**ON)
    assert {"_gather", "_list_biases", "_lay_out"} <= set(launched)


def test_the_log_has_the_load_without_the_warm_up(start, log, monkeypatch):
    monkeypatch.setattr(Monitor, "seconds_between_lines", 0)
    engine = start(**ON)
    assert "tokens so far" not in log.text
    generate(engine, PROMPTS[:1], GREEDY)
    tokens = len(engine.get_tokenizer().encode(PROMPTS[0])) + GREEDY.max_tokens - 1
    assert f"moegraph: {tokens} tokens so far, padding waste 0.0%; busiest is expert" in log.text
    load = worker_of(engine).model_runner.sampler.monitor.read()["tokens_per_expert"]
    k = engine.model_config.hf_config.num_experts_per_tok
    assert [sum(layer) for layer in load] == [k * tokens] * 2


def test_speculative_decoding_gives_the_same_tokens(start, greedy_tokens, log, checkpoint):
    drafts = {"method": "draft_model", "model": checkpoint, "num_speculative_tokens": 2}
    engine = start(**ON, speculative_config=drafts, disable_log_stats=False)
    assert [x.token_ids for x in generate(engine, PROMPTS, GREEDY)] == greedy_tokens
    metrics = {metric.name: metric for metric in engine.get_metrics()}
    assert metrics["vllm:spec_decode_num_accepted_tokens"].value > 0
    assert "drafts     active    accepted where they equal the sampler's own draw\n" in log.text


def test_the_table_follows_the_routers_padding_and_the_graphs(start, log, monkeypatch):
    monkeypatch.setattr(CPURouter, "masks_padding", True)  # as the GPU's routers do
    worker = worker_of(start(**ON))
    assert "gate       active    2 of 2 layers (padded rows get -1)" in log.text
    assert "fused with a scatter index or with DeepEP's ids stays vLLM's" in log.text

    monkeypatch.setattr(worker.compilation_config, "cudagraph_mode", CUDAGraphMode.PIECEWISE)
    worker.compile_or_warm_up_model()
    assert "graphs     active    vLLM's own (PIECEWISE)" in log.text


def test_a_backend_that_routes_by_itself_is_reported(start, log, monkeypatch, greedy_tokens):
    monkeypatch.setattr(MoERunner, "is_monolithic", True)
    engine = start(**ON)
    assert generate(engine, PROMPTS[1:], GREEDY)[0].token_ids == greedy_tokens[1]
    assert "gate       inactive  2 of 2 layers stay vLLM's: the expert backend routes" in log.text

    # Under data parallelism vLLM calls the router all the same, if the kernel takes its routes.
    layer = worker_of(engine).get_model().model.layers[0].mlp.experts
    parallel = replace(layer.moe_config.moe_parallel_config, dp_size=2)
    monkeypatch.setattr(layer.moe_config, "moe_parallel_config", parallel)
    with pytest.raises(ValueError, match="inside its own kernel"):
        gate_for(layer)
    monkeypatch.setattr(type(layer.routed_experts), "supports_precomputed_routing", True)
    assert isinstance(gate_for(layer), Gate)


def test_hooks_that_the_warm_up_does_not_reach_are_reported(start, log, monkeypatch):
    monkeypatch.setattr(MoERunner, "forward", lambda self, hidden_states, **_: hidden_states)
    start(**ON)
    assert "gate       inactive  2 of 2 layers did not call their router" in log.text
    assert "alignment  inactive  no expert backend called" in log.text


def test_a_flag_that_is_no_boolean_stops_the_start(start):
    with pytest.raises(ValueError, match="moegraph is 'yes'; expected true or false"):
        start(additional_config={"moegraph": "yes"})


def test_a_hook_that_does_not_fit_stops_the_start(start, monkeypatch):
    monkeypatch.setattr(_custom_ops, "moe_align_block_size", lambda topk_ids, something_new: None)
    for name in ("moegraph.engines.vllm", "moegraph.engines.vllm.worker"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(RuntimeError, match=r"supported is vLLM 0\.36.*something_new"):
        start(**ON)


def test_the_compare_command(checkpoint, capsys):
    arguments = []
    for name, value in interpreted_worker.OPTIONS.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        arguments.append(f"--{name}" if value is True else f"--{name}={text}")
    sizes = ["--requests", "2", "--new-tokens", "2"]
    assert cli.main(["compare", "vllm", checkpoint, *sizes, "--server-args", *arguments]) == 0
    output = capsys.readouterr().out
    assert "  gate       active    2 of 2 layers" in output
    assert "mixed and seeded" in output
    assert "Greedy tokens agree for 4 of 4 prompts" in output
