"""Opens what a user names as a model, a folder or a hub name, or says in a sentence why not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from moegraph.engines.transformers.swap import is_mixture

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


class CheckpointError(ValueError):
    """Its message is one line, and all that the user needs."""


def load(name: str, dtype: torch.dtype, accept_dense: bool = False) -> tuple[Any, Any]:
    """The language model and its tokenizer."""
    place, tokenizer = examine(name, accept_dense)
    with explained(f"the weights of {name!r} cannot be loaded"):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            place,
            dtype=dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = loaded
    # transformers fills both kinds with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"the weights of {name!r} lack {_some(missing)}")
    if misfits := sorted(key for key, *_ in report["mismatched_keys"]):
        raise CheckpointError(f"the config.json of {name!r} does not fit {_some(misfits)}")
    return model, tokenizer


def examine(
    name: str, accept_dense: bool = False, trust_remote_code: bool = False, **options: Any
) -> tuple[str, Any]:
    """Checks all that can be before the weights are fetched. Returns the place and the tokenizer.

    `options` are keywords of `from_pretrained`.
    """
    folder = _folder_of(name)
    place = name if folder is None else str(folder)
    options["trust_remote_code"] = trust_remote_code
    if folder is None:
        with explained(f"{name!r} is not a folder, and the hub gave no such model"):
            cached_file(name, "config.json", revision=options.get("revision"))
    with explained(f"the config.json of {name!r} is not usable"):
        config = transformers.AutoConfig.from_pretrained(place, **options)
        skeleton = _skeleton(config, trust_remote_code)
    if not (accept_dense or is_mixture(skeleton)):
        raise CheckpointError(
            f"{name!r} is a dense model ({type(skeleton).__name__}), and moegraph needs a mixture "
            "of experts, such as Qwen3-MoE, Mixtral or GraniteMoE"
        )
    if folder is not None and not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise CheckpointError(f"the folder {name!r} has no weights, such as model.safetensors")
    return place, _tokenizer(name, place, options)


@contextmanager
def explained(what: str, quiet: bool = True) -> Iterator[None]:
    """For a step of loading, whose libraries raise errors of any kind and length."""
    verbosity = transformers.logging.get_verbosity()
    if quiet:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        yield
    except Exception as error:
        cause = re.split(r"(?<=[^.]\.)\s|\n\n", str(error).strip())[0].rstrip(".")
        raise CheckpointError(f"{what}: {' '.join(cause.split()) or repr(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _folder_of(name: str) -> Path | None:
    """None for what can only be a hub name."""
    with explained(f"the folder {name!r} cannot be read"):
        path = Path(name).expanduser()
        exists, is_folder = bool(name) and path.exists(), path.is_dir()
        has_config = (path / "config.json").is_file()
    if not exists:
        if _HUB_NAME.fullmatch(name):
            return None
        raise CheckpointError(f"there is no folder {name!r}")
    if not is_folder:
        raise CheckpointError(f"{name!r} is a file; name the folder that holds config.json")
    if not has_config:
        raise CheckpointError(f"the folder {name!r} has no config.json")
    return path


def _skeleton(config: Any, trust_remote_code: bool) -> Any:
    """The model's modules, without memory."""
    with torch.device("meta"):
        if config.architectures and hasattr(transformers, config.architectures[0]):
            return getattr(transformers, config.architectures[0])(config)
        return transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, trust_remote_code=trust_remote_code
        )


def _tokenizer(name: str, place: str, options: dict[str, Any]) -> Any:
    absent = f"{name!r} has no tokenizer, such as tokenizer.json"
    files = ("tokenizer*", "vocab*", "*.model", "tekken.json")
    if Path(place).is_dir() and not any(any(Path(place).glob(pattern)) for pattern in files):
        raise CheckpointError(absent)
    with explained(f"the tokenizer of {name!r} cannot be loaded"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            place, clean_up_tokenization_spaces=False, **options
        )
    # Without a vocabulary, transformers makes some tokenizers of their special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError(absent)
    return tokenizer


def _some(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more tensors"
