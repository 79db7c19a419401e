"""The way from transformers' `generate` into our decoding loop."""

from collections.abc import Callable
from functools import cache
from typing import Any

from transformers.generation.configuration_utils import GenerationMode


def generate_with(loop: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> Any:
    """Lets transformers validate and prepare a call, and has `loop` decode it."""
    # `generate(custom_generate=loop)` would withhold the streamer and the tokenizer from us.
    driver = alias(model, _driver_class(model.__class__))
    driver.decoding_loop = loop
    return type(model).generate(driver, **arguments)


def alias(model: Any, kind: type) -> Any:
    """Another object with the same attributes: what is written to one shows in the other."""
    other: Any = object.__new__(kind)
    other.__dict__ = vars(model)
    return other


@cache
def _driver_class(model_class: Any) -> type:
    def loop(driver: Any, *args: Any, **kwargs: Any) -> Any:
        return driver.decoding_loop(*args, **kwargs)

    def validate(driver: Any, mode: GenerationMode, config: Any, arguments: dict[str, Any]) -> None:
        """Our loop lacks the limits of transformers' assisted one."""
        if not hasattr(assistant := arguments.get("assistant_model", driver), "generation_config"):
            raise TypeError(
                f"generate: assistant_model is a {type(assistant).__name__}; accepted is a model "
                "of transformers that generates"
            )
        mode = GenerationMode.SAMPLE if config.do_sample else GenerationMode.GREEDY_SEARCH
        model_class._validate_generation_mode(driver, mode, config, arguments)

    members = {"_sample": loop, "_assisted_decoding": loop, "_validate_generation_mode": validate}
    traits = {"__module__": model_class.__module__, "__slots__": ["decoding_loop"]}
    return type(model_class.__name__, (model_class,), members | traits)
