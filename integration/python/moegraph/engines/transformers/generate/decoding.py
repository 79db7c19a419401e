"""The decoding loop, and the way into it from transformers' `generate`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    Cache,
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from transformers.generation.utils import GenerateDecoderOnlyOutput

from moegraph.engines.transformers.attention.dynamic import CACHE
from moegraph.engines.transformers.generate.kv_cache import KVCache
from moegraph.engines.transformers.generate.runner import GenerateRunner
from moegraph.engines.transformers.moe.recording import Recording
from moegraph.engines.transformers.provenance import is_unpatched
from moegraph.engines.transformers.sampling import Chooser, keep_outputs
from moegraph.engines.transformers.unsupported import cache_obstacle, is_media


def generate_with(loop: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> Any:
    """Lets transformers validate and prepare a call, and has `loop` decode it."""
    # `generate(custom_generate=loop)` would withhold the streamer and the tokenizer from us.
    driver: Any = object.__new__(_driver_class(model.__class__))
    driver.__dict__ = vars(model)  # the same dict: what `generate` writes, it writes on the model
    driver.decoding_loop = loop
    return type(model).generate(driver, **arguments)


@cache
def _driver_class(model_class: type) -> type:
    def _sample(driver: Any, *args: Any, **kwargs: Any) -> Any:
        return driver.decoding_loop(*args, **kwargs)

    members = {"_sample": _sample, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members | {"__slots__": ["decoding_loop"]})


class Call(NamedTuple):
    """What the loop needs of a call, besides what transformers hands it."""

    model: Any
    runner: GenerateRunner
    turn: AbstractContextManager[Any]  # is held while this call uses the runner
    step: Callable[..., Tensor]  # the runner's, when it is this call's turn
    change: Callable[[], str | None]  # names what has changed in the model since the call began
    leave_graphs: Callable[[str], None]  # tells the caller why, or raises
    seeds: Tensor | None
    recording: Recording | None


def decode(
    call: Call,
    input_ids: Any,
    *,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    streamer: Any = None,
    synced_gpus: bool = False,
    tokenizer: object = None,
    **inputs: Any,
) -> Any:
    """Greedy or sampled decoding on the runner, with the results of transformers' own loop."""
    config, runner, model = generation_config, call.runner, call.model
    batch, device = len(input_ids), input_ids.device
    processors, kept = keep_outputs(logits_processor, config)
    chooser = Chooser(processors, config.do_sample, call.seeds, input_ids)
    pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    # The caller's processor runs between graphs, not in a break: it may even call `generate`.
    has_users_processor = _has_users_code(chooser.processors)
    has_users_code = has_users_processor or _has_users_code(stopping_criteria, streamer)
    has_users_code |= runner.network.has_users_code
    samples_in_graph = runner.sampler_part.active and not has_users_processor

    if inputs.get(CACHE) is None:
        inputs[CACHE] = runner.network.new_cache()
    cache, padding = inputs[CACHE], inputs["attention_mask"]
    if padding is None:  # Later versions drop a mask that hides nothing.
        padding = input_ids.new_ones(batch, config._mask_length)
    tokens, position_ids = _new_tokens(input_ids, padding, cache, inputs.get("position_ids"))
    has_media = any(_holds_media(name, value) for name, value in inputs.items())

    if has_media and call.recording:
        raise ValueError("record: the prompt has media, and such a prompt does not run on graphs")
    # A streamer has had the prompt by now.
    if obstacle := cache_obstacle(cache) or (call.change() if has_users_code else None):
        call.leave_graphs(obstacle)

    has_mask = inputs["attention_mask"] is not None
    past = KVCache(runner, cache, padding, has_mask=has_mask, has_users_code=has_users_code)
    finished = torch.zeros(batch, dtype=torch.bool, device=device)
    done, is_first = [False], True
    live = padding[:, -tokens.shape[1] :].bool()
    try:
        while True:
            logits = None
            if is_first and (has_media or obstacle):  # Only the model knows where the media go.
                logits = model._prefill(input_ids, config, inputs).logits[:, -1]
            elif obstacle:
                logits = _own_step(model, input_ids, inputs, past.mask(), position_ids)
            else:
                step = partial(call.step, tokens, position_ids, live, past.for_step())
                if samples_in_graph and (not has_users_code or chooser.is_as_read()):
                    process = partial(chooser.processors, input_ids) if chooser.processors else None
                    drawn = step(chooser.settings, process, call.recording)
                else:
                    logits = step({}, None, call.recording)
            if logits is not None:
                drawn, status = chooser.draw(input_ids, logits)
                with call.turn:
                    runner.monitor.count_samples(status, ~finished)
            past.step_done()
            if pads_finished and any(done) and config._pad_token_tensor is not None:
                drawn = torch.where(finished, config._pad_token_tensor, drawn)

            tokens = drawn.unsqueeze(1)
            input_ids = torch.cat([input_ids, tokens], dim=1)
            finished |= stopping_criteria(input_ids, _or_none(kept.get("scores")))
            if streamer is not None:
                streamer.put(drawn.cpu())
            if all(done := finished.tolist()):
                break
            position_ids, live = position_ids[..., -1:] + 1, ~finished.unsqueeze(1)
            chooser.settings["positions"] += 1
            is_first = False
            if has_users_code and not obstacle:  # It may have edited the tokens, or the model.
                tokens = input_ids[:, -1:].contiguous()
                if obstacle := call.change():
                    call.leave_graphs(obstacle)
            past.extend(in_cache=bool(obstacle))
    finally:
        past.release()

    if streamer is not None:
        streamer.end()
    if config.return_dict_in_generate:
        outputs: dict[str, Any] = {name: tuple(each) for name, each in kept.items()}
        return GenerateDecoderOnlyOutput(sequences=input_ids, **outputs, **{CACHE: cache})
    return input_ids


def _has_users_code(*callbacks: object) -> bool:
    """Of processors, stopping criteria, a streamer, or lists of them."""
    return any(
        not is_unpatched(each) or (isinstance(each, list) and _has_users_code(*each))
        for each in callbacks
        if each is not None
    )


def _holds_media(name: str, value: Any) -> bool:
    if name == "mm_encoder_outputs":  # Later versions have already turned the pixels into these.
        return any(each is not None for each in (value or {}).values())
    return is_media(name) and value is not None


def _own_step(
    model: Any, input_ids: Tensor, inputs: dict[str, Any], mask: Tensor | None, position_ids: Tensor
) -> Tensor:
    """The logits of a decoding step by the model's own forward pass."""
    given = {name: value for name, value in inputs.items() if not _holds_media(name, value)}
    given["attention_mask"] = mask
    if given.get("position_ids") is not None:
        given["position_ids"] = position_ids
    prepared = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **given)
    return model(**prepared, return_dict=True).logits[:, -1]  # type: ignore[no-any-return]


def _or_none(scores: list[Tensor] | None) -> Any:
    return None if scores is None else tuple(scores)


def _new_tokens(
    input_ids: Tensor, padding: Tensor, cache: Cache, position_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tokens that `cache` does not hold yet, and their positions."""
    tokens = input_ids
    if input_ids.shape[1] == padding.shape[1]:  # Else only the new tokens were passed.
        tokens = input_ids[:, int(cache.get_seq_length()) :]
    batch, length = tokens.shape
    if length == 0:
        raise ValueError(
            f"generate: past_key_values already holds all {input_ids.shape[1]} tokens of "
            "input_ids; at least one must be new"
        )
    if position_ids is None:  # The model takes none, and counts padding too.
        position_ids = torch.arange(padding.shape[1], device=tokens.device)[None]
    return tokens, position_ids[..., -length:].expand(*position_ids.shape[:-2], batch, length)
