"""The decoding loop."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from moegraph.engines.transformers.attention.dynamic import CACHE
from moegraph.engines.transformers.generate.call import Call
from moegraph.engines.transformers.generate.drafts.choice import choose_drafter
from moegraph.engines.transformers.generate.drafts.drafter import Prompt
from moegraph.engines.transformers.generate.drafts.speculation import Speculation
from moegraph.engines.transformers.generate.kv_cache import KVCache, room_in
from moegraph.engines.transformers.generate.steps import Steps
from moegraph.engines.transformers.generate.text import Text
from moegraph.engines.transformers.models.parts import vocabulary_of
from moegraph.engines.transformers.provenance import is_unpatched
from moegraph.engines.transformers.sampling import Chooser, keep_outputs
from moegraph.engines.transformers.unsupported import cache_obstacle, holds_media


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
    assistant_model: Any = None,
    assistant_tokenizer: object = None,
    **inputs: Any,
) -> Any:
    """Greedy or sampled decoding on the runner, with the results of transformers' own loop."""
    config, runner, model = generation_config, call.runner, call.model
    processors, kept = keep_outputs(logits_processor, config)
    chooser = Chooser(processors, config.do_sample, call.seeds, input_ids)
    # The caller's processor runs between graphs, not in a break: it may even call `generate`.
    has_users_processor = _has_users_code(chooser.processors)
    has_users_code = has_users_processor or _has_users_code(stopping_criteria, streamer)
    has_users_code |= runner.network.has_users_code
    pad, scores = config._pad_token_tensor, kept.get("scores")
    text = Text(input_ids, stopping_criteria, streamer, pad, scores, has_users_code=has_users_code)
    samples_in_graph = runner.sampler_part.active and not has_users_processor
    if samples_in_graph and not has_users_code and chooser.processors:
        chooser.take_over_biases(input_ids, vocabulary_of(model))

    if inputs.get(CACHE) is None:
        inputs[CACHE] = runner.network.new_cache()
    cache, padding = inputs[CACHE], inputs["attention_mask"]
    if padding is None:  # Later versions drop a mask that hides nothing.
        padding = input_ids.new_ones(len(input_ids), config._mask_length)
    tokens, position_ids = _new_tokens(input_ids, padding, cache, inputs.get("position_ids"))
    if call.recording and any(holds_media(*each) for each in inputs.items()):
        raise ValueError("record: the prompt has media, and such a prompt does not run on graphs")
    # A streamer has had the prompt by now.
    if obstacle := cache_obstacle(cache) or (call.change() if has_users_code else None):
        call.leave_graphs(obstacle)

    # The caller's code may read or edit the caller's cache between steps, so that one stays.
    is_watched = has_users_code and getattr(cache, "_is_user_defined", False)
    prompt = Prompt(input_ids, padding, logits_processor, chooser.settings["seeds"])
    assistance = assistant_model, tokenizer, assistant_tokenizer
    speculation = None
    if drafter := choose_drafter(call, config, cache, is_watched, prompt, assistance):
        cached = padding.shape[1] - input_ids.shape[1]  # without being passed again
        max_length = min(config.max_length, room_in(cache) + 1 - cached)
        speculation = Speculation(drafter, text, max_length, max(runner.buckets))
    past = KVCache(
        None if is_watched else runner,
        cache,
        padding,
        has_mask=inputs["attention_mask"] is not None,
        most_drafts=speculation.most if speculation else 0,
    )
    steps = Steps(
        call,
        text,
        chooser,
        past,
        inputs,
        obstacle=obstacle,
        samples_in_graph=samples_in_graph,
        has_users_code=has_users_code,
    )
    with ExitStack() as cleanup:
        cleanup.callback(past.release)
        if speculation:
            cleanup.callback(speculation.close, call.add_to_stats)
        steps.feed_prompt(tokens, position_ids, padding[:, -tokens.shape[1] :].bool(), config)
        _finish(text, steps, speculation)

    if streamer is not None:
        streamer.end()
    if config.return_dict_in_generate:
        outputs: dict[str, Any] = {name: tuple(each) for name, each in kept.items()}
        return GenerateDecoderOnlyOutput(sequences=text.ids, **outputs, **{CACHE: cache})
    return text.ids


def _finish(text: Text, steps: Steps, speculation: Speculation | None) -> None:
    while True:
        try:
            text.append(steps.draw())
            while not all(text.done) and steps.are_on_graphs():
                if not (speculation and speculation.accepts(steps.is_current())):
                    break
                text.append(steps.draw())
        finally:
            steps.drop_the_rest()
        if all(text.done):
            return
        if speculation and not steps.obstacle:
            steps.feed(speculation.propose())
            if not steps.undo_if_spoilt():
                speculation.learn(steps.result)
                continue
            speculation = None
        steps.feed(text.last_column())


def _has_users_code(*callbacks: object) -> bool:
    """Of processors, stopping criteria, a streamer, or lists of them."""
    return any(
        not is_unpatched(each) or (isinstance(each, list) and _has_users_code(*each))
        for each in callbacks
        if each is not None
    )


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
    positions = position_ids[..., -length:].expand(*position_ids.shape[:-2], batch, length)
    return tokens, positions.clone(memory_format=torch.contiguous_format)  # A hook may write to it.
