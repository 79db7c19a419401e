"""Reads a call's options for drafts, and names what keeps it from having any."""

from numbers import Integral, Real
from typing import Any

from transformers import Cache, DynamicCache, GenerationConfig

from moegraph.engines.transformers import lora
from moegraph.engines.transformers.generate.call import Call
from moegraph.engines.transformers.generate.drafts.assistant import Assistant
from moegraph.engines.transformers.generate.drafts.drafter import Drafter, Prompt
from moegraph.engines.transformers.generate.drafts.lookup import LONGEST_MATCH, Lookup
from moegraph.engines.transformers.generate.kv_cache import fixed_part
from moegraph.engines.transformers.models.parts import vocabulary_of

# Ways to draft that need more of the model than its logits.
_UNSERVED = ("assistant_early_exit", "use_mtp", "speculation_type")


def choose_drafter(
    call: Call,
    config: GenerationConfig,
    cache: Cache,
    is_watched: bool,
    prompt: Prompt,
    assistance: tuple[Any, Any, Any],
) -> Drafter | None:
    """`assistance` is the call's `assistant_model`, `tokenizer` and `assistant_tokenizer`."""
    assistant, looks_up = lora.without_wrapper(assistance[0]), config.prompt_lookup_num_tokens
    if config.get_generation_mode(assistant).value != "assisted_generation":
        return None
    obstacle = _target_obstacle(config, cache, is_watched)
    if not obstacle and call.runner.network.has_users_code:
        obstacle = "a hook or module of yours could steer each step, and expect one token in it"
    if not obstacle and len(prompt.input_ids) * 2 > max(call.runner.buckets):
        obstacle = f"no bucket holds a draft for each of {len(prompt.input_ids)} rows"
    if not obstacle and looks_up is None:
        obstacle = _assistant_obstacle(assistant, *assistance[1:])
    if obstacle:
        call.warn(f"moegraph: generate decodes without drafts, because {obstacle}")
        return None
    if looks_up is not None:
        most = _count("prompt_lookup_num_tokens", looks_up, least=1)
        longest = _count(
            "max_matching_ngram_size", config.max_matching_ngram_size or LONGEST_MATCH, 1
        )
        return Lookup(prompt.input_ids, vocabulary_of(call.model), most, longest)
    most = _count("num_assistant_tokens", _setting("num_assistant_tokens", config, assistant), 0)
    chance = _setting("assistant_confidence_threshold", config, assistant) or 0.0
    if not (isinstance(chance, Real) and 0 <= float(chance) <= 1):
        raise ValueError(
            f"generate: assistant_confidence_threshold is {chance!r}; accepted is 0 to 1"
        )
    return Assistant(call, assistant, prompt, config.do_sample, most, float(chance))


def _count(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"generate: {name} is {value!r}; accepted is an integer from {least} on")
    return int(value)


def _setting(name: str, config: GenerationConfig, assistant: Any) -> Any:
    """The assistant's own, as in transformers, unless the call has one."""
    default = config._get_default_generation_params()[name]
    of_call, own = getattr(config, name), getattr(assistant.generation_config, name, None)
    if of_call not in (None, default):
        return of_call
    return default if own is None else own


def _target_obstacle(config: GenerationConfig, cache: Cache, is_watched: bool) -> str | None:
    if name := next((name for name in _UNSERVED if getattr(config, name, None)), None):
        return f"it does not serve {name}"
    if part := fixed_part(cache):
        if "Compressed" in part or "Indexed" in part:
            return f"sparse attention may pick other keys in a step of several tokens ({part})"
        return f"the cache cannot be rewound ({part})"
    return "code of your own could see them in the cache that you passed" if is_watched else None


def _assistant_obstacle(assistant: Any, tokenizer: Any, assistant_tokenizer: Any) -> str | None:
    name = type(assistant).__name__
    # Gemma 4's reads the target's hidden states.
    if assistant.config.is_encoder_decoder or "Assistant" in name:
        return f"the assistant_model, a {name}, is no decoder of its own"
    if assistant_tokenizer is not None and tokenizer.get_vocab() != assistant_tokenizer.get_vocab():
        return "the assistant_model has another tokenizer"
    if getattr(assistant, "_is_stateful", False) or not assistant._supports_default_dynamic_cache():
        return f"the cache of the assistant_model cannot be rewound ({name})"
    if part := fixed_part(DynamicCache(config=assistant.config.get_text_config(decoder=True))):
        return f"the cache of the assistant_model cannot be rewound ({part})"
    return None
