"""What the endpoints share: from a request's fields to its prompt and its jobs."""

import asyncio
import copy
import inspect
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.utils import (
    BaseHandler,
    Modality,
    build_response_parser,
    prompt_length,
)

from moegraph.engines.transformers.serve.api.compiler import Compiler
from moegraph.engines.transformers.serve.api.fields import Ask, Sampling
from moegraph.engines.transformers.serve.api.text import Decoder
from moegraph.engines.transformers.serve.job import Job

A = TypeVar("A", bound=Ask)
Inputs = dict[str, Any]

# Real text has about four. Tokenising takes over a hundred times a text's size in memory.
_BYTES_A_TOKEN = 16
_LONG_PROMPT_BYTES = 32 << 10
_CONTEXT_IF_UNKNOWN = 1 << 17
_DEFAULT_NEW_TOKENS = 1024
_MOST_BANS = 4096  # Each answer builds processors of its own, while other jobs wait.
_ASK_FOR_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
_SEED_STEP = 0x9E3779B97F4A7C15  # between the n answers to a prompt
_KEPT = ("name", "reasoning_content")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = {
    Modality.LLM: (),
    Modality.VLM: ("image_url", "input_image", "video_url"),
    Modality.MULTIMODAL: ("image_url", "input_image", "video_url", "audio_url", "input_audio"),
}
# They would choose another template, or another form of the prompt.
_NOT_FOR_TEMPLATES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_NOT_FOR_TEMPLATES -= {"documents"}

_long_prompts = ThreadPoolExecutor(1, "long-prompts")  # so that short ones do not wait for them
_compiler_for = cache(Compiler)  # one for all endpoints


class Endpoint(BaseHandler):
    @cached_property
    def engine(self) -> Any:
        return self.model_manager.get_engine(None)

    @cached_property
    def context_length(self) -> int:
        return self.generation_state.context_length(self.engine.model_config) or _CONTEXT_IF_UNKNOWN

    @property
    def most_prompt_bytes(self) -> int:
        return _BYTES_A_TOKEN * self.context_length

    @property
    def tokenizer(self) -> Any:
        return getattr(self.engine.processor, "tokenizer", self.engine.processor)

    @property
    def compiler(self) -> Compiler:
        return _compiler_for(self.tokenizer, self._vocab_size)

    async def token_bytes(self) -> list[bytes]:
        return await asyncio.to_thread(lambda: self.compiler.token_bytes)

    @cached_property
    def _vocab_size(self) -> int:
        return int(self.engine.model_config.get_text_config().vocab_size)

    def read(self, kind: type[A], body: dict[str, Any]) -> A:
        try:
            json.dumps(body, ensure_ascii=False).encode()
        except UnicodeEncodeError:  # JSON can spell half of a surrogate pair.
            raise ValueError("the request holds a string that is not valid Unicode") from None
        ask = kind.read(body, self._vocab_size)
        self.model_manager.get_engine(ask.model)  # refuses any other
        return ask

    async def tokenize(self, field: str, size: int, tokenize: Callable[[], Any]) -> Inputs:
        """`size` is that of the prompt's text, in bytes."""
        if size > self.most_prompt_bytes:
            raise ValueError(
                f"{field}: the text has {size} bytes; accepted are {self.most_prompt_bytes}, for a "
                f"context of {self.context_length} tokens"
            )
        thread = _long_prompts if size > _LONG_PROMPT_BYTES else self._tokenizer_thread
        try:
            inputs = dict(await asyncio.get_running_loop().run_in_executor(thread, tokenize))
        except Exception as error:  # A template raises all kinds, for messages that do not fit it.
            raise ValueError(f"{field}: {type(error).__name__}: {error}") from None
        if (length := prompt_length(inputs)) >= self.context_length:
            raise ValueError(
                f"{field}: the prompt has {length} tokens, and the context holds "
                f"{self.context_length}, with the answer"
            )
        return inputs

    async def render(self, field: str, messages: list[Any], options: dict[str, Any]) -> Inputs:
        """`options` are the request's "tools" and "chat_template_kwargs"."""
        if barred := _NOT_FOR_TEMPLATES.intersection(options["chat_template_kwargs"]):
            raise ValueError(f"chat_template_kwargs: {min(barred)} is not supported")
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        texts = [m | {"content": self._text_in(field, m.get("content"))} for m in messages]
        size = len(json.dumps([texts, options], ensure_ascii=False).encode())
        engine = self.engine
        return await self.tokenize(
            field, size, lambda: self.render_messages(engine, messages, options)
        )

    def _text_in(self, field: str, content: Any) -> Any:
        """Refuses the parts that the model cannot take, which the server would leave out."""
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind not in (*_TEXT_PARTS, *_MEDIA_PARTS[self.engine.modality]):
                raise ValueError(f"{field}: the model takes no part of the type {kind!r:.64}")
            if kind not in _TEXT_PARTS and not _is_not_a_file(part):
                raise ValueError(f"{field}: a part's URL must start with http, https or data")
        return [part for part in content if part["type"] in _TEXT_PARTS]

    def jobs(self, ask: Ask, inputs: Inputs, length: int | None, n: int, **more: Any) -> list[Job]:
        """For n answers of up to `length` tokens. `more` are further fields of a job."""
        asked = ask.generation_config.model_dump(exclude_none=True)
        asked |= ask.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        seed, presence_penalty = asked.pop("seed", None), asked.pop("presence_penalty", 0.0)
        config = copy.copy(self.engine.generation_config)
        if _ASK_FOR_SAMPLING & asked.keys():  # also of a model that is greedy by default
            config.do_sample = True
        vars(config).update(asked, stop_strings=None)
        config.do_sample = bool(config.do_sample) and (
            config.temperature is None or config.temperature >= 1e-5
        )
        config.top_k = min(max(config.top_k or 0, 0), self._vocab_size)
        length = length or asked.get("max_new_tokens")
        length = length or max(config.max_new_tokens or 0, _DEFAULT_NEW_TOKENS)
        config.max_new_tokens = min(length, self.context_length - prompt_length(inputs))
        job = Job(config, seed, ask.frequency_penalty, presence_penalty, ask.logit_bias, **more)
        if seed is None:
            return [job] * n
        return [replace(job, seed=(seed + at * _SEED_STEP) % 2**64) for at in range(n)]

    def check_bans(self, ask: Ask, answers: int) -> None:
        if answers * ask.generation_config.entries > _MOST_BANS:
            raise ValueError(
                f"generation_config: its lists have over {_MOST_BANS} entries in all answers"
            )

    def chat_decoder(self, inputs: Inputs, job: Job, tools: list[dict[str, Any]]) -> Decoder:
        """A grammar leaves the model none of its own marks."""
        marked = self.engine.processor, self.engine.model_config, inputs["input_ids"], tools or None
        return Decoder(self.tokenizer, None if job.grammar else build_response_parser(*marked))

    @staticmethod
    def get_processor_inputs_from_messages(messages: list[Any], modality: Modality) -> list[Any]:
        """With what transformers drops: names, reasoning, and the text beside a call."""
        convert = BaseHandler.get_processor_inputs_from_messages
        texts = convert([each | {"tool_calls": None} for each in messages], modality)
        return [
            converted | text | {name: given[name] for name in _KEPT if given.get(name)}
            for given, converted, text in zip(
                messages, convert(messages, modality), texts, strict=True
            )
        ]

    def stops(self, ask: Ask) -> list[str]:
        given = (ask.stop, ask.generation_config.stop_strings)
        own = self.engine.generation_config.stop_strings or []
        return next((s for s in given if s is not None), [own] if isinstance(own, str) else own)


def _is_not_a_file(part: dict[str, Any]) -> bool:
    """transformers would take any other URL for a path on the server."""
    source = part.get("image_url" if part["type"] == "input_image" else part["type"])
    if isinstance(source, dict) and part["type"] == "input_audio":
        return bool(source.get("format"))  # Its data then goes into a data URL.
    url = source.get("url") if isinstance(source, dict) else source
    return isinstance(url, str) and url.startswith(("http://", "https://", "data:"))
