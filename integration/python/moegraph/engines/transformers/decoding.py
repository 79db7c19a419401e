"""The decoding loop, and the way into it from transformers' `generate`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

import moegraph
from moegraph.engines.transformers.context import CACHE
from moegraph.engines.transformers.obstacles import is_media
from moegraph.engines.transformers.past import Past
from moegraph.engines.transformers.recording import Recording
from moegraph.engines.transformers.runner import Runner
from moegraph.engines.transformers.sampling import keep_outputs, split_processors
from moegraph.engines.transformers.shadow import shallow_copy


def generate_with(loop: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> Any:
    """Lets transformers validate and prepare a call, and has `loop` decode it."""
    # `generate(custom_generate=loop)` would withhold the streamer and the tokenizer from us.
    driver = shallow_copy(model)
    driver.__class__ = _driver_class(model.__class__)
    driver.decoding_loop = loop
    return type(model).generate(driver, **arguments)


@cache
def _driver_class(model_class: type) -> type:
    def _sample(driver: Any, *args: Any, **kwargs: Any) -> Any:
        return driver.decoding_loop(*args, **kwargs)

    members = {"_sample": _sample, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


class Call(NamedTuple):
    """What the loop needs of a call, besides what transformers hands it."""

    model: Any
    runner: Runner
    step: Callable[..., moegraph.Samples]  # the runner's, when it is this call's turn
    seeds: Tensor | None
    recording: Recording | None


def decode(
    call: Call,
    input_ids: Any,
    *,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: Any,
    streamer: Any = None,
    synced_gpus: bool = False,
    tokenizer: Any = None,
    **inputs: Any,
) -> Any:
    """Greedy or sampled decoding on `Runner.step`, with the results of transformers' own loop."""
    config, runner = generation_config, call.runner
    batch, device = len(input_ids), input_ids.device
    processors, kept = keep_outputs(logits_processor, config)
    processors, settings = split_processors(processors, config.do_sample, call.seeds, batch, device)
    pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)

    if inputs.get(CACHE) is None:
        inputs[CACHE] = runner.network.new_cache()
    cache, padding = inputs[CACHE], inputs["attention_mask"]
    if padding is None:  # Later versions drop a mask that hides nothing.
        padding = input_ids.new_ones(batch, config._mask_length)
    tokens, position_ids = _new_tokens(input_ids, padding, cache, inputs.get("position_ids"))
    has_media = any(is_media(name) and value is not None for name, value in inputs.items())

    if has_media and call.recording:
        raise ValueError("record: the prompt has media, and such a prompt does not run on graphs")

    past = Past(runner, cache, padding, [*processors, *stopping_criteria, streamer])
    finished = torch.zeros(batch, dtype=torch.bool, device=device)
    done = [False]
    live = padding[:, -tokens.shape[1] :].bool()
    try:
        while True:
            if has_media:  # Only the model knows where the media go.
                logits = call.model._prefill(input_ids, config, inputs).logits[:, -1]
                logits = processors(input_ids, logits.to(torch.float32, copy=True))
                drawn, status = moegraph.sample(logits, logprobs=None, **settings)
                runner.monitor.count_samples(status)
                has_media = False
            else:
                process = partial(processors, input_ids) if processors else None
                drawn, _ = call.step(
                    tokens, position_ids, live, past.for_step(), settings, process, call.recording
                )
            past.step_done()
            if pads_finished and any(done):
                drawn = torch.where(finished, config._pad_token_tensor, drawn)
            if streamer is not None:
                streamer.put(drawn.cpu())

            tokens = drawn.unsqueeze(1)
            input_ids = torch.cat([input_ids, tokens], dim=1)
            finished |= stopping_criteria(input_ids, _or_none(kept.get("scores")))
            if all(done := finished.tolist()):
                break
            position_ids, live = position_ids[..., -1:] + 1, ~finished.unsqueeze(1)
            settings["positions"] += 1
            past.extend()
    finally:
        past.release()

    if streamer is not None:
        streamer.end()
    if config.return_dict_in_generate:
        outputs: dict[str, Any] = {name: tuple(each) for name, each in kept.items()}
        return GenerateDecoderOnlyOutput(sequences=input_ids, **outputs, **{CACHE: cache})
    return input_ids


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
