"""Names whatever keeps a `generate` call off the graphs."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel, StaticCache

from moegraph.engines.transformers.attention.dynamic import CACHE
from moegraph.engines.transformers.models.parts import ModelParts, towers
from moegraph.engines.transformers.models.registry import family_of
from moegraph.engines.transformers.provenance import ModelCode, is_own, is_unpatched

_STOCK_ARGUMENTS = ("custom_generate", "synced_gpus")
_STOCK_SETTINGS = (
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "compile_config",
    "is_assistant",
    "assistant_ensemble_weight",  # which changes the text
)
_SERVED_MODES = ("greedy_search", "sample", "assisted_generation")
# The settings by which transformers picks another loop.
_MODE_SETTINGS = ("penalty_alpha", "dola_layers", "constraints", "force_words_ids")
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
    "assistant_model",
    "assistant_tokenizer",
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    CACHE,
}
_MEDIA = re.compile(r"pixel_|image_|video_|audio_|input_features|feature_|mm_token_type|_patches")


def is_media(name: str) -> bool:
    """Whether a model input describes the prompt's images, video or audio."""
    return _MEDIA.search(name) is not None


def holds_media(name: str, value: Any) -> bool:
    if name == "mm_encoder_outputs":  # Later versions have already turned the pixels into these.
        return any(each is not None for each in (value or {}).values())
    return is_media(name) and value is not None


def call_obstacles(model: Any, arguments: dict[str, Any]) -> Iterator[str]:
    """The options of a call, or of the model's generation config, that graphs do not serve."""
    yield from (name for name in _STOCK_ARGUMENTS if arguments.get(name) not in (None, False))
    skipped = {"generation_config", *_STOCK_ARGUMENTS, *_SERVED_ARGUMENTS}
    options = {name: value for name, value in arguments.items() if name not in skipped}
    config, unknown = model._prepare_generation_config(
        arguments.get("generation_config"), **options
    )
    yield from (name for name, value in unknown.items() if value is not None and not is_media(name))
    yield from (name for name in _STOCK_SETTINGS if getattr(config, name, None))

    if config.num_beams > 1:
        yield f"num_beams={config.num_beams}"
    elif (mode := config.get_generation_mode().value) not in _SERVED_MODES:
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
    yield from thread_obstacles(model.device)


def thread_obstacles(device: torch.device) -> Iterator[str]:
    if torch.is_autocast_enabled("cuda" if device.type == "cuda" else "cpu"):
        yield "autocast"
    yield from global_obstacles()


def global_obstacles() -> Iterator[str]:
    hooks = nn.modules.module
    for hook in (*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()):
        # A capture on another thread has one of its own for the moment.
        if not getattr(hook, "__module__", "").startswith("moegraph."):
            yield "a global forward hook"
    # Such a mode expects to see each operator, and a replay shows it none.
    function_modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    for mode in (*function_modes, *_get_current_dispatch_mode_stack()):
        if not is_own(type(mode)):
            yield f"the torch mode {type(mode).__name__}"


def cache_obstacle(cache: Cache) -> str | None:
    """Of the cache that `generate` has prepared. A break gives it only part of its arguments."""
    layers = {(type(layer), *vars(layer)): layer for layer in cache.layers}  # one of each kind
    for each in (cache, *layers.values()):
        if not is_unpatched(each):
            return f"a cache with replaced code in {type(each).__name__}"
    return None


def _is_the_model_s(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def model_obstacles(model: PreTrainedModel, code: ModelCode, packed: bool) -> Iterator[str]:
    """The traits of a model that no break makes up for. Only the first module is named."""
    tensors = list(chain(model.parameters(), model.buffers()))
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        yield f"weights on {' and '.join(devices)}"
    if any(each.dtype == torch.float64 for each in model.parameters()):
        yield f"weights of {torch.float64}"

    yield from _config_obstacles(model.config.get_text_config(decoder=True))
    parts = ModelParts.of(model)
    in_graphs = set(parts.decoder.modules()).difference(
        *(m.modules() for m in parts.mixers(packed))
    )
    unused = {each for tower in towers(model) for each in tower.modules()}
    for name, module in model.named_modules():
        obstacle = family_of(module).unsupported(module)
        # A capture's torch mode calls such a function by name, which applies a patch twice.
        if module not in unused and (patched := code[module].replaced_in_torch):
            obstacle = f"a replaced {patched[0]}"
        if not obstacle and module in in_graphs:
            obstacle = _growing_rope(module)
        if obstacle:
            yield f"{obstacle} at {name or 'the top of the model'}"
            break


def _growing_rope(module: nn.Module) -> str | None:
    types = vars(module).get("rope_type", "")  # Some have one for each type of layer.
    for rope_type in types.values() if isinstance(types, dict) else [types]:
        # These recompute their frequencies or scale on the host as the sequence grows.
        if "dynamic" in rope_type or rope_type == "longrope":
            return f"rope_type={rope_type!r}"
    return None


def _config_obstacles(config: PreTrainedConfig) -> Iterator[str]:
    settings = vars(config)
    if not settings.get("is_causal", True):
        yield "is_causal=False"
    if settings.get("use_bidirectional_attention") in (True, "all"):
        yield "use_bidirectional_attention"
