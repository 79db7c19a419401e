"""Starts `moegraph serve` in either mode, and asks it as the official client does."""

import asyncio
import json
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import openai
import pytest

from moegraph.tools.bench.servers import Server, as_tokens, as_words

# The longer prompts take several steps, and fill blocks that later requests share.
_BATCHED = ["--cb-block-size=8", "--cb-num-blocks=512", "--cb-max-batch-tokens=32"]
_OPTIONS = {"batched": _BATCHED, "flag-off": _BATCHED, "in-turn": ["--no-continuous-batching"]}
MODES = ("batched", "in-turn")


@contextmanager
def started(folder, *names):
    """By name. They start side by side."""
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "127.0.0.1")
        yield {
            name: stack.enter_context(
                Server(folder, ["--device=cpu", *_OPTIONS[name]], flag=name != "flag-off")
            )
            for name in names
        }


def post(server, path, body):
    """`body` is sent as it is. Returns the status and the text."""
    with closing(HTTPConnection(*server.address(), timeout=120)) as connection:
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def connect(server, kind=openai.OpenAI):
    url = "http://{}:{}/v1".format(*server.address())
    return kind(base_url=url, api_key="none", max_retries=0, timeout=120)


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
