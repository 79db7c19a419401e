"""Drafts from a smaller model, which draws with the target's seeds and so shares its noise."""

import copy
import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, LogitsProcessorList

from moegraph.engines.transformers.generate.call import Call
from moegraph.engines.transformers.generate.drafts.drafter import Column, Prompt
from moegraph.engines.transformers.generate.kv_cache import KVCache
from moegraph.engines.transformers.models.parts import vocabulary_of
from moegraph.engines.transformers.provenance import is_unpatched
from moegraph.engines.transformers.sampling import Chooser

# Besides the warpers, the processors that keep no state from token to token. Others must not see
# a draft that may be rejected.
_STATELESS = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
)


class Assistant:
    is_free = False
    prior: tuple[float, ...] = (0.8, 0.85, 0.9, 0.9, 0.9)

    def __init__(
        self,
        call: Call,
        model: Any,
        prompt: Prompt,
        do_sample: bool,
        most: int,
        least_chance: float,
    ) -> None:
        self.most, self.least_chance = most, least_chance
        self._model, self._runner, self._step = model, call.assistant_runner(model), call.step
        self._vocabulary, self._embedded = vocabulary_of(call.model), vocabulary_of(model)
        shared = LogitsProcessorList(map(copy.copy, filter(_can_share, prompt.processors)))
        self._chooser = Chooser(shared, do_sample, prompt.seeds, prompt.input_ids)
        self._padding = prompt.padding[:, -prompt.input_ids.shape[1] :].to(model.device)
        config = model.config.get_text_config(decoder=True)
        self._reach, self._warn = getattr(config, "max_position_embeddings", math.inf), call.warn
        self._hidden = (self._padding == 0).sum(1, keepdim=True)
        # Without a config it keeps all tokens, also of a sliding window, and so can be rewound.
        self._cache = DynamicCache()
        self._past = KVCache(self._runner, self._cache, self._padding, has_mask=True)
        self._is_first = True
        self._agreed = 0  # how many tokens of the text the cache holds
        self._cached_drafts: list[Column] = []  # which follow those

    def guess(self, input_ids: Tensor, known: list[list[int]], count: int) -> list[Column]:
        length, positions = input_ids.shape[1], self._chooser.settings["positions"]
        if length + count > self._reach:
            self._warn(
                f"moegraph: generate decodes without drafts past {self._reach} tokens, because "
                "the assistant_model has no more positions"
            )
            return []
        positions.fill_(length - self._padding.shape[1])
        if self._is_first:
            self._logits_after(input_ids[:, : self._padding.shape[1]])
            self._agreed = self._past.length
        self._agreed = min(self._agreed, length - 1)
        self._past.step_done(rejected=self._past.length - self._agreed)
        tokens = input_ids[:, self._agreed :]
        given = torch.tensor([(row + [-1] * count)[:count] for row in known], device=tokens.device)
        for certain in given.unbind(1):
            drawn, _ = self._chooser.draw(input_ids, self._logits_after(tokens))
            tokens = torch.where(certain < 0, drawn, certain).unsqueeze(1)
            input_ids = torch.cat([input_ids, tokens], dim=1)
            positions += 1
        drafts: list[Column] = input_ids[:, length:].T.tolist()
        self._agreed, self._cached_drafts = length, drafts[:-1]
        return drafts

    def follow(self, tokens: Column) -> None:
        if self._cached_drafts and self._cached_drafts.pop(0) == tokens:
            self._agreed += 1
        else:
            self._cached_drafts = []

    def close(self) -> None:
        self._past.release()

    def _logits_after(self, tokens: Tensor) -> Tensor:
        """Feeds `tokens` to the model, and gives the last one's logits, of the target's size."""
        past, (batch, width), device = self._past, tokens.shape, tokens.device
        tokens = tokens.to(self._padding.device).clamp(0, self._embedded - 1)
        # After a step with drafts it is a token or two behind. Any more would take a new graph.
        is_prompt = self._is_first or width > 2
        if not self._is_first:
            past.extend(width, in_cache=is_prompt)
        self._is_first = False
        numbers = torch.arange(past.length - width, past.length, device=tokens.device)
        position_ids = (numbers - self._hidden).clamp(min=0)
        if self._runner:
            live = torch.ones_like(tokens, dtype=torch.bool)
            rows = tokens, position_ids, live, past.for_step(width)
            logits: Any = self._step(self._runner, *rows, {}, None, None, is_prompt=is_prompt)
        else:
            logits = self._forward(tokens, position_ids)
        past.step_done()
        logits = logits.reshape(batch, -1, logits.shape[-1])[:, -1].to(device)
        # Models that share a tokenizer may round its size up differently.
        return functional.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)

    def _forward(self, tokens: Tensor, position_ids: Tensor) -> Any:
        names = inspect.signature(self._model.forward).parameters
        optional = {"position_ids": position_ids, "logits_to_keep": 1}
        return self._model(
            input_ids=tokens,
            attention_mask=self._past.mask(),
            use_cache=True,
            return_dict=True,
            **{"cache" if "cache" in names else "past_key_values": self._cache},
            **{name: value for name, value in optional.items() if name in names},
        ).logits


def _can_share(processor: object) -> bool:
    is_warper = type(processor).__name__.endswith("Warper")
    return (is_warper or isinstance(processor, _STATELESS)) and is_unpatched(processor)
