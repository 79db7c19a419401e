"""The benchmark's suites at tiny sizes, their checks against wrong answers, and the command."""

import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import moegraph
from moegraph.tools.bench import (
    decoding,
    drafting,
    experts,
    generation,
    logits,
    machine,
    replay,
    routing,
    sampling,
)
from moegraph.tools.bench.cases import OURS, Case, Setup, Wrong
from moegraph.tools.bench.filters import Filters, check_distribution, check_tokens
from moegraph.tools.bench.harness import measure
from moegraph.tools.bench.peers import llama_cpp, pytorch
from moegraph.tools.bench.routers import check_gate, check_route
from moegraph.tools.bench.timing import Stopwatch, record_cuda_graph
from moegraph.tools.cli import main
from tiny_models import build, word_tokenizer

FLOOR = machine.Floor(1e9, 1e-6)
TOP_K_P, TOP_P = sampling.FILTERS.values()


@pytest.fixture
def setup(device):
    return Setup(device, torch.float32)


def assert_all_right(make_trial, *names):
    stopwatch = Stopwatch(rounds=3, round_seconds=0)
    outcome = measure(Case("tiny", make_trial), stopwatch, FLOOR, lambda name: name in names)
    found = {side.name: side.reason or side.status for side in outcome.sides}
    assert found == dict.fromkeys([OURS, *names], "ok")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_router_passes_on_both_sides(device, dtype):
    for model in routing.ROUTERS:
        assert_all_right(
            partial(routing.trial, Setup(device, dtype), "route", model, 33), "PyTorch"
        )


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_gpus_targets_come_again_with_cold_caches(setup, monkeypatch):
    cases = {case.name: case for suite in (routing, sampling) for case in suite.cases(setup)}
    cold = {name.removesuffix(" cold") for name in cases if name.endswith(" cold")}
    assert cold == {name for name, case in cases.items() if case.targets}

    small = SimpleNamespace(L2_cache_size=1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: small)
    trial = cases["route softmax 256/8 T=1 cold"].build()
    assert trial.evict.__self__.nbytes == 4096
    run = trial.sides[0].prepare()
    replay = record_cuda_graph(lambda: (trial.evict(), run(trial.inputs[0]))[1])
    trial.check(trial.inputs[0], replay())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 7}, "wrong shape"),
        ({"top_groups": 8}, "misses one of its best"),
        ({"groups": 4, "top_groups": 2}, "misses one of its best"),
        ({"scale": 2.4}, "weights are off"),
    ],
)
def test_a_gate_with_another_formula_is_wrong(setup, change, message):
    router, inputs = routing.problem(setup, "deepseek-v3 256/8", 33)
    with pytest.raises(Wrong, match=message):
        check_gate(router, inputs[0], pytorch.gate(replace(router, **change))(inputs[0]))


def test_a_broken_alignment_is_wrong(setup):
    router, (x, *_) = routing.problem(setup, "mixtral 8/2", 8)
    gating, right = routing.our_route(router)(x)
    for alignment, message in [
        (right._replace(total=right.total - router.block_size), "lost or repeated"),
        (right._replace(block_experts=right.block_experts + 1), "another expert's block"),
        (torch.arange(16, device=x.device), "not sorted"),
    ]:
        with pytest.raises(Wrong, match=message):
            check_route(router, x, (gating, alignment))


@pytest.mark.parametrize("filters", [TOP_K_P, TOP_P])
def test_the_samplers_pass(setup, filters):
    for kind in ("peaked", "flat"):
        trial = partial(sampling.trial, setup, filters, kind, 500, 3)
        assert_all_right(trial, "PyTorch", "transformers")


def test_verify_passes_and_other_verdicts_do_not(setup):
    make_trial = partial(sampling.verify_trial, setup, TOP_K_P, 500, 3)
    assert_all_right(make_trial, sampling.SAMPLE)
    trial = make_trial()
    result = trial.sides[0].prepare()(trial.inputs[0])
    assert 3 < result.accepted.sum() < 12
    with pytest.raises(Wrong, match="the wrong drafts"):
        trial.check(trial.inputs[0], result._replace(accepted=torch.ones_like(result.accepted)))


def test_a_sampler_with_another_distribution_is_wrong(setup):
    greedy, no_top_p = partial(torch.argmax, dim=1), pytorch.sample(Filters(50, 1.0), setup)
    for run in (
        greedy,
        no_top_p,
        lambda x: moegraph.sample(x, temperature=0.8, top_k=50, top_p=0.9),
    ):
        with pytest.raises(Wrong, match="off the exact distribution"):
            check_distribution(TOP_K_P, run, setup)


@pytest.mark.parametrize(
    ("filters", "last_kept", "message"),
    [(Filters(2, 1.0), 2, "top k"), (Filters(0, 0.5), 2, "top p"), (Filters(3, 0.45), 0, "top p")],
)
def test_a_token_past_the_filters_is_wrong_but_a_tie_is_not(filters, last_kept, message):
    row = torch.tensor([[0.4, 0.2, 0.2, 0.15, 0.05]]).log()
    check_tokens(filters, row, torch.tensor([last_kept]))
    with pytest.raises(Wrong, match=message):
        check_tokens(filters, row, torch.tensor([last_kept + 1]))


def test_real_logits_keep_their_leaders_at_any_size(tmp_path):
    build("mixtral", "cpu").save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    real = logits.model_logits(str(tmp_path))
    width = real.shape[1]
    longer = logits.resized(real, 3 * width)
    assert torch.equal(longer[:, :width], real)
    assert (longer[:, width:] <= real.median(1, keepdim=True).values).all()
    assert torch.equal(logits.resized(real, 10), real[:, :10])


def test_the_replay_passes(setup):
    variant = f"{OURS}, checking 30 addresses"
    assert_all_right(partial(replay.trial, setup, segments=3), variant, "no graph")


def test_generate_passes_and_other_tokens_do_not(device):
    model = build("mixtral", device)
    assert_all_right(partial(generation.trial, model, batch=2, new_tokens=3), generation.EAGER)
    prompt = torch.tensor([[5, 6, 7]], device=device)
    output = model.generate(prompt, max_new_tokens=3)
    output[0, -1] = (output[0, -1] + 1) % model.config.vocab_size
    with pytest.raises(Wrong, match="not the model's best"):
        generation.check_greedy(model, 3, prompt, output)


def decoded(trial, *names):
    """Each side's tokens, which have passed the check. A step's time is too noisy for a test."""
    outputs = []
    with torch.no_grad(), trial.cleanup:
        for side in (side for side in trial.sides if side.name in names):
            run, check = side.prepare(), side.check or trial.check
            for new_tokens in (trial.steps.without, *trial.inputs):
                check(new_tokens, result := run(new_tokens))
            outputs.append(result.tolist())
    assert len(outputs) == len(names)
    return outputs


@torch.no_grad()
def test_a_decoding_step_goes_on_from_the_cached_prompt(device):
    model, prompt = build("granite", device), torch.randint(2, 96, (2, 5), device=device)
    trial, expected = decoding.trial(model, prompt, steps=2), generation.greedy(model, prompt, 4)
    assert decoded(trial, OURS, generation.EAGER) == [expected.tolist()] * 2
    expected[0, -1] = (expected[0, -1] + 1) % model.config.vocab_size
    with pytest.raises(Wrong, match="not the model's best"):
        decoding.Context(model, prompt).check(4, expected)


@torch.no_grad()
def test_prompt_lookup_passes_and_tells_its_drafts(device):
    model = build("granite", device, num_hidden_layers=1)
    # Whatever comes next has a match.
    trial = drafting.trial(model, torch.arange(96, device=device)[None], new_tokens=5)
    with trial.cleanup:
        for side in trial.sides:
            run = side.prepare()
            for _ in range(2):
                trial.check(5, run(5))
    counts = trial.sides[0].figures()
    assert counts["Drafted"] > 0
    assert counts["Steps"] + counts["Accepted"] == 5


@torch.no_grad()
@pytest.mark.parametrize("tied", [True, False])
def test_a_step_s_bytes_count_each_picked_expert_once(tied):
    model, prompt = build("granite", "cpu", tie_word_embeddings=tied), torch.tensor([[5, 6, 7]])
    attention, router, norms, two_experts = 2 * 32 * 48, 8 * 32, 2 * 32, 2 * 3 * 16 * 32
    head, last_norm, frequencies = 96 * 32, 32, 2 * 4
    weights = 2 * (attention + router + norms + two_experts) + head + last_norm + frequencies
    cached = 2 * 2 * 16 * 6  # 3 steps read 5, 6 and 7 tokens
    for rows in (1, 3):  # Equal rows pick the same experts.
        context = decoding.Context(model, prompt.expand(rows, -1))
        assert context.step_bytes(3) == 4 * (weights + rows * cached)


@torch.no_grad()
@pytest.mark.exhaustive
def test_int4_experts_decode_in_less_memory(device, tmp_path):
    model = build("granite", device, hidden_size=64, intermediate_size=64)
    model.save_pretrained(tmp_path)
    prompt = torch.randint(2, 96, (1, 5), device=device)
    trial = decoding.int4_trial(tmp_path, model, prompt, steps=2)
    _, plain = decoded(trial, OURS, decoding.UNQUANTISED)
    assert plain == generation.greedy(model, prompt, 4).tolist()
    packed, unpacked = (side.figures()[decoding.MEMORY] for side in trial.sides)
    assert packed < unpacked / 2


@torch.no_grad()
@pytest.mark.parametrize("tied", [True, False])
def test_llama_cpp_decodes_the_same_tokens_from_our_gguf_file(tied):
    for package in ("llama_cpp", "gguf"):
        pytest.importorskip(package)
    model = build("granite", "cpu", hidden_size=128, tie_word_embeddings=tied)
    trial = decoding.trial(model, torch.randint(2, 96, (3, 5)), steps=4)
    stock, theirs = decoded(trial, generation.EAGER, llama_cpp.NAME)
    assert theirs == stock


@pytest.mark.parametrize("rows", [1, 5])
def test_a_layer_of_experts_passes_on_other_experts_in_each_call(device, rows, monkeypatch):
    monkeypatch.setattr(experts, "HIDDEN", 32)
    monkeypatch.setattr(experts, "INTERMEDIATE", 16)
    make_trial = partial(experts.trial, Setup(device, torch.bfloat16), rows)
    assert_all_right(make_trial, experts.GROUPED)

    trial = make_trial()
    picked = torch.stack([ids.unique() for ids in trial.inputs])
    assert len(picked.unique()) == picked.numel() > experts.EXPERTS / 2
    assert trial.bytes_moved == 2 * (picked.shape[1] * 3 * 32 * 16 + 2 * rows * 32)
    with pytest.raises(Wrong, match="a row is off"):
        trial.check(trial.inputs[0], trial.sides[0].prepare()(trial.inputs[1]))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "measure_floor", partial(machine.measure_floor, size=1024))
    return lambda *options: main(["bench", "--rounds", "3", "--out", str(tmp_path), *options])


def test_the_command_writes_tables_json_and_a_plot(device, bench, tmp_path, capsys):
    cases = ["--only", "route mixtral T=1", "--only", "sample top-p real V=32000 B=1"]
    options = ["--device", device.type, "--model", str(tmp_path), "--peers", "pytorch"]
    assert bench(*cases, *options) == 0
    text = capsys.readouterr().out
    assert text == (tmp_path / "bench.md").read_text(encoding="utf-8")
    assert f"torch {torch.__version__.split('+')[0]}" in text
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")

    route, sample = json.loads((tmp_path / "bench.json").read_text())["cases"]
    ours, peer = (route["sides"][name]["median_seconds"] for name in (OURS, "PyTorch"))
    assert route["fastest_peer_over_ours"] == peer / ours
    assert route["ours_over_floor"] == ours / route["floor_seconds"]
    assert 0 <= route["workspace_bytes"] <= route["workspace_limit_bytes"] == 1 << 20
    assert sample["sides"][OURS]["status"] == "missing"
    assert f"no logits from {tmp_path}" in text


def test_the_exit_status_tells_of_our_faults_and_if_strict_of_the_peers(bench, monkeypatch, capsys):
    monkeypatch.setattr("moegraph.tools.bench.plot.draw", lambda *_: None)
    options = ["--device", "cpu", "--only", "sample top-p flat V=32000 B=1", "--peers", "llama"]
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert (bench(*options), bench(*options, "--strict")) == (0, 1)
    assert "pip install llama-cpp-python" in capsys.readouterr().out
    monkeypatch.setattr(moegraph, "sample", lambda x, **_: x.argmin(1))
    assert bench(*options) == 1


def test_a_server_that_does_not_fit_transformers_is_missing(bench, monkeypatch, tmp_path):
    hooks = "moegraph.engines.transformers.serve.hooks"
    monkeypatch.setattr(f"{hooks}._HOOKS", {"transformers:no_such_hook": None})
    assert bench("--device", "cpu", "--only", "serve demo greedy clients=1") == 0
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert case["sides"][OURS]["status"] == "missing"
    assert "moegraph[serving]" in case["sides"][OURS]["reason"]


@pytest.mark.parametrize("name", ["nobody/no-model", "/no/such/folder"])
def test_a_model_that_is_not_on_the_machine_is_missing(bench, capsys, name):
    assert bench("--device", "cpu", "--only", "decode", "--granite", name) == 0
    assert f"| missing | 4     | {name} is not on this machine" in capsys.readouterr().out


def test_quick_default_and_full_grow(bench, capsys):
    def listed(*options):
        assert bench("--device", "cpu", "--list", *options) == 0
        return set(capsys.readouterr().out.splitlines())

    assert listed("--quick") < listed() < listed("--full")
    assert listed("--only", "gate kimi* T=1?") == {"gate kimi-k2 384/8 T=16"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "sort"], "'sort' selects no case"),
        (["--rounds", "2"], "3 or more"),
        (["--sweep", "--device", "cpu"], "--sweep needs a GPU"),
        (["--out", "/dev/null/x"], "--out: "),
    ],
)
def test_bad_options_exit_with_a_message(bench, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        bench(*options)
    assert message in capsys.readouterr().err
