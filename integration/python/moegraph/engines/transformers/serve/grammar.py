"""Holds an answer to a grammar, with xgrammar's token masks."""

from functools import cached_property, lru_cache
from typing import Any

import xgrammar
from torch import Tensor


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, compiled: xgrammar.CompiledGrammar, ends: list[int]) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled, override_stop_tokens=ends)
        self._tokens: list[int] = []

    def fill_mask(self, answer: list[int], masks: Tensor, row: int) -> None:
        """Leaves the row as it is after the answer's end, where the draw will be dropped."""
        # The loop may have dropped the last token, to draw it again after an eviction.
        if (taken := len(self._tokens)) and answer[taken - 1 : taken] != self._tokens[-1:]:
            self._matcher.rollback(1)
            self._tokens.pop()
        for token in answer[len(self._tokens) :]:
            if not self._matcher.accept_token(token):
                return
            self._tokens.append(token)
        if not self._matcher.is_terminated():
            self._matcher.fill_next_token_bitmask(masks, row)


class Grammars:
    """Reads the compiled grammars of one vocabulary, and keeps the recent ones."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._recent = lru_cache(8)(self._read)

    def matcher(self, compiled: str, ends: list[int]) -> Matcher:
        if not ends:
            raise ValueError("eos_token_id: a grammar needs a token that ends the answer")
        return Matcher(self._recent(compiled), ends)

    def _read(self, compiled: str) -> xgrammar.CompiledGrammar:
        return xgrammar.CompiledGrammar.deserialize_json(compiled, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> xgrammar.TokenizerInfo:
        return vocabulary(self._tokenizer, self._vocab_size)


def vocabulary(tokenizer: Any, vocab_size: int) -> xgrammar.TokenizerInfo:
    """Has the bytes of each token. Each matcher is given its own ends, so any will do here."""
    ends = [tokenizer.eos_token_id or 0]
    return xgrammar.TokenizerInfo.from_huggingface(
        tokenizer, vocab_size=vocab_size, stop_token_ids=ends
    )
