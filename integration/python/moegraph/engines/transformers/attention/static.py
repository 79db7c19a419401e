"""A KV cache at fixed addresses, so that a decoding step is one graph without a break."""

import itertools
import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from moegraph.engines.transformers.attention.base import Attend, AttentionLayer, Options
from moegraph.engines.transformers.attention.one_token import Visible, flash_agrees, may_flash

# A graph has room for a span of tokens. Spans double from this one.
SHORTEST_SPAN = 256
# A larger cache stays where it is: reading it then takes longer than the breaks do.
BYTES_LIMIT = 2 << 30


class Slot(NamedTuple):
    """One layer's cache in a step, and where that step's tokens go."""

    keys: Tensor  # [requests, heads, size, key size]; token i lies at i % size
    values: Tensor
    visible: Visible
    places: Tensor  # [width]


class StaticKVCache:
    """All layers' keys and values, for a bucket of requests with up to `span` tokens."""

    def __init__(
        self,
        span: int,
        memory: Tensor,
        shapes: list[tuple[int, ...]],
        windows: list[int | None],
        *,
        in_runs: bool,
    ) -> None:
        """With `in_runs`, it is only for requests whose tokens lie side by side in every layer."""
        self.span = span
        self._in_runs = in_runs
        self._memory = memory[: sum(map(math.prod, shapes))]
        parts = torch.split(self._memory, [math.prod(shape) for shape in shapes])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._layers = list(zip(views[::2], views[1::2], strict=True))
        self._windows = [window or span for window in windows]
        self._padding = memory.new_empty(shapes[0][0], span)  # added to each token's scores
        self._length = memory.new_zeros(1, dtype=torch.int64)
        self._numbers = torch.arange(span, device=memory.device)

    def make_room(self, rows: int, width: int) -> Attend:
        """For `width` more tokens of each request, in every layer.

        `rows` are the bucket's, or the batch's in a step that runs eagerly and so is not padded.
        """
        requests = min(rows // width, len(self._padding))
        tokens = self._length + self._numbers[:width]
        self._length.add_(width)
        shared: dict[int, tuple[Visible, Tensor]] = {}
        slots = []
        for (keys, values), window in zip(self._layers, self._windows, strict=True):
            if window not in shared:
                mask, places = self._mask_and_places(requests, tokens, window, keys.shape[2])
                in_runs = self._in_runs and width == 1
                shared[window] = Visible(mask[:, None], self._length, in_runs=in_runs), places
            slots.append(Slot(keys[:requests], values[:requests], *shared[window]))
        return partial(_attend, slots)

    def rewind(self, count: int) -> None:
        """Forgets the last tokens. The masks follow from the length, so nothing is erased."""
        self._length.sub_(count)

    def erase(self, count: int) -> None:
        """Clears the slots of the next tokens, since a mask does not hide a NaN."""
        for states in itertools.chain(*self._layers):
            states.index_fill_(2, (self._length + self._numbers[:count]) % states.shape[2], 0)

    def load(self, cache: Any, padding: Tensor) -> None:
        """Moves the contents of `cache` here. `padding` is its attention mask."""
        batch, length = padding.shape
        self._memory.zero_()  # A mask does not hide another call's NaN.
        self._length.fill_(length)
        self._padding.zero_()
        self._padding[:batch, :length].masked_fill_(padding == 0, self._hidden)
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

    @property
    def _hidden(self) -> float:
        return torch.finfo(self._memory.dtype).min

    def _places(self, length: int, count: int, size: int) -> Tensor:
        """Where the last `count` of `length` tokens lie."""
        return self._numbers[length - count : length] % size

    def _mask_and_places(
        self, requests: int, tokens: Tensor, window: int, size: int
    ) -> tuple[Tensor, Tensor]:
        if window >= self.span:  # Nothing wraps around.
            is_later = self._numbers > tokens[:, None]
            return self._padding[:requests, None].masked_fill(is_later, self._hidden), tokens
        # A slot with a later token passes for one from before the start, or from before the window.
        ages = (tokens[:, None] - self._numbers[:size]) % size
        held = tokens[:, None] - ages
        is_hidden = (held < 0) | (ages >= window)
        return self._padding[:requests, held].masked_fill(is_hidden, self._hidden), tokens % size


class StaticAttention(NamedTuple):
    """The backend of a step that gives each request of `cache` so many tokens."""

    cache: StaticKVCache
    width: int

    def begin(self, rows: int) -> Attend:
        return self.cache.make_room(rows, self.width)


def _attend(
    slots: list[Slot],
    layer: AttentionLayer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
) -> Tensor:
    keys, values, visible, places = slots[layer.index]
    shape, rows = torch.Size([len(keys), len(places)]), len(query)
    query, key, value = (
        torch.unflatten(each[: shape.numel()], 0, shape).transpose(1, 2)
        for each in (query, key, value)
    )
    keys.index_copy_(2, places, key)
    values.index_copy_(2, places, value)
    if layer.is_eager:
        output, _ = layer.function(layer.module, query, keys, values, visible.mask, **options)
    else:
        output = visible.attend(query, keys, values, options.get("scaling")).transpose(1, 2)
    output = output.flatten(0, 1)
    rest = rows - len(output)  # of a bucket that is no multiple of the width
    return functional.pad(output, (0, 0, 0, 0, 0, rest)) if rest else output


class StaticKVCaches:
    """One for each bucket and span. They overlap, so one call at a time holds the `lease`."""

    def __init__(self, buckets: Sequence[int]) -> None:
        self.lease = threading.Lock()
        self._buckets = buckets
        self._caches: dict[tuple[int, int, int, bool], StaticKVCache] = {}
        self._memory: Tensor | None = None

    def find(
        self, cache: Any, windows: list[int | None], padding: Tensor, width: int = 1, spare: int = 0
    ) -> StaticKVCache | None:
        """One with room for `width` more tokens, if `cache` is plain and keeps what the masks show.

        `padding` is the attention mask of `cache`. A sliding window gets `spare` slots, so that as
        many drafts overwrite no token that is still needed.
        """
        batch, length = padding.shape
        rows = min((bucket for bucket in self._buckets if bucket >= batch), default=None)
        if rows is None or not _is_plain(cache, windows, length):
            return None
        span = max(SHORTEST_SPAN, 1 << (length + width - 1).bit_length())
        spare = spare if any(window and window < span for window in windows) else 0
        # Spare slots would lie between the two ends of a window that wraps around.
        in_runs = may_flash(padding.device, span) and not spare
        in_runs = in_runs and _lie_in_runs(padding, windows, span)
        in_runs = in_runs and all(
            flash_agrees(layer.keys.device, layer.keys.dtype, layer.keys.shape[3])
            for layer in cache.layers
        )
        key = rows, span, spare, in_runs
        if key not in self._caches:
            shapes: list[tuple[int, ...]] = [
                (rows, states.shape[1], min(span, (window or span) + spare), states.shape[3])
                for layer, window in zip(cache.layers, windows, strict=True)
                for states in (layer.keys, layer.values)
            ]
            count, like = sum(map(math.prod, shapes)), cache.layers[0].keys
            if count * like.element_size() > BYTES_LIMIT:
                return None
            try:
                with torch.inference_mode(False):  # Later calls may be outside it.
                    memory = self._reserve(count, like)
                    self._caches[key] = StaticKVCache(
                        span, memory, shapes, windows, in_runs=in_runs
                    )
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
