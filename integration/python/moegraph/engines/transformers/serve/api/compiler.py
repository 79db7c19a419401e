"""Compiles grammars, each in a process of its own: a small schema can crash or stall xgrammar."""

import asyncio
import multiprocessing
import re
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from multiprocessing.connection import Connection
from typing import Any

import psutil
import xgrammar

from moegraph.engines.transformers.serve.api.grammars import Grammar
from moegraph.engines.transformers.serve.grammar import vocabulary

_MOST_SECONDS, _MOST_MEMORY, _MOST_COMPILED_BYTES = 10, 1 << 30, 16 << 20
_JSON_BYTES = b'{}[]":,.- 0123456789'

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


class Compiler:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._threads = ThreadPoolExecutor(2, "grammars")  # A slow one leaves room for others.
        self._recent = lru_cache(32)(self._compile)

    async def compiled(self, grammar: Grammar | None) -> str | None:
        """In xgrammar's JSON. Raises ValueError if it cannot be enforced."""
        if grammar is None:
            return None
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, self._recent, grammar.structural_tag)
        except ValueError as error:
            raise ValueError(f"{grammar.asked_by}: {error}") from None

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return list(self._vocabulary.decoded_vocab)

    @cached_property
    def _vocabulary(self) -> xgrammar.TokenizerInfo:
        return vocabulary(self._tokenizer, self._vocab_size)

    def _compile(self, tag: str) -> str:
        # With a token for each byte that it may need, no answer runs into a dead end.
        single = {token[0] for token in self.token_bytes if len(token) == 1}
        if missing := set(_JSON_BYTES + tag.encode()) - single:
            raise ValueError(f"the model's vocabulary cannot spell {bytes([min(missing)])!r}")
        reader, writer = _processes.Pipe(duplex=False)
        arguments = self._vocabulary.serialize_json(), tag, writer
        process = _processes.Process(target=_compile_within_limits, args=arguments, daemon=True)
        with reader:
            with writer:
                process.start()
            try:
                result: str | ValueError = reader.recv()
            except EOFError:
                result = ValueError("the schema is too complex to compile")
        process.join()
        if isinstance(result, ValueError):
            raise result
        return result


def _compile_within_limits(vocabulary_json: str, tag: str, result: Connection) -> None:
    tokens = xgrammar.TokenizerInfo.deserialize_json(vocabulary_json)
    compiler = xgrammar.GrammarCompiler(tokens, max_threads=1, cache_enabled=False)
    memory = psutil.Process().memory_info().vms + _MOST_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(_MOST_SECONDS)
    try:
        compiled = compiler.compile_structural_tag(tag).serialize_json()
    except Exception as error:
        reason = re.sub(r"\[[\d:]+\] \S+:\d+: ", "", str(error))  # a time and a source line
        result.send(ValueError(reason.strip()[:500]))
        return
    if len(compiled) <= _MOST_COMPILED_BYTES:
        result.send(compiled)
