"""Verifies drafts by drawing each row as plain decoding would, and accepting the drafts that match.

SGLang has applied penalties, biases and grammars to each row, along its path of drafts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_func
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative import eagle_utils
from torch import Tensor

from moegraph import ops
from moegraph.engines.sglang import logprobs
from moegraph.engines.sglang.sampler import Sampler
from moegraph.engines.sglang.settings import filters, for_each_row


class Verifier:
    """A step calls `begin`, then `accept_tree` or `accept_block`, then perhaps `score`."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._step: Any = None
        self._scored: Any = None

    def begin(self, original: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
        """Around `VerifyStep.adjust`."""
        self._step, self._scored = step, None
        return original(step, *args, **kwargs)

    def accept_tree(self, original: Callable[..., Any], **arguments: Any) -> Any:
        """Around `_tree_accept`, for EAGLE and its kin."""
        tree, info = arguments["verify_input"], arguments["sampling_info"]
        if info.facts.all_greedy:  # The same tokens in fewer launches, and from sharded logits.
            return original(**arguments)
        logits, drafts = arguments["next_token_logits"], arguments["candidates"]
        is_chain = tree.tree_topk == 1 and tree.max_tree_depth == tree.draft_token_num
        tokens, path, lengths, packed = eagle_utils._verify_outputs(
            rows=len(logits),
            bs=len(drafts),
            depth=tree.max_tree_depth,
            device=logits.device,
            packed=True,
            init=not is_chain,
        )
        if is_chain:
            drawn, accepted = self._verify_chains(logits, drafts, info)
            rows, parents = _chains(drafts)
            tokens.copy_(drawn.flatten())
            torch.where(accepted, rows, parents[0, 0], out=path)  # The first parent is -1.
            torch.sum(accepted, 1, dtype=lengths.dtype, out=lengths)
        else:
            # The tree links children and siblings. SGLang's walk costs less than finding parents.
            drawn = self._draw(ops.sample, logits, info).tokens.view_as(drafts)
            links = tree.retrieve_index, tree.retrieve_next_token, tree.retrieve_next_sibling
            verify_tree_greedy_func(tokens, path, lengths, drafts, *links, drawn)
            lengths += 1
        # Ranks may round their logits differently, and would then deadlock.
        parallel = get_parallel()
        group = parallel.attn_tp_group if is_dp_attention_enabled() else parallel.tp_group
        if group.world_size > 1:
            group.broadcast(packed, src=0)
        return tokens, lengths, path

    def accept_block(self, original: Callable[..., Any], **arguments: Any) -> Any:
        """Around DFlash's sampled verification. Its callers broadcast the results."""
        if self._step is None:  # A rehearsal at start-up.
            return original(**arguments)
        drawn, accepted = self._verify_chains(
            arguments["next_token_logits"], arguments["candidates"], arguments["sampling_info"]
        )
        correct = accepted[:, 1:].sum(1)
        return correct.int(), drawn.gather(1, correct[:, None]).flatten()

    def block_probs(self, _: Callable[..., Tensor], **arguments: Any) -> Tensor:
        """The distributions behind DFlash's sampling masks. SGLang's would break ties otherwise."""
        width = arguments["draft_token_num"]
        settings = filters(arguments["sampling_info"], width)
        kept = ops.filter_logits(arguments["next_token_logits"], **settings)
        probs: Tensor = (kept / settings["temperature"][:, None]).softmax(-1)
        return probs.view(-1, width, probs.shape[1])

    def score(self, original: Callable[..., None], accept: Any, batch: Any, output: Any) -> None:
        """Around `VerifyAccept.compute_logprobs`."""
        if self._scored is None:
            original(accept, batch, output)
        else:
            rows = accept.accept_rows().long()
            logprobs.write_accepted(output, self._scored, batch.top_logprobs_nums, rows)

    def _verify_chains(
        self, logits: Tensor, drafts: Tensor, info: SamplingBatchInfo
    ) -> tuple[Tensor, Tensor]:
        """The drawn tokens and which rows are accepted, both in the shape of `drafts`."""
        _, parents = _chains(drafts)
        chains = {"drafts": drafts.flatten(), "parents": parents.flatten()}
        verified = self._draw(ops.verify, logits, info, **chains)
        return verified.tokens.view_as(drafts), verified.accepted.view_as(drafts)

    def _draw(
        self, operation: Callable[..., Any], logits: Tensor, info: SamplingBatchInfo, **chains: Any
    ) -> Any:
        batch, scoring = self._step.batch, {}
        if batch.return_logprob:
            wanted = batch.top_logprobs_nums, batch.token_ids_logprobs
            scoring = logprobs.keywords(batch.sampling_info.facts, *wanted)
        settings = filters(info, self._step.rows.width)
        drawn = operation(logits, **chains, **self._noise(info), **settings, **scoring)
        self._scored = drawn if scoring else None
        self._sampler.count(drawn.status)
        return drawn

    def _noise(self, info: SamplingBatchInfo) -> dict[str, Any]:
        step = self._step
        rows, _ = _chains(step.rows.draft_tokens)
        if info.sampling_seeds is None:  # One seed from the host saves a launch.
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
            return {"seeds": seed, "positions": rows.flatten()}
        block = step.rows.is_block
        positions = step.batch.seq_lens[:, None] + rows[0] if block else step.rows.positions
        seeds = for_each_row(info.sampling_seeds, step.rows.width)
        return {"seeds": seeds, "positions": positions.flatten()}


def _chains(drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number and its parent's, for one chain a request."""
    requests, width = drafts.shape
    rows, parents = _chains_of(1 << requests.bit_length(), width, drafts.device)
    return rows[:requests], parents[:requests]


@functools.cache
def _chains_of(requests: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = torch.arange(requests * width, dtype=torch.int32, device=device).view(-1, width)
    parents = rows - 1
    parents[:, 0] = -1
    return rows, parents
