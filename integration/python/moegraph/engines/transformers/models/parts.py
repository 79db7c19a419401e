"""Finds the parts of a language model."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from moegraph.engines.transformers.models import registry
from moegraph.engines.transformers.provenance import is_own

CACHE_NAMES = {"past_key_values", "cache_params", "cache"}


class ModelParts(NamedTuple):
    """The nested modules of a language model. The decoder is the trunk, or its text part."""

    head: PreTrainedModel  # holds `lm_head` and the trunk
    trunk: PreTrainedModel
    decoder: PreTrainedModel

    @classmethod
    def of(cls, model: Any) -> "ModelParts":
        head = model._modules.get("language_model", model)
        trunk = head._modules.get("model", head._modules.get("transformer", head))
        return cls(head, trunk, trunk._modules.get("language_model", trunk))

    def token_mixing(self) -> Iterator[tuple[str, nn.Module]]:
        """The plain attention modules and the mixers, by their paths in the decoder."""
        name = "layers" if "layers" in self.decoder._modules else "blocks"
        for index, layer in getattr(self.decoder._modules.get(name), "_modules", {}).items():
            yield from _token_mixing(layer, f"{name}.{index}")

    def mixers(self, packed: bool = False) -> list[nn.Module]:
        """A `packed` batch gives no module a cache: the attention function keeps it."""
        is_attention = _calls_attention_function if packed else registry.is_plain_attention
        return [each for _, each in self.token_mixing() if not is_attention(each)]


def towers(model: nn.Module) -> list[nn.Module]:
    """The modules around the decoder other than `lm_head`, such as an encoder of images."""
    parts = ModelParts.of(model)
    outer = [each for each in dict.fromkeys((model, *parts)) if each is not parts.decoder]
    named = (pair for module in outer for pair in module.named_children())
    return [child for name, child in named if name != "lm_head" and child not in parts]


def _token_mixing(parent: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent._modules.items():
        if child is None:
            continue
        if type(child).__name__ in ("ModuleList", registry.family_of(child).container):
            yield from _token_mixing(child, f"{path}.{name}")
        elif registry.is_plain_attention(child) or _takes_the_cache(child):
            yield f"{path}.{name}", child


def _calls_attention_function(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _takes_the_cache(module: nn.Module) -> bool:
    return not CACHE_NAMES.isdisjoint(parameter_names(module))


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """What transformers calls the arguments of `module`, which may be a subclass or a wrapper."""
    for each in module.modules():
        for kind in type(each).__mro__:
            if kind.__module__.startswith("transformers.models.") and "forward" in vars(kind):
                names = _names_of(kind.forward)[1:]  # type: ignore[attr-defined]
                if each is module or not CACHE_NAMES.isdisjoint(names):
                    return names
    return _names_of(module.forward)


def _names_of(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled code
        return ()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def vocabulary_of(model: Any) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def defined_beside(module: nn.Module, name: str) -> Any:
    return getattr(sys.modules[type(module).__module__], name)


def check_is_mixture(model: nn.Module) -> None:
    kind = type(model)
    # A subclass or remote code may compute anything.
    is_stock = kind.__module__.startswith("transformers.models.")
    if not (is_stock and hasattr(kind, "generate") and registry.is_mixture(model)):
        raise TypeError(
            f"enable: model is a {kind.__module__}.{kind.__name__}; accepted is one of "
            "transformers' own generating models with mixture-of-experts layers, such as "
            "MixtralForCausalLM or Qwen3MoeForCausalLM"
        )


def runs_on_graphs(model: nn.Module) -> bool:
    """Whether its architecture does."""
    head, _, decoder = ModelParts.of(model)
    # A patch of `generate` can be undone, so it is no trait of the architecture.
    generate = getattr(type(model), "generate", None)
    has_own_loop = generate is not GenerationMixin.generate and is_own(generate)
    is_listed = registry.package_of(decoder) in registry.FAMILIES
    is_listed |= registry.package_of(model) in registry.DENSE_FAMILIES
    return is_listed and "lm_head" in head._modules and not has_own_loop
