"""JSON and tool calls from a random model, whose tokens are single bytes."""

import asyncio
import json
import re
from types import SimpleNamespace

import openai
import pydantic
import pytest
import tokenizers
import torch
import transformers
from transformers.cli.serving.utils import Modality, build_response_parser

import manual
from moegraph.engines.transformers.serve.api.answer import Answer
from moegraph.engines.transformers.serve.api.compiler import Compiler
from moegraph.engines.transformers.serve.api.endpoint import Endpoint
from moegraph.engines.transformers.serve.api.fields import Function, ResponseFormat
from moegraph.engines.transformers.serve.api.grammars import Tools, grammar_of
from moegraph.engines.transformers.serve.api.text import CallFilter, Decoder
from moegraph.engines.transformers.serve.grammar import Grammars
from moegraph.engines.transformers.serve.job import Job, Token
from serving_clients import MODES, connect, started
from test_serve_engine import loops, request_for, serving
from tiny_models import build

END = 256


class Sky(pydantic.BaseModel):
    is_clear: bool


class Weather(pydantic.BaseModel):
    sky: Sky  # a $ref
    is_warm: bool


class Lamp(pydantic.BaseModel):
    is_on: bool


TOOLS = [openai.pydantic_function_tool(kind) for kind in (Weather, Lamp)]


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return tokenizer


def byte_model(device):
    torch.manual_seed(0)
    return build(
        "mixtral", device, vocab_size=END + 1, eos_token_id=END, max_position_embeddings=4096
    )


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    model = byte_model("cpu")
    model.generation_config.eos_token_id = END
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    with started(folder, *MODES) as servers:
        yield servers


@pytest.fixture(params=MODES)
def client(request, servers):
    with connect(servers[request.param]) as client:
        yield client


@pytest.fixture
def request_(servers):
    messages = [{"role": "user", "content": "Hi"}]
    return {"model": servers["batched"].model, "messages": messages, "temperature": 1.5, "seed": 1}


def test_each_answer_fits_the_schema(client, request_):
    reply = client.chat.completions.parse(**request_, response_format=Weather, n=6)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    assert len({choice.message.parsed.model_dump_json() for choice in reply.choices}) > 1
    response = client.responses.parse(model=request_["model"], input="Hi", text_format=Lamp)
    assert isinstance(response.output_parsed, Lamp)


def test_a_json_object_is_one(client, request_):
    closers = {str(token): 6 for token in byte_tokenizer()('"}')["input_ids"]}
    form = {"response_format": {"type": "json_object"}, "logit_bias": closers, "n": 4}
    for choice in client.chat.completions.create(**request_, **form).choices:
        assert isinstance(json.loads(choice.message.content), dict)


def test_a_required_call_comes_back_parsed(client, request_):
    reply = client.chat.completions.parse(**request_, tools=TOOLS, tool_choice="required", n=8)
    assert {(c.finish_reason, c.message.content) for c in reply.choices} == {("tool_calls", None)}
    calls = [choice.message.tool_calls for choice in reply.choices]
    assert {type(c.function.parsed_arguments) for each in calls for c in each} == {Weather, Lamp}
    assert max(map(len, calls)) > 1
    single = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "n": 8}
    reply = client.chat.completions.parse(**request_, **single)
    assert {len(choice.message.tool_calls) for choice in reply.choices} == {1}


def test_a_named_call_is_streamed(client, request_):
    named = {"type": "function", "function": {"name": "Lamp"}}
    with client.chat.completions.stream(**request_, tools=TOOLS, tool_choice=named) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lamp)


def test_a_call_that_is_cut_short_is_none(client, request_):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 9}
    (choice,) = client.chat.completions.create(**request_, **fields).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_the_manuals_client_gets_its_answers(servers):
    server, names = servers["batched"], {}
    for block in manual.of_kind("client"):
        code = block.code.replace("127.0.0.1:8000", "{}:{}".format(*server.address()))
        block._replace(code=re.sub(r'model=".*"', f"model={server.model!r}", code)).run(names)
        assert names["reply"].usage.completion_tokens > 0
    names["client"].close()
    assert isinstance(names["verdict"].is_prime, bool)


def doubling(depth):
    """A few hundred bytes, which xgrammar unfolds into 2 ** depth rules."""
    return {"type": ["array", "array"], "items": doubling(depth - 1)} if depth else {}


def schema(body, **more):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": body, **more}}
    return {"response_format": form}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (schema({"type": "thing"}), "response_format: "),
        (schema({"$ref": "#/nowhere"}), "response_format: "),
        (schema({"items": {"not": {}}}, strict=True), "not cannot be enforced"),
        (
            schema({"type": "string", "pattern": "a+", "minLength": 9}, strict=True),
            "minLength beside",
        ),
        (schema({"type": "object", "required": ["a"]}, strict=True), "required without"),
        (schema({"type": "string", "pattern": "(" * 30000 + "a" + ")" * 30000}), "too complex"),
        (schema(doubling(24)), "response_format: "),
        (schema({"const": "x" * 70_000}), "the schemas take"),
        ({"tools": TOOLS}, "strict is enforced only if"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "among"),
    ],
    ids=range(10),
)
def test_what_cannot_be_enforced_is_refused(client, request_, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(**request_, **fields, stream=True)
    assert client.chat.completions.parse(**request_, response_format=Lamp).choices[0].message.parsed


def said(text, tools=(), **options):
    """What a client is told of a Qwen model's answer, and why that ended."""
    tokenizer, items = byte_tokenizer(), []
    parser = build_response_parser(tokenizer, transformers.Qwen3MoeConfig(), [0])
    functions = [Function(name=name) for name in tools]

    async def send(_, __, answer):
        for token in [*tokenizer.encode(text), END]:
            answer.put_token(Token(token))

    async def run():
        job, engine = Job(SimpleNamespace(eos_token_id=END)), SimpleNamespace(_send_request=send)
        offered = Tools(functions, False, options.get("is_single", False))
        answer = Answer(engine, {}, job, Decoder(tokenizer, parser), [], items.append, offered)
        await answer._task
        return answer.finish_reason

    reason = asyncio.run(run())
    assert items.pop() is None
    calls = [item.name for item in items if not isinstance(item, str)]
    return "".join(item for item in items if type(item) is str), calls, reason


def test_a_response_template_s_calls_are_checked():
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    assert said("<think>Hm.</think>Yes") == ("Yes", [], "stop")
    assert said(call * 2, ["f"]) == ("", ["f", "f"], "tool_calls")
    assert said(call * 2, ["f"], is_single=True) == ("", ["f"], "tool_calls")
    assert said(call, ["g"]) == ('{"name": "f", "arguments": {}}', [], "stop")
    for malformed in ('<tool_call>{"name": "f"}</tool_call> so', "<tool_call>{f</tool_call> so"):
        assert said(malformed, ["f"]) == (malformed, [], "stop")


def test_a_message_reaches_the_template_whole():
    call = {"function": {"name": "f", "arguments": "{}"}}
    message = {"role": "assistant", "content": "So:", "name": "Al", "tool_calls": [call]}
    (converted,) = Endpoint.get_processor_inputs_from_messages([message], Modality.LLM)
    assert converted == message | {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (' [{"name": "a", "arguments": {"x": "é"}}]', [("a", '{"x": "é"}')]),
        ('{"name": "a", "arguments": {}}', [("a", "{}")]),
        ('[{"name": "b", "arguments": {}}]', []),
        ("[1] is a footnote", []),
        ('<tool_call>[{"arguments": {}, "name": "a"}]', [("a", "{}")]),
        ("<tool> is a tag", []),
        ("Hello", []),
    ],
)
def test_a_model_s_own_json_calls_are_told_from_its_prose(text, calls):
    holder = CallFilter(["a"])
    items = [*map(holder.feed, text), *holder.flush()]
    assert [(item.name, item.arguments) for item in items if not isinstance(item, str)] == calls
    assert "".join(item for item in items if isinstance(item, str)) == ("" if calls else text)


@loops
def test_a_grammar_holds_through_eviction(device, loop):
    model, tokenizer = byte_model(device), byte_tokenizer()
    form = schema({"type": "string", "pattern": "^[ab]{10}[0-9]{10}$"})["response_format"]
    grammars, compiler = Grammars(tokenizer, END + 1), Compiler(tokenizer, END + 1)
    grammar = asyncio.run(compiler.compiled(grammar_of(ResponseFormat.read(form))))
    with serving(model, num_blocks=12, **loop) as engine:
        for at in range(4):
            matcher = grammars.matcher(grammar, [END])
            engine.add(request_for(model, at, [at], 30, matcher, seed=at, eos_token_id=END))
        results = [engine.manager.get_result(timeout=120) for _ in range(4)]
    for result in results:
        text = json.loads(tokenizer.decode(result.generated_tokens, skip_special_tokens=True))
        assert set(text[:10]) <= set("ab") and text[10:].isdigit() and len(text) == 20
