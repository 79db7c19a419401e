"""One call's steps of its model, and the draws from each."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from moegraph.engines.transformers.generate.call import Call
from moegraph.engines.transformers.generate.kv_cache import KVCache
from moegraph.engines.transformers.generate.text import Text
from moegraph.engines.transformers.sampling import Chooser
from moegraph.engines.transformers.unsupported import holds_media
from moegraph.results import Status, Verified


class Steps:
    """A step takes each row's newest token and its drafts, and can `draw` after each in turn.

    It runs on graphs until there is an `obstacle`, and from then on is the model's own.
    """

    def __init__(
        self,
        call: Call,
        text: Text,
        chooser: Chooser,
        past: KVCache,
        inputs: dict[str, Any],
        *,
        obstacle: str | None,
        samples_in_graph: bool,
        has_users_code: bool,
    ) -> None:
        """`inputs` are the model's, as transformers has prepared them."""
        self._call, self._text, self._chooser, self._past = call, text, chooser, past
        self._inputs, self.obstacle = inputs, obstacle
        self._samples_in_graph, self._has_users_code = samples_in_graph, has_users_code
        # Of the last step: its tokens, logits or verified rows, and how many columns were drawn.
        self.result: Tensor | Verified
        self._position_ids: Tensor
        self._width, self._drawn = 1, 0
        self._versions: list[int] = []

    def feed_prompt(
        self, tokens: Tensor, position_ids: Tensor, live: Tensor, config: GenerationConfig
    ) -> None:
        # In transformers a hook's write to the positions lasts only if it gets all of them.
        last = position_ids[..., -1:]
        self._position_ids = last if tokens.shape[1] == self._past.length else last.clone()
        # Only the model knows where media go.
        if self.obstacle or any(holds_media(*each) for each in self._inputs.items()):
            output = self._call.model._prefill(self._text.ids, config, self._inputs)
            self.result = output.logits[:, -1]
        else:
            self.result = self._on_graphs(tokens, position_ids, live, is_prompt=True)

    def feed(self, tokens: Tensor) -> None:
        """`tokens` are [batch, 1 + drafts]."""
        position_ids = self._position_ids[..., self._drawn - 1, None] + 1
        self._width, self._drawn = tokens.shape[1], 0
        if self._width > 1:
            self._versions = self._weight_versions()
            position_ids = position_ids + torch.arange(self._width, device=tokens.device)
        self._position_ids = position_ids.clone() if self._has_users_code else position_ids
        self._past.extend(self._width, in_cache=bool(self.obstacle))
        if self.obstacle:
            self.result = self._own_step()
        else:
            live = self._text.live.unsqueeze(1).expand_as(tokens)
            self.result = self._on_graphs(tokens, position_ids, live, is_prompt=False)

    def undo_if_spoilt(self) -> bool:
        """A draft whose keys are not finite reaches the tokens before it, whatever the mask."""
        if self._width == 1:
            return False
        result = self.result
        has_nan = (
            result.status == Status.EMPTY if isinstance(result, Verified) else result[:, 0].isnan()
        )
        if not has_nan.any():
            return False
        self._past.undo_step(self._width)
        if self._call.recording:
            self._call.recording.rewind(self._width)
        self._position_ids, self._width, self._drawn = self._position_ids[..., :1] - 1, 1, 1
        return True

    def is_current(self) -> bool:
        """False once the caller's code has written to a weight that the step has read."""
        return self._width == 1 or self._versions == self._weight_versions()

    def draw(self) -> Tensor:
        """The tokens that follow the step's next column."""
        result, column = self.result, slice(self._drawn, None, self._width)
        self._drawn += 1
        if isinstance(result, Verified):
            tokens = self._counted(result.tokens[column], result.status[column])
        elif result.dim() == 2:
            tokens = self._counted(*self._chooser.draw(self._text.ids, result[column]))
        else:
            tokens = result
        self._chooser.settings["positions"] += 1
        return tokens

    def drop_the_rest(self) -> None:
        """Forgets the drafts that nothing was drawn after."""
        rejected = self._width - self._drawn
        self._past.step_done(rejected)
        if rejected and self._call.recording:
            self._call.recording.rewind(rejected)

    def are_on_graphs(self) -> bool:
        """False for good once the caller's code has changed the model."""
        may_have_changed = self._has_users_code and not self.obstacle
        if may_have_changed and (change := self._call.change()):
            self.obstacle = change
            self._call.leave_graphs(change)
        return not self.obstacle

    def _on_graphs(
        self, tokens: Tensor, position_ids: Tensor, live: Tensor, is_prompt: bool
    ) -> Tensor | Verified:
        call, chooser = self._call, self._chooser
        settings, process = {}, None
        if self._width > 1:
            # Else the draws wait, so that no processor or callback meets a rejected draft.
            if self._samples_in_graph and not (chooser.processors or self._has_users_code):
                settings = chooser.settings_for(tokens)
        elif self._samples_in_graph and (not self._has_users_code or chooser.is_as_read()):
            settings = chooser.settings
            process = partial(chooser.processors, self._text.ids) if chooser.processors else None
        call.add_to_stats({"steps": 1})
        rows = tokens, position_ids, live, self._past.for_step(self._width)
        return call.step(call.runner, *rows, settings, process, call.recording, is_prompt=is_prompt)

    def _weight_versions(self) -> list[int]:
        return [each._version for each in self._watched_weights]

    @cached_property
    def _watched_weights(self) -> list[Tensor]:
        weights = self._call.model.parameters() if self._has_users_code else ()
        return [each for each in weights if not each.is_inference()]

    def _own_step(self) -> Tensor:
        """The logits of a decoding step by the model's own forward pass."""
        model, inputs = self._call.model, self._inputs
        given = {name: value for name, value in inputs.items() if not holds_media(name, value)}
        given["attention_mask"] = self._past.mask()
        if given.get("position_ids") is not None:
            given["position_ids"] = self._position_ids
        given = model.prepare_inputs_for_generation(self._text.ids, next_sequence_length=1, **given)
        return model(**given, return_dict=True).logits[:, -1]  # type: ignore[no-any-return]

    def _counted(self, tokens: Tensor, status: Tensor) -> Tensor:
        with self._call.turn:
            self._call.runner.monitor.count_samples(status, self._text.live)
        return tokens
