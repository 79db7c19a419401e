"""The decoding loop, and the way into it from transformers' `generate`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

import moegraph
from moegraph.engines.transformers.sampling import split_processors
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


def decode(
    step: Callable[..., moegraph.Samples],
    report_status: Callable[[Tensor], None],
    input_ids: Any,
    *,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: Any,
    attention_mask: Tensor,
    position_ids: Tensor,
    past_key_values: Cache,
    streamer: Any = None,
    **_already_served: Any,
) -> Any:
    """Greedy or sampled decoding on `Runner.step`, with the results of transformers' own loop.

    `report_status` receives the sampler's status for all the tokens that were kept.
    """
    batch, device = len(input_ids), input_ids.device
    processors, settings = split_processors(
        logits_processor, generation_config.do_sample, batch, device
    )
    pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)

    tokens = input_ids
    if input_ids.shape[1] == attention_mask.shape[1]:  # Else only the new tokens were passed.
        tokens = input_ids[:, int(past_key_values.get_seq_length()) :]
    if tokens.shape[1] == 0:
        raise ValueError(
            f"generate: past_key_values already holds all {input_ids.shape[1]} tokens of "
            "input_ids; at least one must be new"
        )
    position_ids = position_ids[:, -tokens.shape[1] :].expand_as(tokens)

    finished = torch.zeros(batch, dtype=torch.bool, device=device)
    statuses: list[Tensor] = []
    while not statuses or not finished.all():
        settings["positions"] = torch.full_like(settings["seeds"], len(statuses))
        process = partial(processors, input_ids) if processors else None
        drawn, status = step(
            tokens, position_ids, attention_mask, past_key_values, settings, process
        )
        if pads_finished:
            drawn = torch.where(finished, generation_config._pad_token_tensor, drawn)
        statuses.append(status.masked_fill(finished, moegraph.Status.PADDED))
        if streamer is not None:
            streamer.put(drawn.cpu())

        tokens = drawn.unsqueeze(1)
        input_ids = torch.cat([input_ids, tokens], dim=1)
        position_ids = position_ids[:, -1:] + 1
        attention_mask = torch.cat([attention_mask, attention_mask.new_ones(batch, 1)], dim=1)
        finished |= stopping_criteria(input_ids, None)

    report_status(torch.cat(statuses))
    if streamer is not None:
        streamer.end()
    if generation_config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=input_ids, past_key_values=past_key_values)
    return input_ids
