"""The attention of a token and its drafts to a static cache, at the cost of the tokens it holds.

A graph's shapes are fixed, so the plain way is a mask over all slots. That reads the empty ones,
and on a GPU it rules out flash attention. torch's memory-efficient kernel, which takes masks, gives
each head of keys one block of threads however long the context is.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from moegraph import _native
from moegraph.capture.backends.cpu_calls import SHORTCUTS
from moegraph.engines.transformers.moe.patch import DTYPES

# Flash attention shares out keys by up to 256 to a block, so with fewer slots it gains little.
LEAST_FLASH_SLOTS = 512


class _Runs(NamedTuple):
    """Each head of keys of each request, as a sequence of its own among all slots of a layer."""

    queries: Tensor  # [sequences + 1], where its query lies
    starts: Tensor  # [sequences + 1]
    lengths: Tensor  # [sequences]


class Visible:
    """The slots that a step's tokens attend to, in all layers of one window."""

    def __init__(self, mask: Tensor, length: Tensor, *, in_runs: bool) -> None:
        """No slot from `length` on is visible.

        With `in_runs`, a request has one token, and its slots lie side by side.
        """
        self.mask = mask  # [requests, 1, tokens, slots], to be added to the scores
        self._length = length
        self._in_runs = in_runs
        # The first layer makes these for all, by its number of heads.
        self._runs = cache(partial(_find_runs, mask))
        self._repeated = cache(lambda heads: mask.repeat(1, 1, heads, 1))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are [requests, heads, tokens, size], and the others likewise."""
        requests, heads, tokens, size = query.shape
        # The heads that share a key pass for its queries, so that no key is repeated.
        query = query.reshape(requests, keys.shape[1], -1, size)
        if self._in_runs and _suits_flash(query, keys, values):
            output = self._flash(query, keys, values, scale)
        elif query.is_cpu and query.dtype == keys.dtype and query.dtype in DTYPES:
            scale = size**-0.5 if scale is None else scale
            output = _attend_to_first(query, keys, values, self.mask, self._length, scale)
        else:
            mask = self.mask if tokens == 1 else self._repeated(heads // keys.shape[1])
            output = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return output.reshape(requests, heads, tokens, -1)

    def _flash(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """The kernel for ragged batches reads its lengths on the device, so a graph can hold it."""
        _, heads, group, size = query.shape
        runs = self._runs(heads)
        # `varlen_attn` has no `seqused_k` in torch 2.11.
        output: Tensor = torch.ops.aten._flash_attention_forward(
            # It shares a sequence's keys among blocks only if several heads attend to them.
            query.flatten(0, 1).expand(-1, max(group, 2), -1).contiguous(),
            keys.view(-1, 1, size),
            values.view(-1, 1, size),
            cum_seq_q=runs.queries,
            cum_seq_k=runs.starts,
            max_q=1,
            max_k=keys.shape[2],
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scale,
            seqused_k=runs.lengths,
        )[0]
        return output[:, :group].reshape(query.shape)


def may_flash(device: torch.device, slots: int) -> bool:
    is_on: bool = cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
    return is_on and device.type == "cuda" and slots >= LEAST_FLASH_SLOTS


@cache
def flash_agrees(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Tries the kernel against the mask, as its interface is private. Waits for the device."""
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (
        torch.randn(*shape, size, generator=generator, device="cpu").to(device, dtype)
        for shape in ((2, 4, 1), (2, 2, LEAST_FLASH_SLOTS), (2, 2, LEAST_FLASH_SLOTS))
    )
    mask = keys.new_full((2, 1, 1, LEAST_FLASH_SLOTS), torch.finfo(dtype).min)
    mask[0, ..., :-1] = mask[1, ..., 1 : LEAST_FLASH_SLOTS * 3 // 4] = 0
    length = torch.tensor([LEAST_FLASH_SLOTS], device=device)
    expected = Visible(mask, length, in_runs=False).attend(query, keys, values, None).float()
    try:
        actual = Visible(mask, length, in_runs=True).attend(query, keys, values, None)
    except RuntimeError:
        return False
    return bool((actual - expected).norm() < 0.02 * expected.norm())


def _suits_flash(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    if not may_flash(query.device, keys.shape[2]) or query.shape[3] % 8:
        return False
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, keys, values, None, 0, False, False))


def _find_runs(mask: Tensor, heads: int) -> _Runs:
    rows, _, _, slots = mask.shape
    visible = (mask[:, 0] == 0).int()
    firsts = visible.argmax(2).int().expand(rows, heads)
    lengths = visible.sum(2, dtype=torch.int32).expand(rows, heads)
    sequences = torch.arange(rows * heads + 1, dtype=torch.int32, device=mask.device)
    starts = sequences * slots + functional.pad(firsts.flatten(), (0, 1))
    return _Runs(sequences, starts, lengths.contiguous().flatten())


def _attend_now(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, length: Tensor, scale: float
) -> Tensor:
    output = query.new_empty(*query.shape[:3], values.shape[3])
    _native.attend(query, keys, values, mask, length, scale, output)()
    return output


# Our kernel for the CPU. It reads the length anew in each step, and no slot past it.
_NAME = "moegraph_transformers::attend_to_first"
torch.library.define(
    _NAME,
    "(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor length, float scale) -> Tensor",
)
torch.library.impl(_NAME, "cpu", _attend_now)
_attend_to_first = torch.ops.moegraph_transformers.attend_to_first.default
SHORTCUTS[_attend_to_first] = _native.attend
