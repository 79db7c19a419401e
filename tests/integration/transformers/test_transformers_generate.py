"""The options of `generate`: served on graphs, or handed to transformers with a warning."""

import logging
import warnings

import pytest
import torch
import transformers

import moegraph
from tiny_models import PAD, VOCABULARY, build, graph_calls, greedy, prompts

pytestmark = pytest.mark.filterwarnings("error:moegraph cannot serve")


@pytest.fixture
def model(device):
    return build("qwen3", device)


@pytest.fixture
def batch(device):
    return prompts(device, 6, 3, 5)


def off_and_on(model, run):
    """The results of `run` on the stock model and on graphs."""
    expected = run()
    handle = moegraph.enable(model)
    actual = run()
    assert handle.stats()["replays"] > 0
    handle.disable()
    return expected, actual


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"eos_token_id": list(range(40)), "min_new_tokens": 4},
        {"suppress_tokens": list(range(50))},
        {"sequence_bias": {(7,): 30.0, (7, 8): 90.0}},
        {"prefix_allowed_tokens_fn": lambda row, tokens: [row + 2, len(tokens) + 9]},
        {"guidance_scale": 3.0},
    ],
    ids=lambda options: list(options)[-1],
)
def test_logits_processors(model, batch, options):
    expected, actual = off_and_on(model, lambda: greedy(model, batch, **options))
    assert torch.equal(actual, expected)
    assert not torch.equal(actual, greedy(model, batch))


def test_processors_that_only_add_a_bias_take_no_break(model, batch):
    free = greedy(model, batch)[:, 6:]
    first, second, third = free[:, :3].T.tolist()
    calls = [
        {"eos_token_id": second, "min_new_tokens": 3},
        {"eos_token_id": second, "min_length": 6 + 2},
        {"begin_suppress_tokens": first, "suppress_tokens": [third[0], third[0]]},
        {"sequence_bias": {(7,): 3.0, (8,): 9.0, (first[0],): -2.0}, "bad_words_ids": [[8]]},
    ]
    expected = [greedy(model, batch, **options) for options in calls]
    handle = moegraph.enable(model)
    for options, tokens in zip(calls, expected, strict=True):
        assert torch.equal(greedy(model, batch, **options), tokens)
        assert not torch.equal(tokens[:, 6:], free)
    stats = handle._runner.decode.stats()
    assert (stats["graphs"], stats["segments"]) == (1, 1)

    def draw(**options):
        options |= calls[0] | calls[3] | {"do_sample": True, "top_p": 0.9, "seeds": [1, 2, 3]}
        return model.generate(**batch, max_new_tokens=8, **options)

    assert torch.equal(draw(), draw(logits_processor=[lambda input_ids, logits: logits]))
    with pytest.raises(ValueError, match="vocabulary size"):
        greedy(model, batch, sequence_bias={(VOCABULARY,): 1.0})


def test_each_request_ends_at_its_own_eos(model, batch):
    free = greedy(model, batch)[:, 6:]
    ends = [free[0, 1].item(), free[1, 3].item(), free[2, 5].item()]
    expected, actual = off_and_on(model, lambda: greedy(model, batch, eos_token_id=ends))
    assert torch.equal(actual, expected)
    assert actual.shape[1] <= 12
    assert actual[0, -1] == PAD


@pytest.mark.parametrize("options", [{}, {"max_time": 1e6}])
def test_the_usual_criteria_are_asked_only_when_they_could_stop(model, batch, options):
    free = greedy(model, batch)[:, 6:].tolist()
    end = free[0][1]
    last_steps = {row.index(end) if end in row else 7 for row in free}
    assert 1 < len(last_steps) < max(last_steps)
    asked = max(last_steps) + 1 if options else len(last_steps)
    expected = greedy(model, batch, eos_token_id=end)
    moegraph.enable(model)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        assert torch.equal(greedy(model, batch, eos_token_id=end, **options), expected)
    calls = (event for event in profile.function_events if event.name == "aten::isin")
    assert sum(event.input_shapes[0] == [3, 1] for event in calls) == asked


def test_stopping_criteria_and_streamer(model, batch):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def stop_in_turn(input_ids, scores):
        return input_ids.shape[1] >= torch.tensor([8, 10, 9], device=input_ids.device)

    def run():
        streamer = Streamer()
        greedy(model, batch, streamer=streamer, stopping_criteria=[stop_in_turn])
        return streamer

    expected, actual = off_and_on(model, run)
    assert actual == expected
    assert len(actual) == 1 + 4 + 1


def test_call_forms(model, batch):
    config = transformers.GenerationConfig(max_length=12)
    tokens = batch["input_ids"][:1]
    positions = 3 * torch.arange(6, device=tokens.device)[None]
    for run in (
        lambda: model.generate(tokens, config),
        lambda: model.generate(max_new_tokens=5),
        lambda: greedy(model, batch, position_ids=positions),
        lambda: greedy(model, batch, cache_implementation="static", disable_compile=True),
    ):
        assert torch.equal(*off_and_on(model, run))


@pytest.mark.parametrize("family", ["mixtral", "deepseek"])
@pytest.mark.parametrize("resend_history", [True, False])
def test_a_cache_carries_a_conversation_between_stock_and_graphs(device, family, resend_history):
    model = build(family, device)
    first, reply = prompts(device, 5, 3), prompts(device, 4, 4)

    def first_turn():
        return greedy(model, first, 4, return_dict_in_generate=True)

    def second_turn(history):
        tokens = torch.cat([history.sequences, reply["input_ids"]], dim=1)
        turn = {
            "input_ids": tokens if resend_history else tokens[:, -5:],
            "attention_mask": (tokens != PAD).long(),
        }
        return greedy(model, turn, past_key_values=history.past_key_values)

    expected = second_turn(first_turn())
    stock_history = first_turn()
    handle = moegraph.enable(model)
    assert torch.equal(second_turn(stock_history), expected)
    graphed_history = first_turn()
    handle.disable()
    assert torch.equal(second_turn(graphed_history), expected)


def test_a_cache_that_leaves_no_new_token_is_refused(model, batch):
    cache = model(**batch).past_key_values
    moegraph.enable(model)
    with pytest.raises(ValueError, match="at least one must be new"):
        greedy(model, batch, past_key_values=cache)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0},
        {"top_k": 5, "temperature": 2.0},
        {"top_k": 20, "top_p": 0.6, "temperature": 1.5},
        {"top_k": 10 * VOCABULARY, "min_p": 0.2},
        {"top_k": 8, "typical_p": 0.5, "temperature": 1.5},
        {"top_k": 4, "repetition_penalty": 5.0},
    ],
    ids=str,
)
def test_samples_follow_the_stock_distribution(device, model, settings):
    draws = 1024
    options = {**prompts(device, 2), "max_new_tokens": 1, "do_sample": True, **settings}
    stock = model.generate(**options, return_dict_in_generate=True, output_scores=True)
    chances = stock.scores[0][0].softmax(0)

    moegraph.enable(model)
    tokens = model.generate(**options, num_return_sequences=draws)[:, -1]
    counts = torch.bincount(tokens, minlength=VOCABULARY)
    assert counts[chances == 0].sum() == 0
    deviation = (draws * chances * (1 - chances)).sqrt()
    assert ((counts - draws * chances).abs() <= 4 * deviation + 2).all()


def test_sampling_follows_torch_s_seed_and_never_recaptures(model, batch):
    def draw(seed, **settings):
        torch.manual_seed(seed)
        return model.generate(**batch, max_new_tokens=8, do_sample=True, **settings)

    handle = moegraph.enable(model)
    best = greedy(model, batch)
    assert torch.equal(draw(1, temperature=2.0), draw(1, temperature=2.0))
    assert not torch.equal(draw(1, temperature=2.0), draw(2, temperature=2.0))
    assert torch.equal(draw(1, top_k=1), best)
    assert torch.equal(draw(1, top_p=1e-6), best)
    assert torch.equal(draw(1, min_p=1.0), best)
    # On flat logits, noise that stood still would draw one token over and over.
    flat = draw(1, temperature=1e6, top_k=0)[:, 6:]
    assert all(len(row.unique()) > 4 for row in flat)
    assert graph_calls(handle) == {"captures": 3, "replays": 9 * 9 - 3, "eager_runs": 0}


def test_a_seeded_row_draws_the_same_in_any_batch(device, model):
    def fixed_logits(input_ids, logits):
        return torch.linspace(0, 2, VOCABULARY, device=device).expand_as(logits)

    def draw(seeds, **options):
        batch = prompts(device, *[4] * len(seeds))
        options |= {"do_sample": True, "top_p": 0.9, "logits_processor": [fixed_logits]}
        return model.generate(**batch, max_new_tokens=8, seeds=seeds, **options)[:, 4:].tolist()

    moegraph.enable(model)
    (alone,) = draw([7])
    crowd = draw(torch.tensor([1, 2, 3, 7, -1]))
    assert crowd[3] == alone
    assert len({tuple(row) for row in crowd}) == 5
    assert draw([2**64 - 1, 7]) == [crowd[4], alone]

    for seeds in ([1.5], "7", [[7]]):
        with pytest.raises(TypeError, match="an integer for each row"):
            draw(seeds)
    with pytest.raises(ValueError, match="64 bits"):
        draw([2**64])
    with pytest.raises(ValueError, match="each of the 2 rows"):
        draw([7], num_return_sequences=2)
    with pytest.raises(ValueError, match=r"seeds need moegraph.*num_beams"):
        draw([7], num_beams=2)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 1, "temperature": 3.0}])
def test_scores_and_logits_are_returned(model, batch, options):
    options = options | {"output_scores": True, "output_logits": True, "repetition_penalty": 2.0}
    expected, actual = off_and_on(
        model,
        lambda: model.generate(**batch, max_new_tokens=5, return_dict_in_generate=True, **options),
    )
    assert actual.keys() == expected.keys()
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-4, atol=1e-4)


def test_broken_rows_are_counted_and_logged_and_harm_no_other(model, batch, caplog):
    def damage(input_ids, logits):
        logits[0] = -torch.inf
        logits[1, 7] = torch.inf
        return logits

    expected = greedy(model, batch, 3)
    handle = moegraph.enable(model)
    with caplog.at_level(logging.WARNING, "moegraph"):
        tokens = greedy(model, batch, 3, logits_processor=[damage])
    assert tokens[:, 6:].tolist() == [[0] * 3, [7] * 3, expected[2, 6:].tolist()]
    assert (handle.stats()["empty_rows"], handle.stats()["nonfinite_rows"]) == (3, 3)
    assert "3 rows of logits had nothing to choose" in caplog.text


class CustomCache(transformers.DynamicCache):
    pass


@pytest.mark.parametrize(
    ("name", "make_value"),
    [
        ("num_beams", lambda model: 2),
        ("output_hidden_states", lambda model: True),
        ("use_cache", lambda model: False),
        ("prefill_chunk_size", lambda model: 2),
        ("logits_to_keep", lambda model: 2),
        ("past_key_values", lambda model: CustomCache()),
        ("inputs_embeds", lambda model: model.model.embed_tokens.weight[None, 2:8]),
    ],
)
@pytest.mark.mostly_host
def test_other_options_take_the_stock_path_with_one_warning(device, model, name, make_value):
    batch = prompts(device, 6)

    def run():
        return greedy(model, batch, return_dict_in_generate=True, **{name: make_value(model)})

    expected = run()
    handle = moegraph.enable(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
        actual = run()
    (warning,) = (warning for warning in caught if "moegraph" in str(warning.message))
    assert f"cannot serve {name}" in str(warning.message)
    assert warning.filename.endswith("tiny_models.py"), "it points at the caller of generate"
    assert torch.equal(actual.sequences, expected.sequences)
    assert actual.keys() == expected.keys()
    assert (handle.stats()["stock_calls"], handle.stats()["steps"]) == (2, 0)

    assert torch.equal(greedy(model, batch), type(model).generate(model, **batch, max_new_tokens=8))


def test_bad_options_still_raise_transformers_errors(model, batch):
    moegraph.enable(model)
    with pytest.raises(ValueError, match="temperature"):
        model.generate(**batch, max_new_tokens=2, do_sample=True, temperature=0.0)
    with pytest.warns(match="max_new_tokns"), pytest.raises(ValueError, match="max_new_tokns"):
        model.generate(**batch, max_new_tokns=2)
