"""/v1/completions"""

from functools import partial
from typing import Any

from starlette.responses import Response
from transformers.cli.serving.utils import prompt_length

from moegraph.engines.transformers.serve.api.answer import Answer, Item
from moegraph.engines.transformers.serve.api.choices import Start, reply
from moegraph.engines.transformers.serve.api.endpoint import Endpoint, Inputs
from moegraph.engines.transformers.serve.api.fields import MOST_ANSWERS, Completion
from moegraph.engines.transformers.serve.api.text import Decoder
from moegraph.engines.transformers.serve.job import Token


class CompletionsEndpoint(Endpoint):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        ask, engine = self.read(Completion, body), self.engine
        prompts = _prompts_of(ask)
        if ask.best_of not in (None, ask.n):
            raise ValueError("best_of: more than n is not supported")
        if ask.echo and ask.logprobs is not None:
            raise ValueError("echo: the prompt's logprobs are not supported")
        self.check_bans(ask, len(prompts) * ask.n)
        token_bytes = None if ask.logprobs is None else await self.token_bytes()

        starts: list[Start] = []
        writers, prompt_tokens = [], 0
        for prompt in prompts:
            inputs = await self._inputs(prompt)
            prompt_tokens += prompt_length(inputs)
            text = prompt if isinstance(prompt, str) else ""
            if ask.echo and isinstance(prompt, list):
                text = await self.run_in_thread(self.tokenizer.decode, prompt)
            jobs = self.jobs(ask, inputs, ask.max_tokens, ask.n, top_logprobs=ask.logprobs)
            self._log_request(
                request_id, engine, inputs, jobs[0].config.to_diff_dict(), ask.stream, body
            )
            for job in jobs:
                decoder = Decoder(self.tokenizer, before=inputs["input_ids"][-4:])
                starts.append(partial(Answer, engine, inputs, job, decoder, self.stops(ask)))
            writers += [_Writer(text if ask.echo else "", len(text), token_bytes) for _ in jobs]
        head = {"id": request_id, "object": "text_completion", "model": engine.model_id}
        return await reply(ask, head, prompt_tokens, starts, writers)

    async def _inputs(self, prompt: str | list[int]) -> Inputs:
        if isinstance(prompt, list):
            return await self.tokenize("prompt", 0, lambda: {"input_ids": prompt})
        size, encode = len(prompt.encode()), self.tokenizer.encode
        return await self.tokenize("prompt", size, lambda: {"input_ids": encode(prompt)})


def _prompts_of(ask: Completion) -> list[Any]:
    given = ask.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts: list[Any] = [given] if is_one else list(given)
    if len(prompts) * ask.n > MOST_ANSWERS:
        raise ValueError(f"prompt: with n, it asks for more than {MOST_ANSWERS} answers")
    return prompts


class _Writer:
    def __init__(self, echo: str, offset: int, token_bytes: list[bytes] | None) -> None:
        """`offset` is where the answer starts, in the prompt's text followed by it."""
        self._items: list[Item] = [echo]
        self._offset, self._token_bytes = offset, token_bytes

    def add(self, item: Item) -> None:
        self._items.append(item)

    def take(self, is_chunk: bool) -> dict[str, Any]:
        items, self._items = self._items, []
        text = "".join(item for item in items if isinstance(item, str))
        tokens = [item for item in items if isinstance(item, Token)]
        return {"text": text, "logprobs": self._scores(tokens) if self._token_bytes else None}

    def _scores(self, tokens: list[Token]) -> dict[str, Any]:
        def spelt(token_id: int) -> str:
            assert self._token_bytes
            return self._token_bytes[token_id].decode(errors="backslashreplace")

        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(spelt(token.id))
        return {
            "tokens": [spelt(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {spelt(each): logprob for each, logprob in (*token.top, token[:2])}
                for token in tokens
            ],
            "text_offset": offsets,
        }
