"""Loads the model in its own process, and puts our runners in the place of the server's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import PreTrainedModel
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import parse_model_id

from moegraph.engines.transformers.checkpoints import CheckpointError, check_weights, explained
from moegraph.engines.transformers.packed.loading import load_packed
from moegraph.engines.transformers.serve import runners
from moegraph.engines.transformers.serve.hooks import Unservable

# They reach the server's process as text, and are the command's last line.
REFUSALS = (Unservable, CheckpointError)


class Loader(model_manager.ModelLoader):
    """Is pickled into the model's process, which has no other hook."""

    def __init__(self, options: model_manager.ModelLoader) -> None:
        vars(self).update(vars(options))

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        show_our_log()
        logging.getLogger(model_manager.__name__).addFilter(_is_no_refusal)
        vars(model_manager).update(CBGenerateRunner=runners.choose, GenerateRunner=runners.choose)
        name = parse_model_id(model_id)[0]
        with _whole_weights(name), explained(f"{name!r} cannot be loaded", quiet=False):
            return super().load_model_and_processor(model_id, on_progress)


def show_our_log() -> None:
    logger = logging.getLogger("moegraph")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], REFUSALS))


@contextmanager
def _whole_weights(name: str) -> Iterator[None]:
    """Packs and checks the models that are loaded within, for which the server asks no report."""
    base: Any = PreTrainedModel
    own, reports = vars(base)["from_pretrained"], []

    def reporting(kind: Any, place: str, /, **kwargs: Any) -> Any:
        load = partial(own.__func__, kind)
        model, report = load_packed(load, place, **kwargs | {"output_loading_info": True})
        reports.append(report)
        return (model, report) if kwargs.get("output_loading_info") else model

    base.from_pretrained = classmethod(reporting)
    try:
        yield
    finally:
        base.from_pretrained = own
    for report in reports:
        check_weights(name, report)
