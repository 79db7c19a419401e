"""Names whatever keeps a `generate` call off the graphs."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, StaticCache

from moegraph.engines.transformers.context import CACHE
from moegraph.engines.transformers.hub_kernels import kernel_of, with_functions
from moegraph.engines.transformers.swap import DTYPES

_STOCK_ARGUMENTS = ("assistant_model", "custom_generate", "synced_gpus")
_STOCK_SETTINGS = (
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "compile_config",
    "is_assistant",
)
# The settings by which transformers picks a loop other than greedy search or sampling.
_MODE_SETTINGS = (
    "penalty_alpha",
    "dola_layers",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "constraints",
    "force_words_ids",
)
# What `generate` consumes itself, and the model inputs that the decoding loop passes on.
_SERVED_ARGUMENTS = {
    "inputs",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "tokenizer",
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    CACHE,
}
_KNOWN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
_MEDIA = re.compile(r"pixel_|image_|video_|audio_|input_features|feature_|mm_token_type|_patches")


def is_media(name: str) -> bool:
    """Whether a model input describes the prompt's images, video or audio."""
    return _MEDIA.search(name) is not None


def call_obstacles(model: Any, arguments: dict[str, Any]) -> Iterator[str]:
    """The options of a call, or of the model's generation config, that graphs do not serve."""
    yield from (name for name in _STOCK_ARGUMENTS if arguments.get(name) not in (None, False))
    skipped = {"generation_config", *_STOCK_ARGUMENTS, *_SERVED_ARGUMENTS}
    options = {name: value for name, value in arguments.items() if name not in skipped}
    config, unknown = model._prepare_generation_config(
        arguments.get("generation_config"), **options
    )
    yield from (name for name, value in unknown.items() if value is not None and not is_media(name))
    yield from (name for name in _STOCK_SETTINGS if getattr(config, name))

    if config.num_beams > 1:
        yield f"num_beams={config.num_beams}"
    elif (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        causes = [name for name in _MODE_SETTINGS if getattr(config, name, None)]
        yield from causes or [mode]
    if not config.use_cache:
        yield "use_cache=False"
    if config.cache_implementation not in (None, "dynamic", "static"):
        yield f"cache_implementation={config.cache_implementation!r}"

    # Another cache might keep the tensors that it is given, and those belong to the graphs.
    cache = arguments.get("past_key_values", arguments.get(CACHE))
    is_known = type(cache) in (DynamicCache, StaticCache) or _is_the_model_s(type(cache))
    if cache is not None and (not is_known or cache.offloading):
        yield f"past_key_values that is offloaded or a {type(cache).__name__}"
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.device != model.device:
            yield f"{name} on {value.device} for a model on {model.device}"
    if torch.is_autocast_enabled("cuda" if model.device.type == "cuda" else "cpu"):
        yield "autocast"


def _is_the_model_s(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def model_obstacles(model: Any) -> Iterator[str]:
    """The traits of a model that a replay would get wrong. Only the first module is named."""
    tensors = list(chain(model.parameters(), model.buffers()))
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        yield f"weights on {' and '.join(devices)}"
    if model.dtype not in DTYPES:
        yield f"weights of {model.dtype}"
    for kind in {type(tensor) for tensor in tensors} - {nn.Parameter, Tensor}:
        yield f"weights of type {kind.__name__}"

    yield from _config_obstacles(model.config.get_text_config(decoder=True), model.training)

    hooks = nn.modules.module
    for hook in chain(
        hooks._global_forward_pre_hooks.values(), hooks._global_forward_hooks.values()
    ):
        # A capture on another thread has one of its own for the moment.
        if not getattr(hook, "__module__", "").startswith("moegraph."):
            yield "a global forward hook"
    for name, module in model.named_modules():
        if obstacle := _module_obstacle(module):
            yield f"{obstacle} at {name or 'the top of the model'}"
            break


def _config_obstacles(config: Any, training: bool) -> Iterator[str]:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # Some models have one for each type of layer.
        rope_type = each.get("rope_type", "") if isinstance(each, dict) else ""
        # These two recompute their frequencies on the host as the sequence grows.
        if "dynamic" in rope_type or rope_type == "longrope":
            yield f"rope_type={rope_type!r}"
    settings = vars(config)
    if not settings.get("is_causal", True):
        yield "is_causal=False"
    if settings.get("use_bidirectional_attention") in (True, "all"):
        yield "use_bidirectional_attention"
    if training:
        for name, value in settings.items():
            if value and re.search(r"dropout$|pdrop$|jitter", name):
                yield f"{name} in training mode"


def _module_obstacle(module: nn.Module) -> str | None:
    """Python that a replay would skip, or whose changing state it would miss."""
    if not type(module).__module__.startswith(_KNOWN_MODULES):
        return f"a module of type {type(module).__name__}"
    if any("forward" in vars(each) and not kernel_of(each) for each in with_functions(module)):
        return "a replaced forward"
    for hook in chain(module._forward_pre_hooks.values(), module._forward_hooks.values()):
        # Transformers leaves its own hooks behind; they act only when outputs are asked for.
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            return "a forward hook"
    return None
