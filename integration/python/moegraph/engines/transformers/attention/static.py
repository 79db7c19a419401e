"""A KV cache at fixed addresses, so that a decoding step is one graph without a break."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from moegraph.engines.transformers.attention.base import Attend, AttentionLayer, Options
from moegraph.engines.transformers.attention.one_token import Visible, flash_agrees, may_flash

# A graph has room for a span of tokens. Spans double from this one.
SHORTEST_SPAN = 256
# A larger cache stays where it is: reading it then takes longer than the breaks do.
BYTES_LIMIT = 2 << 30


class Slot(NamedTuple):
    """One layer's cache in a step, and where that step's token goes."""

    keys: Tensor  # [rows, heads, size, key size]; token i lies at i % size
    values: Tensor
    visible: Visible
    place: Tensor  # [1]


class StaticKVCache:
    """All layers' keys and values, for a bucket of requests with up to `span` tokens."""

    def __init__(
        self, span: int, memory: Tensor, shapes: list[tuple[int, ...]], *, in_runs: bool
    ) -> None:
        """With `in_runs`, it is only for requests whose tokens lie side by side in every layer."""
        self.span = span
        self._in_runs = in_runs
        self._memory = memory[: sum(map(math.prod, shapes))]
        parts = torch.split(self._memory, [math.prod(shape) for shape in shapes])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._layers = list(zip(views[::2], views[1::2], strict=True))
        self._masks = {size: memory.new_empty(rows, 1, 1, size) for rows, _, size, _ in shapes}
        self._length = memory.new_zeros(1, dtype=torch.int64)

    def begin(self, rows: int) -> Attend:
        """Makes room for one more token in every layer.

        `rows` are the bucket's, or the batch's in a step that runs eagerly and so is not padded.
        """
        places = {size: self._length % size for size in self._masks}
        for size, mask in self._masks.items():
            mask.index_fill_(3, places[size], 0)
        self._length.add_(1)
        seen = {
            size: Visible(mask[:rows], self._length, in_runs=self._in_runs)
            for size, mask in self._masks.items()
        }
        slots = [
            Slot(k[:rows], v[:rows], seen[k.shape[2]], places[k.shape[2]]) for k, v in self._layers
        ]
        return partial(_attend, slots)

    def load(self, cache: Any, padding: Tensor) -> None:
        """Moves the contents of `cache` here. `padding` is its attention mask."""
        batch, length = padding.shape
        self._memory.zero_()  # A mask does not hide another call's NaN.
        self._length.fill_(length)
        for size, mask in self._masks.items():
            places = self._places(length, min(length, size), size)
            mask.fill_(torch.finfo(mask.dtype).min)
            seen = mask[:batch, 0, 0]
            hidden = padding[:, length - len(places) :] == 0
            seen.index_copy_(1, places, hidden.to(mask.dtype) * torch.finfo(mask.dtype).min)
        for layer, (keys, values) in zip(cache.layers, self._layers, strict=True):
            places = self._places(length, layer.keys.shape[2], keys.shape[2])
            keys[:batch].index_copy_(2, places, layer.keys)
            values[:batch].index_copy_(2, places, layer.values)
            layer.keys, layer.values = keys[:batch, :, :0].clone(), values[:batch, :, :0].clone()

    def store(self, cache: Any, batch: int, length: int) -> None:
        """Gives `cache` all `length` tokens, as if it had been updated with each."""
        for layer, (keys, values) in zip(cache.layers, self._layers, strict=True):
            kept = length
            if layer.is_sliding:
                kept, layer.cumulative_length = min(length, layer.sliding_window - 1), length
            places = self._places(length, kept, keys.shape[2])
            layer.keys = keys[:batch].index_select(2, places)
            layer.values = values[:batch].index_select(2, places)
        if self._memory.is_cuda:  # The next call to overwrite it may be on another stream.
            torch.cuda.current_stream(self._memory.device).synchronize()

    def _places(self, length: int, count: int, size: int) -> Tensor:
        """Where the last `count` of `length` tokens lie."""
        return torch.arange(length - count, length, device=self._memory.device) % size


def _attend(
    slots: list[Slot],
    layer: AttentionLayer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
) -> Tensor:
    """One token of each request."""
    keys, values, visible, place = slots[layer.index]
    keys.index_copy_(2, place, key[:, :, None])
    values.index_copy_(2, place, value[:, :, None])
    if layer.is_eager:
        output, _ = layer.function(
            layer.module, query[:, :, None], keys, values, visible.mask, **options
        )
        return output.squeeze(1)
    return visible.attend(query, keys, values, options.get("scaling"))


class StaticKVCaches:
    """One for each bucket and span. They overlap, so one call at a time holds the `lease`."""

    def __init__(self, buckets: Sequence[int]) -> None:
        self.lease = threading.Lock()
        self._buckets = buckets
        self._caches: dict[tuple[int, int, bool], StaticKVCache] = {}
        self._memory: Tensor | None = None

    def find(self, cache: Any, windows: list[int | None], padding: Tensor) -> StaticKVCache | None:
        """One with room for a further token, if `cache` is plain and keeps what the masks show.

        `padding` is the attention mask of `cache`.
        """
        batch, length = padding.shape
        rows = min((bucket for bucket in self._buckets if bucket >= batch), default=None)
        if rows is None or not _is_plain(cache, windows, length):
            return None
        span = max(SHORTEST_SPAN, 1 << length.bit_length())
        in_runs = may_flash(padding.device, span) and _lie_in_runs(padding, windows, span)
        in_runs = in_runs and all(
            flash_agrees(layer.keys.device, layer.keys.dtype, layer.keys.shape[3])
            for layer in cache.layers
        )
        key = rows, span, in_runs
        if key not in self._caches:
            shapes: list[tuple[int, ...]] = [
                (rows, states.shape[1], min(span, window or span), states.shape[3])
                for layer, window in zip(cache.layers, windows, strict=True)
                for states in (layer.keys, layer.values)
            ]
            count, like = sum(map(math.prod, shapes)), cache.layers[0].keys
            if count * like.element_size() > BYTES_LIMIT:
                return None
            try:
                with torch.inference_mode(False):  # Later calls may be outside it.
                    memory = self._reserve(count, like)
                    self._caches[key] = StaticKVCache(span, memory, shapes, in_runs=in_runs)
            except torch.OutOfMemoryError:  # The tokens so far may well fit where they are.
                return None
        return self._caches[key]

    def _reserve(self, count: int, like: Tensor) -> Tensor:
        """Earlier caches keep the memory that their graphs point to. Doubling bounds its sum."""
        if self._memory is None or len(self._memory) < count:
            self._memory = like.new_empty(1 << (count - 1).bit_length())
        return self._memory

    def free(self) -> None:
        self._caches.clear()
        self._memory = None


def _lie_in_runs(padding: Tensor, windows: list[int | None], span: int) -> bool:
    """Whether no hidden token will lie between a request's visible ones, until `span` is full."""
    seen = padding != 0
    # A shorter window wraps around, which would put the padding after the newest tokens.
    wraps = max((window for window in windows if window and window < span), default=0)
    is_on_the_left = (seen[:, 1:] >= seen[:, :-1]).all()
    return bool(is_on_the_left & seen[:, max(seen.shape[1] - wraps, 0) :].all())


def _fits(kind: type, window: int | None) -> bool:
    return kind is (DynamicLayer if window is None else DynamicSlidingWindowLayer)


def _is_plain(cache: Any, windows: list[int | None], length: int) -> bool:
    layers: list[Any] = cache.layers
    if type(cache) is not DynamicCache or len(layers) != len(windows):
        return False
    return all(
        _fits(type(layer), window)
        and getattr(layer, "sliding_window", None) == window
        and layer.get_seq_length() == length
        and layer.keys.shape[2] == min(length, (window or length + 1) - 1)
        and layer.keys.dtype == layer.values.dtype == layers[0].keys.dtype
        for layer, window in zip(layers, windows, strict=True)
    )
