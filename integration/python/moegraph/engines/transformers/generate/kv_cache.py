"""Where a call's keys and values are: in transformers' cache, or in a static one."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import StaticLayer

from moegraph.engines.transformers.attention.static import StaticAttention, StaticKVCache
from moegraph.engines.transformers.generate.runner import GenerateRunner

# By name, since transformers 5.17 has no dummy: that of a layer which shares another's keys.
_REWINDABLE = {"DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "DummyLayer"}


class KVCache:
    """The keys and values of one call of `generate`.

    They start and end in transformers' cache. For decoding they move to a static cache, which a
    graph can hold, unless the model does not suit one or another call is using it.
    """

    def __init__(
        self,
        runner: GenerateRunner | None,
        cache: Cache,
        padding: Tensor,
        *,
        has_mask: bool,
        most_drafts: int = 0,
    ) -> None:
        """`padding` is the attention mask of the cached tokens and those of the first step.

        Without `has_mask` it hides nothing, and transformers would give the model none. Without
        a `runner` that lends a static cache, all stays in `cache`.
        """
        self._has_mask = has_mask
        self._runner = runner if runner and runner.network.can_capture_attention else None
        self._cache = cache
        self._padding = padding
        self._most_drafts = most_drafts
        self.length = padding.shape[1]  # with the tokens of the coming step
        self._stored = 0  # in the static cache
        self._static: StaticKVCache | None = None
        self._keeping: list[Any] = []  # layers that were told to keep what a rewind needs

    def for_step(self, width: int) -> StaticAttention | tuple[Tensor | None, Cache]:
        return StaticAttention(self._static, width) if self._static else (self.mask(), self._cache)

    def mask(self) -> Tensor | None:
        """The attention mask of the coming step."""
        return self._extended_padding() if self._has_mask else None

    def extend(self, width: int, in_cache: bool) -> None:
        """Prepares for a step of so many more tokens: with `in_cache`, on transformers' cache."""
        if self._static and (in_cache or self.length + width > self._static.span):
            self.release()
        if not self._static and not in_cache:
            self._move_to_static(width)
        if width > 1 and not self._static:
            forgetful = (each for each in self._cache.layers if hasattr(each, "record_past"))
            self._keeping = [layer for layer in forgetful if not layer.record_past]
            for layer in self._keeping:
                layer.record_past = True
        self.length += width

    def step_done(self, rejected: int = 0) -> None:
        """Drops the last `rejected` tokens."""
        self._stored = self.length = self.length - rejected
        if self._static and rejected:
            self._static.rewind(rejected)
        elif rejected or self._keeping:
            for layer in self._cache.layers:
                _rewind(layer, rejected)
            self._stop_keeping()

    def undo_step(self, width: int) -> None:
        """Drops all of the step's tokens, and leaves no trace of them."""
        self.step_done(rejected=width)
        if self._static:
            self._static.erase(width)
        for layer in self._cache.layers:
            states: Any = (layer.keys, layer.values) if isinstance(layer, StaticLayer) else ()
            for each in states:
                each[:, :, self.length :] = 0

    def release(self) -> None:
        """Moves the contents back to the cache."""
        self._stop_keeping()
        if self._runner and (static := self._static):
            self._static = None
            try:
                static.store(self._cache, len(self._padding), self._stored)
            finally:
                self._runner.static_caches.lease.release()

    def _stop_keeping(self) -> None:
        while self._keeping:
            self._keeping.pop().record_past = False

    def _move_to_static(self, width: int) -> None:
        if not self._runner:
            return
        statics, windows = self._runner.static_caches, self._runner.network.windows()
        if windows is None or not statics.lease.acquire(blocking=False):
            return
        try:
            padding = self._extended_padding()
            if static := statics.find(self._cache, windows, padding, width, self._most_drafts):
                static.load(self._cache, padding)
                self._static = static
            else:
                self._runner = None
        finally:
            if not self._static:
                statics.lease.release()

    def _extended_padding(self) -> Tensor:
        missing = self.length - self._padding.shape[1]
        return torch.nn.functional.pad(self._padding, (0, missing), value=1)


def fixed_part(cache: Cache) -> str | None:
    """Names what cannot be rewound in `cache`, such as the state of a recurrent layer."""
    if type(cache) not in (DynamicCache, StaticCache):
        return type(cache).__name__
    names = (type(layer).__name__ for layer in cache.layers)
    return next((name for name in names if name not in _REWINDABLE), None)


def room_in(cache: Cache) -> int:
    """How many tokens it can hold."""
    sizes = (layer.max_cache_len for layer in cache.layers if isinstance(layer, StaticLayer))
    return min(sizes, default=sys.maxsize)


def _rewind(layer: Any, count: int) -> None:
    if isinstance(layer, StaticLayer):  # It has no `crop` in transformers 5.17.
        layer.cumulative_length.sub_(count)
    elif getattr(layer, "is_initialized", False):
        layer.crop(-count)
