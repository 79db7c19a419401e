"""With drafts, `generate` gives what it gives without them, in fewer steps."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

import moegraph
from family_walk import documented_rows, is_walked
from moegraph.engines.transformers.attention import static
from moegraph.engines.transformers.generate.drafts.assistant import Assistant
from moegraph.engines.transformers.generate.drafts.assistants import Assistants
from moegraph.engines.transformers.generate.drafts.lookup import Lookup
from moegraph.engines.transformers.generate.drafts.pace import Pace
from tiny_families import build_family, generating_classes, moe_families
from tiny_models import (
    PAD,
    VOCABULARY,
    build,
    exhaustive,
    greedy,
    prompts,
    with_the_flag_off,
    word_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("error:moegraph")

NEW = 16
# Three drafts in every step, so that a test takes few graphs.
ALWAYS = {"num_assistant_tokens": 3, "assistant_confidence_threshold": 0.0}
ALL_OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture
def model(device):
    return build("qwen3", device)


@pytest.fixture
def batch(device):
    return prompts(device, 6, 3, 5)


@pytest.fixture(autouse=True)
def _assistants_off_graphs(request, monkeypatch):
    """Their captures would take most of the time."""
    if "assistant" not in request.node.originalname:
        monkeypatch.setattr(Assistants, "runner_of", lambda *_: None)


@torch.no_grad()
def blurred(model, noise=0.04):
    """An assistant that is right more often than not."""
    assistant = copy.deepcopy(model)
    weight = assistant.lm_head.weight
    weight.add_(noise * torch.randn(weight.shape).to(weight.device))
    return assistant


def dense(device, kind="Llama", **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "eos_token_id": None, "bos_token_id": 1}
    if kind != "GPT2":
        sizes |= {"num_key_value_heads": 1, "intermediate_size": 16, "head_dim": 8}
    config = getattr(transformers, f"{kind}Config")(**sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def counts(handle):
    stats = handle.stats()
    return torch.tensor([stats[name] for name in ("steps", "drafted_tokens", "accepted_tokens")])


def counted(handle, run):
    """The result of `run`, and its steps, drafted tokens and accepted tokens."""
    before = counts(handle)
    return run(), *(counts(handle) - before).tolist()


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert torch.equal(actual.sequences, expected.sequences)
    for name in expected.keys() & {"scores", "logits"}:
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-4, atol=1e-4)
    layers = zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True)
    for ours, theirs in layers:
        length = int(theirs.get_seq_length())
        assert ours.get_seq_length() == length
        assert not getattr(ours, "record_past", False)
        for name in ("keys", "values"):
            states = (getattr(layer, name)[:, :, :length] for layer in (ours, theirs))
            torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)


def assert_as_stock(model, batch, drafts, **options):
    """Holds a call with `drafts` against the flag off without them. Some must be rejected."""
    options["return_dict_in_generate"] = True
    handle = moegraph.enable(model)
    with with_the_flag_off(model):
        expected = greedy(model, batch, NEW, **copy.deepcopy(options))
    actual, steps, drafted, accepted = counted(
        handle, lambda: greedy(model, batch, NEW, **drafts, **options)
    )
    assert_same(actual, expected)
    assert 0 < accepted < drafted
    assert steps < actual.sequences.shape[1] - batch["input_ids"].shape[1]
    return actual.sequences


def assisted(model, noise=0.04):
    return {"assistant_model": blurred(model, noise), **ALWAYS}


@pytest.mark.parametrize(
    ("family", "settings", "in_static_cache"),
    [
        ("qwen3", {}, True),
        ("mixtral", {"sliding_window": 3}, True),
        ("mixtral", {"sliding_window": 3}, False),
        exhaustive("mixtral", {"sliding_window": 12}, True),
        exhaustive("mixtral", {"sliding_window": 12}, False),
        exhaustive("granite", {"attn_implementation": "eager"}, True),
        ("deepseek", {}, False),
    ],
    ids=str,
)
def test_a_padded_batch_and_its_cache(
    device, batch, monkeypatch, family, settings, in_static_cache
):
    monkeypatch.setattr(static, "SHORTEST_SPAN", 16)
    if not in_static_cache:
        monkeypatch.setattr(static, "BYTES_LIMIT", 0)
    model = build(family, device, **settings)
    assert_as_stock(model, batch, assisted(model))
    stats = moegraph.enable(model)._runner.decode.stats()
    assert (stats["segments"] == stats["graphs"]) == in_static_cache


@pytest.mark.parametrize("kind", [exhaustive("dynamic"), "static"])
def test_a_cache_that_is_passed_in(device, model, kind):
    batch = prompts(device, 7, 5)
    cache = DynamicCache() if kind == "dynamic" else StaticCache(model.config, 7 + NEW - 1)
    with torch.no_grad():
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)[:, :4]
        start = {name: each[:, :4] for name, each in batch.items()}
        model(**start, position_ids=positions, past_key_values=cache)
    assert_as_stock(model, batch, assisted(model), past_key_values=cache, disable_compile=True)


def test_rows_end_within_their_drafts(model, batch):
    free = greedy(model, batch, NEW)[:, 6:]
    ends = [free[0, 2].item(), free[1, 7].item(), free[2, 13].item()]
    tokens = assert_as_stock(model, batch, assisted(model, 0), eos_token_id=ends)
    assert tokens[0, -1] == PAD


def test_a_stop_string_ends_the_call_within_a_step(device, model):
    batch, tokenizer = prompts(device, 5), word_tokenizer()
    tokenizer.backend_tokenizer.add_tokens(["abcdef"])  # which transformers' criterion spells with
    options = {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(10))}
    stop = tokenizer.decode(greedy(model, batch, **options)[0, 5 + 6])
    options |= {"stop_strings": stop, "tokenizer": tokenizer}
    assert assert_as_stock(model, batch, assisted(model, 0), **options).shape[1] == 5 + 7


def test_penalties_scores_and_logits(model, batch):
    options = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, **ALL_OUTPUTS}
    assert_as_stock(model, batch, assisted(model), **options)


def test_callbacks_get_each_token_once_and_no_draft(model, batch):
    class Log(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

        def process(self, input_ids, logits):
            self.put(input_ids)
            return logits

        def stop(self, input_ids, scores):
            if input_ids.shape[1] == 9:
                input_ids[:, -1] = 7
            self.put(input_ids)
            return input_ids.shape[1] >= torch.tensor([12, 17, 14], device=input_ids.device)

    def run(**drafts):
        log = Log()
        callbacks = {"logits_processor": [log.process], "stopping_criteria": [log.stop]}
        greedy(model, batch, NEW, streamer=log, **callbacks, **drafts)
        return log

    expected, drafts = run(), assisted(model)
    actual, _, drafted, accepted = counted(moegraph.enable(model), lambda: run(**drafts))
    assert actual == expected
    assert 0 < accepted < drafted


def test_a_callback_may_edit_the_model_within_a_step(model, batch):
    def run(model, **drafts):
        def edit(input_ids, scores):
            if input_ids.shape[1] == 9:
                model.model.norm.register_forward_hook(lambda module, args, output: -output)
            return torch.zeros(3, dtype=torch.bool, device=input_ids.device)

        return greedy(model, batch, stopping_criteria=[edit], **drafts)

    expected, drafts = run(copy.deepcopy(model)), assisted(model, 0)
    moegraph.enable(model)
    with pytest.warns(match="cannot serve a change of the model"):
        assert torch.equal(run(model, **drafts), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": list(range(40)), "min_new_tokens": 13},
        exhaustive({"repetition_penalty": 1.3}),
    ],
    ids=["bias", "penalty"],
)
def test_an_assistant_draws_with_the_same_seeds(device, model, options):
    def draw(**drafts):
        settings = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "num_return_sequences": 2}
        return model.generate(**batch, max_new_tokens=13, **settings, **options, **drafts)

    batch, handle = prompts(device, 4, 2), moegraph.enable(model)
    seeded = {"seeds": [1, 2, 3, 4]}
    expected = draw(**seeded)
    actual, *numbers = counted(handle, lambda: draw(**seeded, assistant_model=model, **ALWAYS))
    assert torch.equal(actual, expected)
    assert numbers == [1 + 3, 4 * 9, 4 * 9], "its own steps do not count, and all are right"

    drafts, results = assisted(model, 0.1), []
    for each in ({}, drafts):
        torch.manual_seed(5)
        results.append(draw(**each))
    assert torch.equal(*results)


def test_a_row_that_is_ahead_keeps_what_it_has_verified(model, batch, monkeypatch):
    expected = greedy(model, batch, 13)

    def guess(self, input_ids, known, count):
        """Wrong in each row at every third token, and so in some row at every token."""
        start = input_ids.shape[1]
        rows = expected[:, start : start + count].tolist()
        for row, tokens in enumerate(rows):
            tokens[(row - start) % 3 :: 3] = [PAD] * len(tokens[(row - start) % 3 :: 3])
            tokens[: len(known[row])] = known[row][:count]
        return [list(column) for column in zip(*rows, strict=True)]

    monkeypatch.setattr(Assistant, "guess", guess)
    drafts, handle = assisted(model), moegraph.enable(model)
    actual, steps, _, _ = counted(handle, lambda: greedy(model, batch, 13, **drafts))
    assert torch.equal(actual, expected)
    assert steps <= 9


def test_an_adapter(device, batch):
    peft = pytest.importorskip("peft")
    model = build("qwen3", device)
    config = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    drafts = assisted(adapted)
    assert_as_stock(adapted, batch, drafts)


def test_record_leaves_rejected_drafts_out(model, batch):
    drafts, handle = assisted(model), moegraph.enable(model)
    options = {"max_new_tokens": NEW, "eos_token_id": greedy(model, batch)[1, -1].item()}
    sequences, expected = handle.record(**batch, **options)
    actual, routing = handle.record(**batch, **options, **drafts)
    assert torch.equal(actual, sequences)
    assert torch.equal(routing.mask, expected.mask)
    assert torch.equal(routing.ids, expected.ids)
    assert 0 < counts(handle)[2] < counts(handle)[1]


@pytest.mark.parametrize("rows", [1, exhaustive(3)])
def test_prompt_lookup(device, model, rows):
    # With these tokens alone, the text keeps coming back to what it has said.
    options = {"suppress_tokens": list(range(4, VOCABULARY))}
    batch = prompts(device, *(6, 3, 5)[:rows])
    expected, handle = greedy(model, batch, 40, **options), moegraph.enable(model)
    actual, steps, drafted, accepted = counted(
        handle, lambda: greedy(model, batch, 40, prompt_lookup_num_tokens=3, **options)
    )
    assert torch.equal(actual, expected)
    assert 0 < accepted < drafted
    assert steps + accepted // rows == 40


def test_lookup_takes_the_latest_of_the_longest_matches():
    def guess(tokens, longest=8, known=()):
        ids = torch.tensor([tokens])
        return [token for (token,) in Lookup(ids, 50, 9, longest).guess(ids, [[*known]], 3)]

    text = [1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 3, 8, 1, 2, 3]
    assert [guess(text, longest) for longest in (3, 2, 1)] == [[4, 5, 9], [6, 7, 3], [8, 1, 2]]
    assert guess(text, known=[6]) == [6, 7, 3]
    assert guess([5, 1, 2, 1]) == [2, 1, 2]
    assert guess([1, 2, 3]) == guess([1]) == []
    assert guess([1, 77, -200, 4, 1]) == [0, 0, 4], "what is no token is not proposed"


@pytest.mark.exhaustive
def test_buckets_bound_the_number_of_drafts(device, model, batch):
    drafts, handle = assisted(model), moegraph.enable(model, buckets=(1, 3, 7))
    assert_as_stock(model, batch, drafts)
    assert set(handle.stats()["bucket_hits"]) <= {3, 7}
    with pytest.warns(match="without drafts, because no bucket holds a draft for each of 4 rows"):
        greedy(model, prompts(device, 1, 1, 1, 1), 2, **drafts)


def test_the_number_of_drafts_follows_their_acceptance():
    pace = Pace(Lookup(torch.ones(1, 1, dtype=torch.int64), 9, 10, 2), most=10)

    def after(*outcomes):
        for was_right in outcomes:
            pace.note(was_right)
        return pace.count(room=99)

    assert after() == 1
    assert after(*[False] * 10) == 0
    assert after(*[True] * 30) == 10
    assert [pace.count(room) for room in (0, 1, 2, 3, 6, 9)] == [0, 1, 1, 3, 3, 7]
    assert after(False) == 0
    assert after(*[None] * 200) == 1, "it tries again"


@pytest.mark.parametrize(
    "kind", ["Llama", "GPT2", *map(exhaustive, ("Granite", "Mistral", "Qwen2", "Qwen3"))]
)
def test_a_dense_assistant_drafts_its_own_tokens_and_stays_as_it_was(
    device, model, batch, monkeypatch, kind
):
    window = {"sliding_window": 4} if kind == "Mistral" else {}
    assistant, guess = dense(device, kind, initializer_range=0.3, **window), Assistant.guess
    assistant.generation_config.update(num_assistant_tokens_schedule="heuristic", **ALWAYS)
    before = set(vars(assistant)), assistant.generation_config.to_dict()
    expected, calls = greedy(model, batch, 6), []

    def noting(self, input_ids, known, count):
        calls.append((input_ids, guess(self, input_ids, [[]] * 3, count)))
        return list(calls[-1][1])

    monkeypatch.setattr(Assistant, "guess", noting)
    handle = moegraph.enable(model)
    assert torch.equal(greedy(model, batch, 6, assistant_model=assistant), expected)
    assert (set(vars(assistant)), assistant.generation_config.to_dict()) == before
    assert len(calls[0][1]) == 3
    for tokens, drafts in calls:
        mask = torch.cat([batch["attention_mask"], torch.ones_like(tokens[:, 6:])], dim=1)
        own = greedy(assistant, {"input_ids": tokens, "attention_mask": mask}, len(drafts))
        assert own[:, -len(drafts) :].T.tolist() == drafts
    runner = handle._assistants.runner_of(assistant)
    assert (runner is not None and runner.counters()["replays"] > 0) == (kind != "GPT2")

    weight = weakref.ref(assistant.lm_head.weight)
    del assistant, runner
    gc.collect()
    assert weight() is None, "the handle does not keep it"


def test_an_assistant_that_is_wrong_is_seldom_asked(device, model):
    batch, assistant = prompts(device, 5), dense(device, "GPT2")
    expected, handle = greedy(model, batch, 60), moegraph.enable(model)
    actual, _, drafted, _ = counted(
        handle, lambda: greedy(model, batch, 60, assistant_model=assistant)
    )
    assert torch.equal(actual, expected)
    assert 0 < drafted < 30, "of 3 or more for each token at first"


@pytest.mark.parametrize("size", [VOCABULARY - 30, exhaustive(VOCABULARY + 300)])
def test_an_assistant_with_a_vocabulary_of_another_size(device, model, batch, size):
    drafts = {"assistant_model": dense(device, "GPT2", vocab_size=size), **ALWAYS}
    expected, handle = greedy(model, batch, 5), moegraph.enable(model)
    with pytest.raises(ValueError, match="different tokenizers"):
        greedy(model, batch, 5, **drafts)
    drafts |= {"tokenizer": word_tokenizer(), "assistant_tokenizer": word_tokenizer()}
    assert torch.equal(greedy(model, batch, 5, **drafts), expected)
    assert handle.stats()["drafted_tokens"] > 0
    drafts["assistant_tokenizer"].add_tokens(["other"])
    with pytest.warns(match="without drafts, because the assistant_model has another tokenizer"):
        assert torch.equal(greedy(model, batch, 5, **drafts), expected)


def test_drafts_end_with_the_positions_of_their_model(device, model, batch):
    drafts = {"assistant_model": dense(device, "GPT2", n_positions=11), **ALWAYS}
    expected, handle = greedy(model, batch, 10), moegraph.enable(model)
    with pytest.warns(match="without drafts past 11 tokens"):
        assert torch.equal(greedy(model, batch, 10, **drafts), expected)
    assert handle.stats()["drafted_tokens"] > 0


def families_on_graphs():
    rows = (row for row in documented_rows() if "not run" not in row and "own path" not in row)
    listed = {row.split("`")[1] for row in rows}
    names = (family for family in moe_families() if family in listed)
    return [name if name in ("gemma4", "deepseek_v32") else exhaustive(name) for name in names]


@pytest.mark.parametrize("family", families_on_graphs())
def test_a_family_verifies_drafts_or_says_that_it_cannot(device, batch, monkeypatch, family):
    model = build_family(family, next(filter(is_walked, generating_classes(family))), device)
    options = {"return_dict_in_generate": True, "output_logits": True}
    expected = greedy(model, batch, 14, **options)

    def guess(self, input_ids, known, count):
        drafts = expected.sequences[:, input_ids.shape[1] :][:, :count].clone()
        drafts[:, input_ids.shape[1] % 3 + 1 :] = 5
        return drafts.T.tolist()

    monkeypatch.setattr(Lookup, "guess", guess)
    monkeypatch.setattr(Pace, "count", lambda self, room: 3 * (room >= 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        handle = moegraph.enable(model)
        actual = greedy(model, batch, 14, prompt_lookup_num_tokens=3, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    _, drafted, accepted = counts(handle)
    refusals = [str(each.message) for each in caught if "without drafts" in str(each.message)]
    assert (0 < accepted < drafted) != bool(refusals)


def recurrent(device):
    return build_family("qwen3_next", generating_classes("qwen3_next")[0], device)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("the cache cannot be rewound", lambda device: {"prompt_lookup_num_tokens": 3}),
        ("assistant_early_exit", lambda device: {"assistant_early_exit": 1}),
        ("assistant_model cannot be", lambda device: {"assistant_model": recurrent(device)}),
        (
            "the cache that you passed",
            lambda device: {
                "prompt_lookup_num_tokens": 3,
                "past_key_values": DynamicCache(),
                "logits_processor": [lambda input_ids, logits: logits],
            },
        ),
    ],
    ids=["recurrent", "early exit", "recurrent assistant", "watched cache"],
)
def test_what_cannot_have_drafts_decodes_without_them(device, model, batch, cause, options):
    model = recurrent(device) if cause.startswith("the cache cannot") else model
    expected, handle = greedy(model, batch, 4), moegraph.enable(model)
    with pytest.warns(match=f"without drafts, because .*{cause}") as caught:
        assert torch.equal(greedy(model, batch, 4, **options(device)), expected)
    assert caught[-1].filename.endswith("tiny_models.py")
    assert counts(handle).tolist() == [4, 0, 0]


def test_bad_options_are_refused_before_any_step(model, batch):
    handle = moegraph.enable(model)
    for name, value, others in (
        ("prompt_lookup_num_tokens", 0, {}),
        ("prompt_lookup_num_tokens", 2.5, {}),
        ("max_matching_ngram_size", -1, {"prompt_lookup_num_tokens": 2}),
        ("num_assistant_tokens", -1, {"assistant_model": model}),
        ("assistant_confidence_threshold", 1.5, {"assistant_model": model}),
    ):
        with pytest.raises(ValueError, match=f"{name} is {value}"):
            greedy(model, batch, **{name: value}, **others)
    with pytest.raises(TypeError, match="assistant_model is a str"):
        greedy(model, batch, assistant_model="a name")
    assert handle.stats()["steps"] == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.1}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["verified", "processed", "static"],
)
def test_a_draft_that_overflows_changes_nothing(model, device, options):
    batch, assistant = prompts(device, 5), blurred(model)
    moegraph.enable(model)
    expected = greedy(model, batch, NEW, **options)
    unseen = next(token for token in range(2, VOCABULARY) if token not in expected)
    with torch.no_grad():
        model.get_input_embeddings().weight[unseen] = torch.inf
    favoured = torch.tensor([unseen], device=device)
    assistant.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, favoured, 99))
    drafts = {"assistant_model": assistant, **ALWAYS, **options}
    handle = moegraph.enable(model)
    sequences, routing = handle.record(**batch, max_new_tokens=NEW, do_sample=False, **drafts)
    assert torch.equal(sequences, expected)
    assert torch.equal(routing.tokens, expected[0, :-1].int())
    assert handle.stats()["drafted_tokens"] == 3


def test_a_weight_that_a_callback_edits_counts_from_the_next_token(model, device):
    batch, assistant, weight = prompts(device, 5), copy.deepcopy(model), model.model.norm.weight

    def negate(input_ids, _):
        if input_ids.shape[1] in (7, 12):
            weight.neg_()
        return torch.zeros(1, dtype=torch.bool, device=device)

    expected = greedy(model, batch, NEW, stopping_criteria=[negate])
    handle = moegraph.enable(model)
    drafts = {"assistant_model": assistant, **ALWAYS}
    assert torch.equal(greedy(model, batch, NEW, stopping_criteria=[negate], **drafts), expected)
    assert handle.stats()["accepted_tokens"] > 0


def test_a_hook_that_a_callback_could_steer_gets_no_drafts(model, device):
    batch, assistant, sign = prompts(device, 5), copy.deepcopy(model), [1]
    model.model.norm.register_forward_hook(lambda _, __, out: out * sign[0])

    def steer(input_ids, logits):
        sign[0] = -1 if 7 <= input_ids.shape[1] < 12 else 1
        return logits

    expected = greedy(model, batch, NEW, logits_processor=[steer])
    moegraph.enable(model)
    with pytest.warns(UserWarning, match="could steer"):
        actual = greedy(model, batch, NEW, logits_processor=[steer], assistant_model=assistant)
    assert torch.equal(actual, expected)


def test_a_hook_on_the_last_position_gives_the_text_of_plain_decoding(model, device):
    batch, assistant = prompts(device, 5), copy.deepcopy(model)
    model.model.norm.register_forward_hook(
        lambda _, __, out: torch.cat([out[:, :-1], -out[:, -1:]], dim=1)
    )
    expected = greedy(model, batch, NEW)
    moegraph.enable(model)
    with pytest.warns(UserWarning, match="expect one token"):
        actual = greedy(model, batch, NEW, assistant_model=assistant, **ALWAYS)
    assert torch.equal(actual, expected)
