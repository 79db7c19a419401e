"""A model's own code, rearranged so that it can be captured on rows of tokens."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from moegraph.engines.transformers import dense, lora
from moegraph.engines.transformers.attention import base
from moegraph.engines.transformers.attention.dynamic import DynamicAttention
from moegraph.engines.transformers.hub_kernels import keep_capturable
from moegraph.engines.transformers.in_break import Hooked, InBreak, SideEffects, UsersAttention
from moegraph.engines.transformers.kept_tensors import KeptTensors
from moegraph.engines.transformers.models.parts import ModelParts, defined_beside, towers
from moegraph.engines.transformers.models.registry import family_of
from moegraph.engines.transformers.module_copy import copy_tree, shallow_copy
from moegraph.engines.transformers.moe.patch import Patch
from moegraph.engines.transformers.placement import Placement
from moegraph.engines.transformers.step_watch import StepWatch


class _TrunkOutput:
    """Hidden states, and nothing for any other field."""

    def __init__(self, inputs_embeds: Tensor, **_: Any) -> None:
        self.last_hidden_state = inputs_embeds

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class Network:
    """Shares the model's weights, and leaves the model itself untouched."""

    def __init__(
        self,
        model: PreTrainedModel,
        patch: Patch,
        packed: bool = False,
        placement: Placement | None = None,
        scratch: lora.Scratch | None = None,
    ) -> None:
        """Without a `placement`, the model has no hook, adapter or unknown module."""
        parts = ModelParts.of(model)
        self._config = parts.decoder.config
        self._family = family_of(parts.decoder)
        self._attend: base.Attend | None = None  # while a step's Python runs
        self._whole = placement.whole if placement else {}
        self._hooked = placement.hooked if placement else {}
        self.patch = patch
        self.dynamic = DynamicAttention(parts.decoder)
        selection = placement.selection if placement else {}
        self.adapters = lora.Adapters(selection, model.device, {} if scratch is None else scratch)
        mixers = parts.mixers(packed)
        if mixers:
            self.dynamic.needs_recurrent_mask()
        users = {*self._whole, *map(parts.decoder.get_submodule, patch.for_breaks)}
        outermost = *towers(model), *mixers, *users
        as_they_are = {each for module in outermost for each in module.modules()}
        mixing = dict(parts.token_mixing())
        # With any attention that runs whole, as they do.
        self.mixers = [each for each in mixing.values() if each in as_they_are]
        attentions = {
            path: base.AttentionLayer(each)
            for path, each in mixing.items()
            if each not in as_they_are
        }
        self.attentions = list(attentions.values())
        broken = users | {each.module for each in self.attentions if not each.is_stock}
        broken |= {m for m in model.modules() if not self._hooked.keys().isdisjoint(m.children())}
        # Whether a break may call a function that the user has patched in or registered.
        self.has_users_code = bool(broken)
        self.watch, self._kept = StepWatch(model, broken, as_they_are), KeptTensors()
        self._effects = SideEffects(self._kept, self.watch)
        in_breaks: dict[nn.Module, nn.Module] = {
            each: InBreak(each, self.dynamic, self._effects if each in users else None)
            for each in outermost
        }
        twin = copy_tree(model, in_breaks)
        self._head, self._trunk, decoder = ModelParts.of(twin)
        patch.apply(twin)
        dense.take_over(twin)
        for path, attention in attentions.items():
            self._take_over(attention, decoder.get_submodule(path))
        self._kernel_remarks = keep_capturable(self._head, on_gpu=model.device.type == "cuda")
        _reconfigure(self._head)
        self._family.adjust(decoder)
        self._with_hooks_and_adapters(model, twin)
        self._is_packed, self._users_attention = packed, UsersAttention(self.dynamic, self._effects)
        if self.has_users_code:
            for layer in _layers(decoder):
                layer.forward = partial(self._kept.run_layer, layer.forward)
        # The head's own `forward` scales and caps the logits, so it runs on a trunk that is done.
        stand_in = shallow_copy(self._trunk)
        stand_in.forward = lambda *_, **arguments: _TrunkOutput(**arguments)
        children = self._head._modules
        children.update(
            {name: stand_in for name, child in children.items() if child is self._trunk}
        )

    @property
    def can_capture_attention(self) -> bool:
        return not self.mixers and all(each.can_be_captured for each in self.attentions)

    def describe(self, buckets: Sequence[int]) -> str:
        """For the table that `enable` logs."""
        causes = [*self._whole.values(), *self._hooked.values()]
        if not self.can_capture_attention:
            counts = {"attention": len(self.attentions), "mixer": len(self.mixers)}
            phrases = ["breaks: " + ", ".join(f"{n} {kind}" for kind, n in counts.items() if n)]
        else:
            phrases = ["prefill breaks at attention"]
            if most := self._most_unbroken_rows(buckets):
                limit = "" if most == max(buckets) else f" up to {most} rows"
                what = "has attention in its graphs" if causes else f"is one graph{limit}"
                phrases.insert(0, f"a decoding step {what}")
        if causes:
            more = f" and {len(causes) - 1} more" if len(causes) > 1 else ""
            phrases.append(f"breaks for {causes[0]}{more}")
        return "; ".join(phrases + self.adapters.describe() + self.remarks(buckets))

    def remarks(self, buckets: Sequence[int]) -> list[str]:
        """Phrases for a table: where the experts break, and what became of the hub's kernels."""
        most = self._most_unbroken_rows(buckets)
        if most == max(buckets):
            return self._kernel_remarks
        when = f"past {most} rows" if most else "in every step"
        what = "routers or experts" if self.patch.for_breaks else "experts"
        return [f"the {what} break {when}", *self._kernel_remarks]

    def _most_unbroken_rows(self, buckets: Sequence[int]) -> int:
        return max((rows for rows in buckets if not self.patch.experts_break(rows)), default=0)

    def new_cache(self) -> Cache:
        """For a model that transformers' `generate` leaves to make its own."""
        cache: Cache = defined_beside(self._trunk, self._family.cache_class)()
        return cache

    def windows(self) -> list[int | None] | None:
        """How many tokens the mask shows of each layer of the cache, None for all.

        None if that is not known, or if the attention modules do not have one such layer each.
        """
        sizes = {"causal": None, "sliding": getattr(self._config, "sliding_window", None)}
        if not self.can_capture_attention or self.dynamic.is_used_by_modules:
            return None
        if any(each.mask_kind not in sizes for each in self.attentions):
            return None
        in_order = sorted(self.attentions, key=lambda each: each.index)
        if [each.index for each in in_order] != list(range(len(in_order))):
            return None
        return [sizes[each.mask_kind] for each in in_order]

    def hidden(
        self, tokens: Tensor, position_ids: Tensor, backend: base.AttentionBackend
    ) -> Tensor:
        """The last hidden states of `tokens` [rows], at `position_ids` [rows] or [rows, axes]."""
        if self._whole:  # A hook on the embedding may write to them, and they may be the caller's.
            tokens = tokens.clone()
        arguments = {
            "input_ids": tokens[None],
            "position_ids": position_ids.movedim(0, -1).unsqueeze(-2),
            "attention_mask": self.dynamic.kinds,
            "use_cache": False,
            **self._family.options,
        }
        self._attend = backend.begin(len(tokens))
        try:
            body = partial(self._kept.run_body, lambda: self._trunk(**arguments).last_hidden_state)
            return self.watch.run_body(body)[0]
        finally:
            self._attend = None

    def logits(self, hidden: Tensor) -> Tensor:
        return self.watch.run_head(partial(self._kept.run_head, self._run_head, hidden[None]))[0]

    def _run_head(self, hidden: Tensor) -> Tensor:
        # Nothing reads the positions, but some heads would compute missing ones.
        logits: Tensor = self._head(inputs_embeds=hidden, position_ids=hidden[..., 0]).logits
        return logits

    def _with_hooks_and_adapters(self, module: nn.Module, twin: Any) -> Any:
        """Gives what takes the place of `twin`, the copy of `module`."""
        if isinstance(twin, InBreak):
            return twin
        for name, child in module._modules.items():
            if child is not None:
                twin._modules[name] = self._with_hooks_and_adapters(child, twin._modules[name])
        if module in self.adapters.selection:
            if lora.adapts_parameter(module) and isinstance(twin.base_layer, InBreak):
                return InBreak(module, self.dynamic, self._effects)  # peft swaps that one's weights
            twin = self.adapters.freeze(module, twin)
        self.watch.follow(module, twin)
        if module in self._hooked:
            twin.forward = Hooked(module, twin.forward, self.dynamic, self._effects)
        return twin

    def _take_over(self, layer: base.AttentionLayer, twin: Any) -> None:
        twin.attend = partial(self._call_backend, layer)
        if layer.is_latent:  # The break expands them, once it has joined them to the cached ones.
            twin.expand_kv = lambda *latents: latents

    def _call_backend(self, layer: base.AttentionLayer, kind: str | None, *others: Any) -> Tensor:
        assert self._attend
        layer.mask_kind = kind or self.dynamic.default_kind
        attend = self._attend if layer.is_stock or self._is_packed else self._users_attention
        return attend(layer, *others)


def _layers(decoder: nn.Module) -> list[nn.Module]:
    lists = (each for each in decoder.children() if isinstance(each, nn.ModuleList))
    return [layer for layer in chain(*lists) if isinstance(layer, GradientCheckpointingLayer)]


def _reconfigure(twin: nn.Module) -> None:
    """Under our attention implementation, for which it knows no mask, a model makes none."""
    copies: dict[int, tuple[Any, Any]] = {}
    for module in twin.modules():
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            if id(config) not in copies:
                ours: Any = copy.copy(config)
                # The property would also set it in nested configs, which are the model's.
                ours._attn_implementation_internal = base.IMPLEMENTATION
                vars(ours).update(output_router_logits=False, return_dict=True)
                vars(ours).update(output_hidden_states=False, _output_attentions=False)
                copies[id(config)] = config, ours
            module.config = copies[id(config)][1]
