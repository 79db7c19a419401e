"""The engine behind `moegraph serve`, driven without HTTP, and the ways it refuses to start."""

import contextlib
import itertools
import logging
import queue
from unittest import mock

import pytest
import torch
import transformers
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.model_runner import ModelRunner

from moegraph import ops
from moegraph.engines.monitor import Monitor
from moegraph.engines.transformers.moe import experts, patch
from moegraph.engines.transformers.network import Network
from moegraph.engines.transformers.serve import runners
from moegraph.engines.transformers.serve.engine import Engine
from moegraph.engines.transformers.serve.forward import Forward
from moegraph.engines.transformers.serve.hooks import Unservable
from moegraph.engines.transformers.serve.job import Job
from moegraph.engines.transformers.serve.request import Request
from moegraph.tools import cli
from moegraph.tools.bench.servers import save_with_words
from serving_reference import POISON, answer, poisoned, prompt
from tiny_families import build_family
from tiny_models import build, stock_choices

SAMPLED = {"temperature": 1.2, "repetition_penalty": 1.5, "presence_penalty": 1.0}
SAMPLED |= {"frequency_penalty": 0.3}
# As in the server, none is used twice: a loop that runs ahead passes tokens on by these.
NUMBERS = itertools.count()
WHOLE_STEPS = {"use_cuda_graph": True, "use_async_batching": True}
# On our graphs, and on transformers' own with a loop that runs a step ahead.
loops = pytest.mark.parametrize(
    ("device", "loop"),
    [("cpu", {}), ("cuda", {}), ("cuda", WHOLE_STEPS)],
    ids=["cpu", "cuda", "cuda-whole-steps"],
    indirect=["device"],
)


@pytest.fixture(autouse=True)
def _keep_log_levels(caplog):
    """The command sets them for its process; caplog puts them back."""
    for name in ("moegraph", "transformers"):
        caplog.set_level(logging.WARNING, name)


@contextlib.contextmanager
def serving(model, num_blocks=256, **options):
    sizes = {"page_size": 4, "num_blocks": num_blocks, "max_batch_tokens": 4}
    sizes |= {"kv_padding_interval_size": 64} if options else {}
    engine = Engine(model, transformers.ContinuousBatchingConfig(**sizes, **options))
    try:
        yield engine
    finally:
        engine.stop()


def request_for(model, number, tokens, count, matcher=None, **settings):
    config = transformers.GenerationConfig(max_new_tokens=count, do_sample=bool(settings))
    names = {"seed", "frequency_penalty", "presence_penalty"} & settings.keys()
    job = Job(config, **{name: settings.pop(name) for name in names})
    vars(config).update(settings)
    return Request(model, number, tokens, job, matcher)


def serve(engine, requests, count):
    """Returns the tokens of each (prompt, settings), or its error."""
    sent = {}
    engine.step.on_tokens = lambda new: [sent[r.number].append(t.id) for r, t in new.items()]
    for tokens, settings in requests:
        sent[at := next(NUMBERS)] = []
        engine.add(request_for(engine._model, at, tokens, count, **settings))
    results = [engine.manager.get_result(timeout=120) for _ in requests]
    results.sort(key=lambda result: int(result.request_id))
    assert all(r.error or r.generated_tokens == sent[int(r.request_id)] for r in results)
    return [result.error or result.generated_tokens for result in results]


def states(engine):
    return {line.split()[0]: line.split(None, 1)[1] for line in engine.table().splitlines()[1:]}


def check_answers_beside_nan(model, **options):
    sound = [(prompt(13, 0), {}), (prompt(2, 1), SAMPLED | {"seed": 5}), (prompt(7, 2), {})]
    expected = [answer(model, tokens, 8, **settings) for tokens, settings in sound]
    with serving(model, **options) as engine:
        *answers, error = serve(engine, [*sound, ([4, POISON, 5], {})], 8)
        assert answers == expected
        assert "NaN" in error
        return states(engine), engine.stats()


@pytest.mark.parametrize(
    ("family", "attention", "overrides"),
    [
        ("granite", "eager", {}),
        ("mixtral", "sdpa", {"sliding_window": 4}),
        ("deepseek", "sdpa", {}),
    ],
)
def test_steps_replay_with_any_attention(device, family, attention, overrides):
    model = poisoned(family, device, **overrides)
    model.set_attn_implementation(attention)
    table, stats = check_answers_beside_nan(model)
    assert all(state.startswith("active") for state in table.values())
    assert table["graphs"].endswith(attention)
    assert stats["replays"] > stats["steps"]
    assert (stats["captures"], stats["eager_runs"]) == (2 * 3, 0), "all were captured ahead"


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("is_async", [False, True])
def test_transformers_own_graphs_stay_on_and_hold_our_routing(device, is_async):
    model = poisoned("qwen3", device)
    table, stats = check_answers_beside_nan(model, use_cuda_graph=True, use_async_batching=is_async)
    assert "transformers' own, of whole steps" in table["graphs"]
    assert ("asynchronous" in table["graphs"]) == is_async
    assert stats["padding_waste"] > 0
    picks = model.config.num_experts_per_tok * stats["tokens"]
    assert [sum(layer) for layer in stats["tokens_per_expert"]] == [picks] * 2


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("is_async", [False, True])
def test_transformers_own_graphs_hold_the_sampler(device, is_async, monkeypatch):
    model, sample, launches = poisoned("qwen3", device), ops.sample, []

    def noted(logits, **settings):
        launches.append("num_valid" in settings)
        return sample(logits, **settings)

    # They start before the third, so their history passes from one way to draw to the other.
    plain = [(prompt(6, seed), SAMPLED | {"seed": seed}) for seed in range(2)]
    processed = (prompt(2, 2), {"suppress_tokens": list(range(48))})
    expected = [answer(model, tokens, 6, **settings) for tokens, settings in plain]
    with serving(model, use_cuda_graph=True, use_async_batching=is_async) as engine:
        monkeypatch.setattr(ops, "sample", noted)
        *answers, suppressed = serve(engine, [*plain, processed], 6)
        assert answers == expected
        assert min(suppressed) >= 48
        assert not all(launches), "a logits processor draws behind the graph"

        for _ in range(2):  # A loop that runs ahead has two sets of graphs.
            serve(engine, plain[:1], 7)
        launches.clear()
        assert serve(engine, plain[1:], 6) == expected[1:]
        assert launches == [], "replays alone drew these tokens"


def test_layers_with_masks_of_their_own_and_attention_sinks(device):
    config = transformers.GptOssConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=16,
        head_dim=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=4,
        initializer_range=0.3,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    requests = [(prompt(11, 0), {}), (prompt(3, 1), {})]
    expected = [answer(model, tokens, 8) for tokens, _ in requests]
    with serving(model) as engine:
        assert serve(engine, requests, 8) == expected
        assert all(state.startswith("active") for state in states(engine).values())


@pytest.mark.parametrize(
    ("family", "name", "overrides"),
    [
        ("gemma4", "Gemma4ForCausalLM", {"num_kv_shared_layers": 0, "per_layer_config": {}}),
        ("minimax_m3_vl", "MiniMaxM3VLForCausalLM", {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_attention_that_is_a_mixer_to_generate_is_served_on_graphs(family, name, overrides):
    model = build_family(family, getattr(transformers, name), "cpu", **overrides)
    requests = [(prompt(11, 0), {}), (prompt(3, 1), {})]
    expected = [answer(model, tokens, 6) for tokens, _ in requests]
    with serving(model) as engine:
        assert serve(engine, requests, 6) == expected
        assert states(engine)["graphs"].startswith("active")


@pytest.mark.usefixtures("torch_products")
def test_the_table_says_where_the_experts_break(device, monkeypatch):
    model = poisoned("mixtral", device, intermediate_size=18, experts_implementation="eager")
    monkeypatch.setattr(experts, "BATCHED_BYTES_LIMIT", 4 * 3 * 18 * 32 * 4)  # four picks
    table, _ = check_answers_beside_nan(model)
    assert table["graphs"].endswith("; the experts break past 2 rows")


def keep_busy(device):
    """Queues work on the current stream, so that what follows it there is late."""
    scratch = torch.ones(1 << 20, device=device)
    for _ in range(20):
        scratch.neg_()


def test_a_step_waits_for_its_batch_and_the_loop_for_its_tokens(device, monkeypatch):
    model, tokens = poisoned("qwen3", device), prompt(5, 0)
    expected = answer(model, tokens, 6)
    with serving(model) as engine:
        exchange = engine.manager.batch_processor.inputs_and_outputs
        batch_of = exchange.get_model_kwargs

        def late_batch(**options):
            batch = batch_of(**options)
            ids = batch["input_ids"].clone()
            batch["input_ids"].fill_(POISON).tolist()
            keep_busy(device)
            batch["input_ids"].copy_(ids)
            return batch

        monkeypatch.setattr(exchange, "get_model_kwargs", late_batch)
        monkeypatch.setattr(exchange, "retrieve_device_outputs", lambda: None)  # the loop's wait
        assert serve(engine, [(tokens, {})], 6) == [expected]


def test_a_model_that_cannot_be_captured_is_served_without_graphs_and_told_so(device):
    model = poisoned("qwen3", device)
    model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    table, stats = check_answers_beside_nan(model)
    assert table["graphs"].split(None, 1) == ["inactive", "a forward hook at model.norm"]
    assert table["sampler"].startswith("active")
    assert stats["replays"] == 0


def test_patched_experts_are_served_and_so_is_a_later_edit(device, monkeypatch, caplog):
    model, tokens = build("qwen3", device), prompt(5, 0)
    kind = type(model.model.layers[0].mlp.experts)
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, ids, w: own(self, x, ids, w * (ids % 2)))
    expected = answer(model, tokens, 4)
    with model.model.norm.register_forward_hook(lambda module, args, output: -output):
        negated = answer(model, tokens, 4)
    with serving(model) as engine:
        assert serve(engine, [(tokens, {})], 4) == [expected]
        assert states(engine)["graphs"].endswith("the routers or experts break in every step")
        model.model.norm.register_forward_hook(lambda module, args, output: -output)
        assert serve(engine, [(tokens, {})], 4) == [negated] != [expected]
    assert "own forward from now on: a change of the model" in caplog.text


def test_graphs_that_give_other_logits_are_not_used(monkeypatch):
    logits = Network.logits
    monkeypatch.setattr(Network, "logits", lambda *args: logits(*args).roll(1, 1))
    table, _ = check_answers_beside_nan(poisoned("qwen3"))
    assert table["graphs"].endswith("their logits differ from the model's own")


def test_graphs_that_fail_on_the_trial_requests_are_not_used(monkeypatch):
    monkeypatch.setattr(Forward, "_hidden", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    table, _ = check_answers_beside_nan(poisoned("qwen3"))
    assert table["graphs"].endswith("OutOfMemoryError: full")


@pytest.mark.parametrize("place", [(Network, "hidden"), (Forward, "_hidden")])
def test_a_bug_in_our_step_stops_the_start(place, monkeypatch):
    monkeypatch.setattr(*place, lambda *_: {}["bug"])
    with pytest.raises(KeyError, match="bug"), serving(build("qwen3", "cpu")):
        pass


def test_routers_are_probed_once(monkeypatch):
    probed, probe = [], patch.disagreement
    monkeypatch.setattr(patch, "disagreement", lambda *args: probed.append(args) or probe(*args))
    with serving(model := build("mixtral", "cpu")):
        assert len(probed) == len(model.model.layers)


@loops
def test_eviction_changes_no_answer_and_no_request_outgrows_the_cache(device, loop, monkeypatch):
    # The penalties' history has to grow as well.
    monkeypatch.setattr("moegraph.engines.transformers.serve.sampler._FIRST_HISTORY_ROWS", 1)
    monkeypatch.setattr("moegraph.engines.transformers.serve.sampler._STATIC_HISTORY_ROWS", 2)
    model = poisoned("qwen3", device)
    requests = [(prompt(3, seed), SAMPLED | {"seed": seed}) for seed in range(4)]
    expected = [answer(model, tokens, 20, **settings) for tokens, settings in requests]
    with serving(model, num_blocks=12, **loop) as engine:
        scheduler = engine.manager.batch_processor.scheduler
        queued, enqueue = [], scheduler.add_waiting_request
        monkeypatch.setattr(
            scheduler, "add_waiting_request", lambda state: (queued.append(state), enqueue(state))
        )
        assert serve(engine, requests, 20) == expected
        assert len(queued) > len(requests), "none was evicted"
        assert len(serve(engine, requests[:1], 1000)[0]) == 48 - 2 - 3


@loops
def test_a_request_with_no_token_left_or_a_failing_processor_fails_alone(device, loop, monkeypatch):
    def fails_later(self, tokens, scores):
        if tokens.shape[1] > 4:
            raise RuntimeError('a "quoted" fault')
        return scores

    monkeypatch.setattr(transformers.NoRepeatNGramLogitsProcessor, "__call__", fails_later)
    model = poisoned("qwen3", device)
    expected = answer(model, prompt(3, 0), 6)
    settings = [{"suppress_tokens": list(range(96))}, {"no_repeat_ngram_size": 2}, {}]
    with serving(model, **loop) as engine:
        empty, failed, tokens = serve(engine, [(prompt(3, 0), one) for one in settings], 6)
        assert "no token to choose" in empty
        assert failed == 'RuntimeError: a "quoted" fault'
        assert tokens == expected
        assert engine.stats()["failed_requests"] == 2
        assert engine.stats()["empty_rows"] == (2 if loop else 1), "a step ahead draws again"


def test_a_model_that_cannot_be_batched_is_served_in_turn(caplog):
    model = build_family("qwen3_next", transformers.Qwen3NextForCausalLM, "cpu")
    tokens, sent = prompt(4, 0), queue.Queue()
    expected = answer(model, tokens, 6, seed=3, **SAMPLED)
    runner = runners.choose(model, None, lambda *message: sent.put(message), None, None)
    assert "one request at a time, because" in caplog.text
    runner.generate(
        7, {"input_ids": tokens}, request_for(model, 7, tokens, 6, seed=3, **SAMPLED).job, True
    )
    messages = [sent.get(timeout=120) for _ in range(8)]
    assert [token.id for _, (token,), _ in messages[1:-1]] == expected
    assert messages[-1] == ([], [], [(7, None)])


def test_a_loop_that_passes_our_step_by_stops_the_start(monkeypatch):
    def own_step(self, model):
        ModelRunner.compute_batch(
            self.model_runner, model, self.inputs_and_outputs.get_model_kwargs()
        )

    monkeypatch.setattr(ContinuousBatchProcessor, "_generation_step", torch.no_grad()(own_step))
    with pytest.raises(Unservable, match="does not call"), serving(build("qwen3", "cpu")):
        pass


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(["serve", *arguments])
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_a_transformers_whose_hooks_differ_stops_the_start(capsys, monkeypatch):
    monkeypatch.setattr(ModelRunner, "compute_batch", lambda self, batch: None)
    message = refusal(capsys, "any")
    assert f"does not fit transformers {transformers.__version__}; supported is" in message
    assert "compute_batch takes (self, batch)" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the model"),
        (["any", "--dtype", "wide"], "Unsupported dtype: 'wide'"),
        (["any", "--no-such-option"], "No such option"),
    ],
)
def test_options_that_cannot_be_served_stop_the_start(
    capsys, arguments, message, tmp_path, monkeypatch
):
    save_with_words(build("mixtral", "cpu"), tmp_path / "any")
    monkeypatch.chdir(tmp_path)
    assert message in refusal(capsys, *arguments)


@pytest.mark.parametrize("graphed", [True, False])
def test_the_load_is_that_of_the_requests_alone(device, graphed, caplog, monkeypatch):
    model, tokens = build("mixtral", device), prompt(7, 0)
    if not graphed:
        model.model.norm.register_forward_hook(lambda *_: None)
    fed = torch.tensor([tokens + answer(model, tokens, 2)], device=device)
    choices = stock_choices(model, fed, torch.ones_like(fed))[0].unbind(1)
    with serving(model) as engine:
        assert engine.stats()["tokens"] == 0
        caplog.set_level(logging.INFO, "moegraph")
        monkeypatch.setattr(Monitor, "seconds_between_lines", 0)
        serve(engine, [(tokens, {})], 3)
        stats = engine.stats()
    assert stats["tokens_per_expert"] == [
        c.flatten().bincount(minlength=8).tolist() for c in choices
    ]
    assert stats["bucket_hits"] == ({1: 2, 4: 2} if graphed else {})
    assert stats["padding_waste"] == (0.1 if graphed else 0)
    assert "moegraph: 7 tokens so far" in caplog.text
