"""`moegraph.from_pretrained`, which imports transformers only when it is called."""

from os import PathLike
from typing import Any


def from_pretrained(name: str | PathLike[str], *, model_class: Any = None, **options: Any) -> Any:
    """transformers' `from_pretrained`, except that FP8, MXFP4 and int4 experts stay packed.

    `name` is a hub name or a folder, and `options` are transformers' keywords. `model_class`
    defaults to `AutoModelForCausalLM`. Any other checkpoint loads as it does without moegraph.
    """
    from transformers import AutoModelForCausalLM

    from moegraph.engines.transformers.packed.loading import load_packed

    if not hasattr(model_class := model_class or AutoModelForCausalLM, "from_pretrained"):
        raise TypeError(
            f"from_pretrained: model_class is {model_class!r}; expected a model's class"
        )
    return load_packed(model_class.from_pretrained, name, **options)
