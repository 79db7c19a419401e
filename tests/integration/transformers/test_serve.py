"""`moegraph serve` in a process of its own, as the official client sees it."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
import transformers

from moegraph.tools.bench import harness, machine, serving
from moegraph.tools.bench.cases import Case
from moegraph.tools.bench.servers import Server, as_tokens, as_words, save_with_words
from moegraph.tools.bench.timing import LEAST_ROUNDS, Stopwatch
from serving_clients import MODES, ask, ask_at_once, chat, connect, post, started, stats
from serving_reference import POISON, answer, poisoned, prompt
from tiny_models import VOCABULARY

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning"
)  # the client's, of completions

CONTEXT = 6000
MIXED = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1.2, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 1.0, "top_k": 10 * VOCABULARY, "frequency_penalty": 0.8},
    {"temperature": 0, "repetition_penalty": 3.0},
    {"temperature": 1.3, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "presence_penalty": 2.0},
]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return poisoned("mixtral", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def servers(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    save_with_words(model, folder)
    with started(folder, *MODES, "flag-off") as servers:
        yield servers


@pytest.fixture(params=MODES)
def server(request, servers):
    return servers[request.param]


@pytest.fixture
def batched(servers):
    return servers["batched"]


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def wait_until_idle(server):
    while stats(server)["active_requests"]:
        time.sleep(0.01)


def test_it_listens_on_loopback_and_logs_what_is_active(batched):
    assert batched.address()[0] == "127.0.0.1"
    table = batched.log().partition(f"moegraph in transformers {transformers.__version__}:\n")[2]
    rows = [line.split()[:2] for line in table.splitlines()[:4]]
    assert rows == [[part, "active"] for part in ("gate", "alignment", "sampler", "graphs")]
    assert "up to 32 tokens" in table


def test_greedy_answers_equal_those_with_the_flag_off(servers, server):
    requests = [chat(server, prompt(1 + 6 * at, at), 12, temperature=0) for at in range(12)]
    before = stats(server)
    on, off = (ask_at_once(each, requests) for each in (server, servers["flag-off"]))
    assert on == off
    assert all(len(tokens) == 12 for tokens in on)
    after = stats(server)
    assert after["replays"] - before["replays"] >= 12
    assert after["eager_runs"] == before["eager_runs"]


def test_a_stream_comes_token_by_token_and_ends_with_its_usage(model, server, client):
    request = chat(server, prompt(5, 0), 9, temperature=0.9, seed=4)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, usage = client.chat.completions.create(**request, **options)
    pieces = [as_tokens(chunk.choices[0].delta.content) for chunk in chunks]
    assert pieces == [[token] for token in answer(model, prompt(5, 0), 9, 0.9, seed=4)]
    assert (chunks[0].choices[0].delta.role, last.choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert (usage.choices, usage.usage.prompt_tokens, usage.usage.completion_tokens) == ([], 5, 9)


def hang_up(server, stream, seconds):
    body = {"prompt": [5, 6], "max_tokens": CONTEXT, "n": 2, "stream": stream}
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}\r\n"
    with socket.create_connection(server.address()) as connection:
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n{text}".encode())
        while seconds is None and not stats(server)["active_requests"]:
            pass
        time.sleep(seconds or 0)


def test_128_requests_among_hang_ups_and_bad_ones_get_what_they_get_alone(model, server):
    cases = [(prompt(2 + at % 40, at % 11), MIXED[at % 8] | {"seed": at}) for at in range(128)]
    requests = [chat(server, tokens, 5, **fields) for tokens, fields in cases]
    requests[3::16] = [chat(server, [3, POISON], 5)] * 8
    requests[9::16] = [chat(server, [3], 5, top_p=7)] * 8
    with ThreadPoolExecutor(8) as threads:
        leavers = [threads.submit(hang_up, server, at % 2 == 0, at / 50) for at in range(16)]
        answers = ask_at_once(server, requests)
    assert not any(leaver.exception() for leaver in leavers)
    for at, (tokens, fields) in enumerate(cases):
        if at % 16 in (3, 9):
            assert ("NaN" if at % 16 == 3 else "top_p") in str(answers[at])
        else:
            assert answers[at] == answer(model, tokens, 5, **fields), at
    wait_until_idle(server)


def test_the_other_endpoints_take_settings_too(model, server, client):
    fields = {"temperature": 1.4, "top_k": 20, "seed": 2**64 - 1}
    request = {"model": server.model, "extra_body": fields}
    words = as_words(prompt(4, 1))
    completion = client.completions.create(prompt=words, max_tokens=7, **request)
    response = client.responses.create(input=words, max_output_tokens=7, stream=False, **request)
    events = client.responses.create(input=words, max_output_tokens=7, stream=True, **request)
    streamed = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    config = json.dumps(fields | {"max_new_tokens": 7})
    by_config = ask(client, chat(server, prompt(4, 1), None, generation_config=config))
    expected = answer(model, prompt(4, 1), 7, **fields)
    assert response.status == "incomplete"
    assert as_tokens(completion.choices[0].text) == expected
    assert as_tokens(response.output_text) == as_tokens(streamed) == by_config == expected


def test_a_seed_does_not_reach_the_requests_that_follow(server, client):
    def unseeded_after_a_seed():
        ask(client, chat(server, [3], 1, seed=1))
        return ask(client, chat(server, [3], 16, temperature=5))

    assert unseeded_after_a_seed() != unseeded_after_a_seed()


@pytest.mark.parametrize("top_k", [VOCABULARY + 1, 2**31, 10**30, -1])
def test_a_top_k_past_the_vocabulary_keeps_every_token(model, server, client, top_k):
    request = chat(server, prompt(3, 2), 8, temperature=4, seed=3, top_k=top_k)
    assert ask(client, request) == answer(model, prompt(3, 2), 8, 4, seed=3)


def test_penalties_and_biases_are_as_openai_defines_them(model, server, client):
    tokens, bias = prompt(6, 3), torch.zeros(VOCABULARY)
    bias[9], bias[answer(model, tokens, 1)] = 4, -100
    ids = list(tokens)
    for _ in range(16):
        counts = torch.tensor(ids[6:], dtype=torch.int64).bincount(minlength=VOCABULARY)
        logits = model(torch.tensor([ids])).logits[0, -1]
        ids.append(int((logits + bias + 0.6 * counts - 1.5 * (counts > 0)).argmax()))
    biases = {str(token): int(value) for token, value in enumerate(bias) if value}
    fields = {"logit_bias": biases, "frequency_penalty": -0.6, "presence_penalty": 1.5}
    request = chat(server, tokens, None, max_completion_tokens=16, **fields)
    assert ask(client, request) == ids[6:]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_its_stop_string(model, server, client, stream):
    text = as_words(answer(model, [3], 10, 3.0, seed=1))
    stop = " ".join(text.split()[3:5])[1:]
    request = {"model": server.model, "prompt": "w3", "temperature": 3, "seed": 1, "stream": stream}
    reply = client.completions.create(**request, max_tokens=4000, stop=["x", stop, text[:2] + "?"])
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == " " + text.partition(stop)[0]
    assert choices[-1].finish_reason == "stop"
    assert stream or reply.usage.completion_tokens == 5


def test_a_generation_config_may_ban_tokens_and_name_the_end(model, server, client):
    plain = answer(model, [3], 2)
    config = {"eos_token_id": plain[1], "transformers_version": "5"}
    request = chat(server, [3], 9, generation_config=json.dumps(config))
    (choice,) = client.chat.completions.create(**request).choices
    assert (as_tokens(choice.message.content), choice.finish_reason) == (plain[:1], "stop")
    config = {"min_new_tokens": 4, "eos_token_id": plain[1], "suppress_tokens": plain[:1]}
    expected = model.generate(torch.tensor([[3]]), max_new_tokens=4, **config)[0, 1:].tolist()
    assert ask(client, chat(server, [3], 4, generation_config=json.dumps(config))) == expected


def test_renormalising_hides_no_bias(server, client):
    fields = {"generation_config": '{"renormalize_logits": true}', "top_k": 2}
    assert ask(client, chat(server, [3], 2, logit_bias={"64": 100}, **fields)) == [64, 64]


def test_beam_search_is_served_in_turn_and_else_refused(model, servers):
    request = chat(servers["batched"], prompt(4, 0), 5, generation_config='{"num_beams": 3}')
    expected = model.generate(torch.tensor([prompt(4, 0)]), max_new_tokens=5, num_beams=3)
    assert ask_at_once(servers["in-turn"], [request]) == [expected[0, 4:].tolist()]
    assert "num_beams needs" in str(ask_at_once(servers["batched"], [request]))


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_gets_n_answers_in_order(model, server, client, stream):
    prompts = [prompt(3, 0), prompt(5, 1)]
    request = {"model": server.model, "n": 3, "temperature": 3, "seed": 5, "max_tokens": 6}

    def texts(given, **more):
        reply = client.completions.create(prompt=given, stream=stream, **request | more)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        return ["".join(c.text for c in choices if c.index == at) for at in range(6)]

    answers = texts(prompts)
    assert (
        answers
        == texts(list(map(as_words, prompts)))
        == texts(prompts[0])[:3] + texts(prompts[1])[:3]
    )
    assert len(set(answers[:3])) == len(set(answers[3:])) == 3
    assert list(map(as_tokens, answers[::3])) == [answer(model, each, 6, 3, 5) for each in prompts]
    assert texts(prompts, echo=True)[4] == as_words(prompts[1]) + answers[4]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_the_model_s_own(model, server, client, stream):
    tokens, fields = prompt(4, 2), {"temperature": 2.0, "seed": 1, "top_k": 50}
    drawn = answer(model, tokens, 5, **fields)
    right = model(torch.tensor([tokens + drawn])).logits[0, 3:-1].log_softmax(1)
    chosen, (best, best_ids) = right[range(5), drawn].tolist(), right.topk(3)

    request = chat(server, tokens, 5, logprobs=True, top_logprobs=3, **fields)
    reply = client.chat.completions.create(**request, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    assert [bytes(entry.bytes).decode() for entry in entries] == as_words(drawn).split()
    assert [entry.logprob for entry in entries] == pytest.approx(chosen, abs=1e-4)
    for entry, values, ids in zip(entries, best.tolist(), best_ids.tolist(), strict=True):
        assert [each.token for each in entry.top_logprobs] == as_words(ids).split()
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(values, abs=1e-4)

    request = {"model": server.model, "prompt": tokens, "max_tokens": 5, "extra_body": fields}
    legacy = client.completions.create(**request, logprobs=1).choices[0].logprobs
    assert legacy.token_logprobs == pytest.approx(chosen, abs=1e-4)
    shown = [{f"w{a}", f"w{b}"} for a, b in zip(drawn, best_ids[:, 0].tolist(), strict=True)]
    assert [set(each) for each in legacy.top_logprobs] == shown


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_dropped(server, stream):
    wait_until_idle(server)
    before = stats(server)["steps"]
    hang_up(server, stream, seconds=None)
    wait_until_idle(server)
    assert 0 <= stats(server)["steps"] - before < CONTEXT / 2


def test_an_answer_ends_with_the_context(servers):
    request = {"model": servers["in-turn"].model, "prompt": [3] * (CONTEXT - 2), "max_tokens": 9}
    with connect(servers["in-turn"]) as client:
        reply = client.completions.create(**request)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (2, "length")


def test_a_request_that_turns_nan_fails_alone_and_is_counted(model, server, client):
    shared = prompt(9, 5)
    sound = [([*shared, 2 + at], MIXED[at] | {"seed": at}) for at in range(8)]
    requests = [
        chat(server, [*shared, POISON], 6),  # This one streams.
        chat(server, [POISON, *shared], 6),
        chat(server, shared, 6, logit_bias={str(POISON): 1e9}),  # NaN after its first token.
        *(chat(server, tokens, 6, **fields) for tokens, fields in sound),
    ]
    before = stats(server)
    answers = ask_at_once(server, requests)
    assert answers[3:] == [answer(model, tokens, 6, **fields) for tokens, fields in sound]
    assert [type(error) for error in answers[:3]] == [
        openai.APIError,
        *[openai.InternalServerError] * 2,
    ]
    assert all("NaN" in str(error.body) for error in answers[:3])
    after = stats(server)
    assert after["failed_requests"] - before["failed_requests"] == 3
    # Its blocks of the cache were not kept for a later request to go on from.
    with pytest.raises(openai.InternalServerError):
        ask(client, requests[1])


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "add"}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": -1}, "temperature: Input should be greater than or equal to 0"),
        ({"top_p": 1.5}, "top_p: "),
        ({"top_k": "many"}, "top_k: Input should be a valid integer"),
        ({"seed": 2**64}, "seed: "),
        ({"frequency_penalty": 10**400}, "frequency_penalty: "),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"n": 129}, "n: .* 128"),
        ({"stop": [""]}, "stop.0: "),
        ({"stop": ["x"] * 17}, "stop: .* 16"),
        ({"logit_bias": {"5000": 1.0}}, "logit_bias.* the vocabulary has 96"),
        ({"logit_bias": {"five": 1.0}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs: it needs logprobs"),
        ({"generation_config": "{"}, "generation_config: Expecting property name"),
        ({"generation_config": '{"eos_token_id": ["x"]}'}, "generation_config.eos_token_id"),
        ({"generation_config": '{"custom_generate": "x"}'}, "custom_generate: it is not supported"),
        (
            {"generation_config": json.dumps({"bad_words_ids": [[3]] * 1025})},
            "bad_words_ids: .* 1024",
        ),
        ({"generation_config": '{"sequence_bias": [[1.5]]}'}, "generation_config: "),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template is not supported"),
        (
            {"generation_config": '{"typical_p": 0.5}', "top_k": 5, "logit_bias": {"5": 9}},
            "typical_p",
        ),
        ({"generation_config": json.dumps({"suppress_tokens": [3] * 99}), "n": 99}, "over 4096"),
        (
            {"messages": [{"role": "assistant", "audio": {"id": "x"}}]},
            "messages.0.audio: it is not",
        ),
        ({"audio": {"voice": "alloy"}}, "audio: it is not supported"),
        ({"store": True}, "store: "),
        ({"reasoning_effort": "low"}, "reasoning_effort: "),
        ({"model": "another"}, "pinned"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"content": "w3"}]}, "messages.0.role: "),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "no part of the type 'image_url'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages: KeyError"),
        ({"messages": [{"role": "user", "content": ""}]}, "the prompt has no tokens"),
        ({"messages": [{"role": "user", "content": "w3 " * CONTEXT}]}, "has 6000 tokens"),
        ({"messages": [{"role": "user", "content": "w" * 100_000}]}, "bytes; accepted are 96000"),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice: .* cannot spell"),
        ({"response_format": {"type": "json_object"}}, "response_format: .* cannot spell"),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_bad_request_is_refused_by_name(server, client, fields, message):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=message):
            client.chat.completions.create(**chat(server, [3], 4, **fields), stream=stream)


def test_a_prompt_past_the_cache_is_refused(batched):
    assert "the cache holds 4094" in str(ask_at_once(batched, [chat(batched, [3] * 5000, 4)]))


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", '{"prompt": "w3", "suffix": "w4"}', 400),
        ("/v1/completions", '{"prompt": "w3", "best_of": 2}', 400),
        ("/v1/completions", '{"prompt": [[3], [96]]}', 400),
        ("/v1/completions", '{"prompt": [[3], []]}', 400),
        ("/v1/completions", '{"prompt": [-1]}', 400),
        ("/v1/completions", '{"prompt": "", "echo": true}', 400),
        ("/v1/responses", '{"input": [{"role": "user"}, {"type": "other"}]}', 400),
        ("/v1/responses", '{"input": "w3", "tools": [{"type": "web_search"}]}', 400),
        ("/v1/completions", '{"prompt": [[3], [4]], "n": 65}', 400),
        ("/v1/completions", r'{"prompt": "w3", "stop": "\ud83d"}', 400),
        ("/v1/completions", '{"prompt": "w3", "temperature": NaN}', 400),
        ("/v1/completions", "[NaN]", 400),
        ("/v1/completions", b"\xff", 400),
        ("/v1/completions", "[" * 100_000, 400),
        ("/v1/completions", '{"prompt": "%s"}' % ("w3 " * 500_000), 413),
        ("/v1/completions", [b" " * 65536] * 20, 413),  # in chunks, with no length ahead
        ("/v1/responses", '{"input": [{"role": "user"}, {"type": "function_call"}]}', 400),
        ("/v1/responses", '{"input": "w3", "previous_response_id": "x"}', 400),
        ("/load_model", '{"model": "another"}', 400),
        ("/reset", "", 404),
    ],
    ids=lambda value: value if isinstance(value, int) else repr(value)[:50],
)
def test_bad_input_gets_a_4xx(server, path, body, status):
    assert post(server, path, body)[0] == status


def test_only_its_own_model_is_listed_or_loaded(server, client):
    assert [each.id for each in client.models.list()] == [server.model]
    assert "ready" in post(server, "/load_model", json.dumps({"model": server.model}))[1]


def test_the_benchmark_checks_and_times_both_servers(model, servers):
    by_flag = {True: servers["batched"], False: servers["flag-off"]}

    def build():
        prompts = torch.randint(model.config.vocab_size, (4, 12)).clamp(max=POISON - 1)
        return serving.trial(model, by_flag.get, "greedy", prompts, new_tokens=3)

    floor = machine.Floor(bytes_per_second=1.0, launch_seconds=1.0)
    outcome = harness.measure(Case("serve tiny", build), Stopwatch(LEAST_ROUNDS), floor)
    assert [(side.status, side.reason) for side in outcome.sides] == [("ok", "")] * 2
    assert all(len(side.figures) == 3 and min(side.figures.values()) > 0 for side in outcome.sides)


@pytest.mark.parametrize("mode", MODES)
def test_sigterm_ends_it_with_an_answer_under_way(tmp_path, mode):
    model = poisoned("mixtral", max_position_embeddings=10**6)
    save_with_words(model, tmp_path)
    with started(tmp_path, mode) as servers, connect(server := servers[mode]) as client:
        stream = client.chat.completions.create(**chat(server, [5], 10**6, n=128), stream=True)
        next(stream)
        (worker,) = [
            p
            for p in psutil.Process(server.process.pid).children()
            if "spawn_main" in str(p.cmdline())
        ]
        server.process.send_signal(signal.SIGTERM)
        # Without a limit of its own, it would go on for hours.
        assert server.process.wait(60) == -signal.SIGTERM
        worker.wait(60)
        stream.close()


@pytest.mark.exhaustive
def test_ctrl_c_ends_it_with_several_api_servers(model, tmp_path):
    save_with_words(model, tmp_path)
    with Server(
        tmp_path, ["--device=cpu", "--api-server-count=2", "--cb-max-batch-tokens=4"], flag=True
    ) as server:
        server.wait_for(lambda: server.log().count("startup complete") == 2, 600)
        request = json.dumps({"prompt": [3], "max_tokens": 3, "n": 2})
        reply = json.loads(post(server, "/v1/completions", request)[1])
        assert [as_tokens(each["text"]) for each in reply["choices"]] == [answer(model, [3], 3)] * 2
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
