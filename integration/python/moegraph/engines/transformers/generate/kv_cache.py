"""Where a call's keys and values are: in transformers' cache, or in a static one."""

import torch
from torch import Tensor
from transformers import Cache

from moegraph.engines.transformers.attention.static import StaticKVCache
from moegraph.engines.transformers.generate.runner import GenerateRunner


class KVCache:
    """The keys and values of one call of `generate`.

    They start and end in transformers' cache. For decoding they move to a static cache, which a
    graph can hold, unless the model does not suit one or another call is using it.
    """

    def __init__(
        self,
        runner: GenerateRunner,
        cache: Cache,
        padding: Tensor,
        *,
        has_mask: bool,
        has_users_code: bool,
    ) -> None:
        """`padding` is the attention mask of the cached tokens and those of the first step.

        Without `has_mask` it hides nothing, and transformers would give the model none.
        """
        self._has_mask = has_mask
        self._runner = runner
        self._cache = cache
        self._padding = padding
        self._length = padding.shape[1]  # with the tokens of the coming step
        self._stored = 0  # in the static cache
        self._static: StaticKVCache | None = None
        # The caller's code may read or edit the caller's cache between steps, so that one stays.
        is_watched = has_users_code and getattr(cache, "_is_user_defined", False)
        self._may_use_statics = runner.network.can_capture_attention and not is_watched

    def for_step(self) -> StaticKVCache | tuple[Tensor | None, Cache]:
        return self._static or (self.mask(), self._cache)

    def mask(self) -> Tensor | None:
        """The attention mask of the coming step."""
        return self._extended_padding() if self._has_mask else None

    def step_done(self) -> None:
        self._stored = self._length

    def extend(self, in_cache: bool) -> None:
        """Prepares for a step of one more token: with `in_cache`, on transformers' cache."""
        if self._static and (in_cache or self._length == self._static.span):
            self.release()
        if self._may_use_statics and not self._static and not in_cache:
            self._move_to_static()
        self._length += 1

    def release(self) -> None:
        """Moves the contents back to the cache."""
        if static := self._static:
            self._static = None
            try:
                static.store(self._cache, len(self._padding), self._stored)
            finally:
                self._runner.static_caches.lease.release()

    def _move_to_static(self) -> None:
        statics, windows = self._runner.static_caches, self._runner.network.windows()
        if windows is None or not statics.lease.acquire(blocking=False):
            return
        try:
            padding = self._extended_padding()
            static = statics.find(self._cache, windows, padding)
            if static:
                static.load(self._cache, padding)
            self._static, self._may_use_statics = static, static is not None
        finally:
            if not self._static:
                statics.lease.release()

    def _extended_padding(self) -> Tensor:
        missing = self._length - self._padding.shape[1]
        return torch.nn.functional.pad(self._padding, (0, missing), value=1)
