"""Opens what a user names as a model, a folder or a hub name, or says in a sentence why not."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from moegraph.engines.transformers.models.registry import is_mixture
from moegraph.engines.transformers.packed.loading import load_packed

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_GENERATION = "generation_config.json"
# transformers drops the first in silence if it cannot parse it, and does not name the others.
_JSON_FILES = (
    _GENERATION,
    "config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_PLAIN_JSON = "UTF-8 JSON without a byte-order mark, comments or trailing commas"
_NUMBERS_WITHOUT_DEFAULT = dict.fromkeys(("max_new_tokens", "min_new_tokens", "min_p", "top_h"), 0)


class CheckpointError(ValueError):
    """Its message is one line, and all that the user needs."""


def load(name: str, dtype: torch.dtype, accept_dense: bool = False) -> tuple[Any, Any]:
    """The language model, whose quantised experts stay packed, and its tokenizer."""
    place, tokenizer = examine(name, accept_dense)
    with explained(f"the weights of {name!r} cannot be loaded"):
        model, report = load_packed(
            transformers.AutoModelForCausalLM.from_pretrained,
            place,
            dtype=dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    check_weights(name, report)
    return model, tokenizer


def check_weights(name: str, report: dict[str, Any]) -> None:
    """Refuses those that transformers made up. `report` is from `output_loading_info`."""
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"the weights of {name!r} lack {_some(missing)}")
    if misfits := sorted(key for key, *_ in report["mismatched_keys"]):
        raise CheckpointError(f"the config.json of {name!r} does not fit {_some(misfits)}")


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
    check_files(name, options.get("revision"))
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


def check_files(name: str, revision: str | None = None) -> None:
    """Names a JSON file of the checkpoint that transformers would not read as it was meant."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        with explained(f"the {_GENERATION} of {name!r} cannot be fetched"):
            fetched = cached_file(
                name, _GENERATION, revision=revision, _raise_exceptions_for_missing_entries=False
            )
        if fetched is None:
            return
        folder = Path(fetched).parent
    for file in _JSON_FILES:
        if not os.path.lexists(folder / file):  # A link to nothing is a fault.
            continue
        owner = "the tokenizer of " if file.startswith("tokenizer") else ""
        unusable = f"the {file} of {owner}{name!r} is not usable"
        with explained(f"{unusable} as {_PLAIN_JSON}"):
            content = json.loads((folder / file).read_text(encoding="utf-8"))
        with explained(unusable):
            if not isinstance(content, dict):
                raise TypeError("it is not a JSON object")
            if file == _GENERATION:
                _check_settings(content)


def _check_settings(settings: dict[str, Any]) -> None:
    """transformers checks no types here: "false" is true, and an end token "2" is never met."""
    kind: Any = transformers.GenerationConfig
    defaults = kind._get_default_generation_params() | _NUMBERS_WITHOUT_DEFAULT
    for key, value in settings.items():
        default = defaults.get(key)
        if key.endswith(("_token_id", "suppress_tokens")):
            ids = value if isinstance(value, list) else [value]
            fits, accepted = all(_is_number(each) and each % 1 == 0 for each in ids), "token ids"
        elif isinstance(default, bool) and (key, value) != ("early_stopping", "never"):
            fits, accepted = value in (True, False), "true and false"
        elif type(default) in (int, float):
            fits, accepted = _is_number(value), "finite numbers"
        else:
            continue
        if not (fits or value is None):
            raise ValueError(f"it gives {key} as {json.dumps(value)[:40]}; accepted are {accepted}")
    kind.from_dict(settings)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf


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
        tokenizer.encode("")  # Some of its settings are first read here.
    # The mark would go into every prompt.
    if "\ufeff" in json.dumps(tokenizer.chat_template, ensure_ascii=False):
        raise CheckpointError(f"the chat template of {name!r} has a byte-order mark; remove it")
    # Without a vocabulary, transformers makes some tokenizers of their special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError(absent)
    return tokenizer


def _some(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more tensors"
