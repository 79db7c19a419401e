"""`moegraph serve` in a process of its own, as the official client sees it."""

import asyncio
import json
import re
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import openai
import pytest
import torch
import transformers

import manual
from moegraph.tools.bench import harness, machine, serving
from moegraph.tools.bench.cases import Case
from moegraph.tools.bench.servers import Server, as_tokens, as_words, save_with_words
from moegraph.tools.bench.timing import LEAST_ROUNDS, Stopwatch
from serving_reference import POISON, answer, needs_the_server, poisoned, prompt
from tiny_models import VOCABULARY

pytestmark = needs_the_server

# The longer prompts take several steps, and fill blocks that later requests share.
OPTIONS = ["--device=cpu", "--cb-block-size=8", "--cb-num-blocks=512", "--cb-max-batch-tokens=32"]
MIXED = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1.2, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 1.0, "top_k": 10 * VOCABULARY},
    {"temperature": 0, "repetition_penalty": 3.0},
    {"temperature": 1.3, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "presence_penalty": 2.0},
]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return poisoned("mixtral")


@pytest.fixture(scope="module")
def servers(model, tmp_path_factory):
    """By the flag. They start side by side."""
    folder = tmp_path_factory.mktemp("checkpoint")
    save_with_words(model, folder)
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "127.0.0.1")
        yield {on: stack.enter_context(Server(folder, OPTIONS, flag=on)) for on in (True, False)}


@pytest.fixture(scope="module")
def server(servers):
    return servers[True]


def connect(server, kind=openai.OpenAI):
    url = "http://{}:{}/v1".format(*server.address())
    return kind(base_url=url, api_key="none", max_retries=0, timeout=120)


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def stats(server):
    with closing(HTTPConnection(*server.address())) as connection:
        connection.request("GET", "/moegraph/stats")
        return json.load(connection.getresponse())


def chat(server, tokens, count, **fields):
    messages = [{"role": "user", "content": as_words(tokens)}]
    return {"model": server.model, "messages": messages, "max_tokens": count, "extra_body": fields}


def ask(client, request):
    return as_tokens(client.chat.completions.create(**request).choices[0].message.content)


def ask_at_once(server, requests):
    """Every third streams. Returns the tokens of each request, or its error."""

    async def one(client, request, stream):
        reply = await client.chat.completions.create(**request, stream=stream)
        if stream:
            return as_tokens("".join([c.choices[0].delta.content or "" async for c in reply]))
        return as_tokens(reply.choices[0].message.content)

    async def all_of_them():
        async with connect(server, openai.AsyncOpenAI) as client:
            calls = (one(client, request, at % 3 == 0) for at, request in enumerate(requests))
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(all_of_them())


def hold_open(client, server):
    """A stream that stays in the batch until it is closed."""
    stream = client.chat.completions.create(**chat(server, [5, 6], 4000), stream=True)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return stream


def test_it_listens_on_loopback_and_logs_what_is_active(server):
    assert server.address()[0] == "127.0.0.1"
    table = server.log().partition(f"moegraph in transformers {transformers.__version__}:\n")[2]
    rows = [line.split()[:2] for line in table.splitlines()[:4]]
    assert rows == [[part, "active"] for part in ("gate", "alignment", "sampler", "graphs")]
    assert "up to 32 tokens" in table


def test_greedy_answers_equal_those_with_the_flag_off(servers):
    requests = [chat(servers[True], prompt(1 + 6 * at, at), 12, temperature=0) for at in range(12)]
    before = stats(servers[True])
    on, off = (ask_at_once(servers[flag], requests) for flag in (True, False))
    assert on == off
    assert all(len(tokens) == 12 for tokens in on)
    after = stats(servers[True])
    assert after["replays"] - before["replays"] >= after["steps"] - before["steps"] >= 12
    assert after["eager_runs"] == 0


def test_a_stream_comes_token_by_token_and_ends_with_its_usage(model, server, client):
    request = chat(server, prompt(5, 0), 9, temperature=0.9, seed=4)
    chunks = list(client.chat.completions.create(**request, stream=True))
    pieces = [as_tokens(chunk.choices[0].delta.content) for chunk in chunks[1:-1]]
    assert pieces == [[token] for token in answer(model, prompt(5, 0), 9, 0.9, seed=4)]
    assert chunks[-1].choices[0].finish_reason == "length"
    assert chunks[-1].usage.completion_tokens == 9


def test_64_requests_at_once_each_get_their_own_settings_and_seed(model, server):
    cases = [(prompt(2 + at % 40, at % 11), MIXED[at % 8] | {"seed": at}) for at in range(64)]
    answers = ask_at_once(server, [chat(server, tokens, 6, **fields) for tokens, fields in cases])
    assert answers == [answer(model, tokens, 6, **fields) for tokens, fields in cases]
    assert len(set(map(tuple, answers))) > 48


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client's, of /v1/completions.
def test_the_other_endpoints_take_settings_too(model, server, client):
    fields = {"temperature": 1.4, "top_k": 20, "seed": 2**64 - 1}
    request = {"model": server.model, "extra_body": fields}
    words = as_words(prompt(4, 1))
    completion = client.completions.create(prompt=words, max_tokens=7, **request)
    response = client.responses.create(input=words, max_output_tokens=7, stream=False, **request)
    config = json.dumps(fields | {"max_new_tokens": 7})
    by_config = ask(client, chat(server, prompt(4, 1), None, generation_config=config))
    expected = answer(model, prompt(4, 1), 7, **fields)
    assert as_tokens(completion.choices[0].text) == expected
    assert as_tokens(response.output_text) == by_config == expected


def test_a_seed_does_not_reach_the_requests_that_follow(server, client):
    def unseeded_after_a_seed():
        ask(client, chat(server, [3], 1, seed=1))
        return ask(client, chat(server, [3], 16, temperature=5))

    assert unseeded_after_a_seed() != unseeded_after_a_seed()


@pytest.mark.parametrize("top_k", [VOCABULARY + 1, 2**31, 10**30, -1])
def test_a_top_k_past_the_vocabulary_keeps_every_token(model, server, client, top_k):
    request = chat(server, prompt(3, 2), 8, temperature=4, seed=3, top_k=top_k)
    assert ask(client, request) == answer(model, prompt(3, 2), 8, 4, seed=3)


def test_bias_penalty_and_stop_mean_what_they_do_in_generate(model, server):
    tokens = prompt(6, 3)
    plain = answer(model, tokens, 10)
    options = [
        ({}, {}),
        ({"frequency_penalty": -0.75}, {"repetition_penalty": 0.25}),
        ({"logit_bias": {str(plain[0]): -100.0}}, {"sequence_bias": {(plain[0],): -100.0}}),
        (
            {"logit_bias": {"9": 20.0}, "frequency_penalty": 9.0},
            {"sequence_bias": {(9,): 20.0}, "repetition_penalty": 10.0},
        ),
    ]
    expected = [
        model.generate(torch.tensor([tokens]), max_new_tokens=10, **keywords)[0, 6:].tolist()
        for _, keywords in options
    ]
    assert len(set(map(tuple, expected))) == len(options)
    requests = [chat(server, tokens, 10, temperature=0, **fields) for fields, _ in options]
    sampled = answer(model, tokens, 10, 3.0, seed=1)
    stop = ["x", as_words(sampled[3:5])]
    requests.append(chat(server, tokens, 10, temperature=3, seed=1, stop=stop))
    assert ask_at_once(server, requests) == [*expected, sampled[:5]]


def test_a_client_that_hangs_up_frees_its_place_and_changes_no_other(model, server, client):
    before = stats(server)
    leaver = hold_open(client, server)
    request = chat(server, prompt(4, 4), 40, temperature=1.1, seed=8)
    stayer = client.chat.completions.create(**request, stream=True)
    leaver.close()
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stayer)
    assert as_tokens(text) == answer(model, prompt(4, 4), 40, 1.1, seed=8)
    while stats(server)["active_requests"]:
        time.sleep(0.01)
    assert stats(server)["steps"] - before["steps"] < 4000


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
    with hold_open(client, server):
        answers = ask_at_once(server, requests)
    assert answers[3:] == [answer(model, tokens, 6, **fields) for tokens, fields in sound]
    assert [type(error) for error in answers[:3]] == [
        openai.APIError,
        *[openai.InternalServerError] * 2,
    ]
    assert all("NaN" in str(error.body) for error in answers[:3])
    after = stats(server)
    assert after["failed_requests"] - before["failed_requests"] == 3
    assert after["empty_rows"] - before["empty_rows"] >= 1
    assert server.log().count("ends: the model gave this request NaN") == 3
    # Its blocks of the cache were not kept for a later request to go on from.
    with pytest.raises(openai.InternalServerError):
        ask(client, requests[1])


@pytest.mark.parametrize(
    ("tokens", "fields", "message"),
    [
        ([3], {"temperature": -1}, "temperature is -1.0; accepted is a number from 0"),
        ([3], {"top_p": 1.5}, "top_p is 1.5"),
        ([3], {"top_k": "many"}, "top_k is 'many'; accepted is an integer"),
        ([3], {"seed": 2**64}, "seed is"),
        ([3], {"frequency_penalty": -2}, "repetition_penalty is -1.0"),
        ([3], {"max_tokens": 0}, "max_new_tokens is 0"),
        ([3], {"stop": [""]}, "stop is"),
        ([3], {"logit_bias": {"5000": 1.0}}, "vocabulary size"),
        ([3], {"generation_config": "{"}, "Expecting property name"),
        ([3], {"generation_config": '{"eos_token_id": ["x"]}'}, "eos_token_id is"),
        ([], {}, "the prompt has no tokens"),
        ([3] * 5000, {}, "the cache holds 4080"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_by_name(server, client, tokens, fields, message, stream):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(**chat(server, tokens, 4, **fields), stream=stream)


def test_the_benchmark_checks_and_times_both_servers(model, servers):
    def build():
        trial = serving.trial(model, servers.get, "greedy", clients=2, new_tokens=3)
        for prompts in trial.inputs:
            prompts.clamp_(max=POISON - 1)
        return trial

    floor = machine.Floor(bytes_per_second=1.0, launch_seconds=1.0)
    outcome = harness.measure(Case("serve tiny", build), Stopwatch(LEAST_ROUNDS), floor)
    assert [(side.status, side.reason) for side in outcome.sides] == [("ok", "")] * 2
    assert all(len(side.figures) == 3 and min(side.figures.values()) > 0 for side in outcome.sides)


def test_the_manuals_client_gets_an_answer(server):
    (block,) = manual.of_kind("client")
    code, replaced = re.subn(r"127\.0\.0\.1:8000", "{}:{}".format(*server.address()), block.code)
    assert replaced == 1
    names = {}
    block._replace(code=re.sub(r'model=".*"', f"model={server.model!r}", code)).run(names)
    names["client"].close()
    assert len(as_tokens(names["reply"].choices[0].message.content)) == 20


def test_ctrl_c_ends_the_process(server):
    """The last test of this server."""
    server.address()
    assert server.interrupt() in (0, 130)
