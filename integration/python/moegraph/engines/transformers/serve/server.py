"""Puts moegraph behind the request handlers of transformers' server."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from transformers import PreTrainedModel
from transformers.cli.serving import server
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.utils import BaseHandler

from moegraph.engines.transformers.checkpoints import (
    check_files,
    check_weights,
    examine,
    explained,
)
from moegraph.engines.transformers.packed.loading import load_packed
from moegraph.engines.transformers.serve import settings
from moegraph.engines.transformers.serve.engine import Engine
from moegraph.engines.transformers.serve.hooks import ENGINE, SUPPORTED, Unservable
from moegraph.engines.transformers.serve.loop import Unbatchable
from moegraph.engines.transformers.serve.managers import (
    Batched,
    OneAtATime,
    RequestError,
    bad_request,
)

_logger = logging.getLogger("moegraph")


@contextmanager
def hooked() -> Iterator[None]:
    """A server that starts within gets moegraph, between loading its model and listening."""
    build_app: Any = server.build_server
    load = ModelManager.load_model_and_processor  # type: ignore[attr-defined]

    def load_or_explain(models: Any, versioned: str, *args: Any, **kwargs: Any) -> Any:
        if models.loaded_models:  # Every request comes this way.
            return load(models, versioned, *args, **kwargs)
        name, _, revision = versioned.partition("@")
        if kwargs.get("gguf_file") is None:
            examine(name, trust_remote_code=models.trust_remote_code, revision=revision)
        else:  # Such a file holds its own config and tokenizer.
            check_files(name, revision)
        with _whole_weights(name), explained(f"{name!r} cannot be loaded", quiet=False):
            return load(models, versioned, *args, **kwargs)

    def build_with_moegraph(models: Any, *args: Any, generation_state: Any, **kwargs: Any) -> Any:
        try:
            manager = _install_manager(models, generation_state, cleanup)
        except AttributeError as error:  # What an instance holds cannot be verified beforehand.
            message = f"moegraph does not fit {ENGINE}; supported is {SUPPORTED}. {error}"
            raise Unservable(message) from error
        for handler in (*args, *kwargs.values()):
            if isinstance(handler, BaseHandler):
                _extend(handler)
        app = build_app(models, *args, generation_state=generation_state, **kwargs)
        app.get("/moegraph/stats")(manager.stats)
        app.add_exception_handler(RequestError, lambda _, error: error.response)
        return app

    with ExitStack() as cleanup:
        server.build_server = build_with_moegraph  # type: ignore[assignment]
        cleanup.callback(setattr, server, "build_server", build_app)
        ModelManager.load_model_and_processor = load_or_explain  # type: ignore[attr-defined]
        cleanup.callback(setattr, ModelManager, "load_model_and_processor", load)
        yield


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


def _install_manager(models: Any, state: Any, cleanup: ExitStack) -> Batched | OneAtATime:
    model_id, model, processor = BaseHandler(models, state)._resolve_model({})  # type: ignore[attr-defined]
    if state.use_continuous_batching(model, models.get_model_modality(model, processor)):
        try:
            engine = Engine(model, getattr(processor, "tokenizer", processor), state._cb_config)
        except Unbatchable as error:
            _logger.warning("moegraph: serving one request at a time, because %s", error)
        else:
            cleanup.callback(engine.stop)  # Its thread would keep the process alive.
            _logger.info("%s", engine.table())
            state._cb_manager = batched = Batched(engine)
            state._cb_model_id = model_id
            return batched

    try:
        manager = OneAtATime(model)
    except TypeError as error:
        raise Unservable(error) from None
    if not (graphs := manager.handle.parts()["graphs"]).active:
        raise Unservable(f"nothing of moegraph would be active: {graphs.detail}")
    state._continuous_batching = False
    state._generate_managers[model_id] = manager
    return manager


def _extend(handler: Any) -> None:
    """Lets a handler take the further fields, and carry them in the config that it builds."""
    validate, build = handler._validate_request, handler._build_generation_config

    def without_further_fields(body: dict[str, Any]) -> dict[str, Any]:
        # With the seed, the server would also set torch's generator, which all requests share.
        return {name: value for name, value in body.items() if name not in settings.FURTHER_FIELDS}

    def build_config(body: dict[str, Any], defaults: Any, **kwargs: Any) -> Any:
        with bad_request():
            config = build(without_further_fields(body), defaults, **kwargs)
            requested = json.loads(body.get("generation_config") or "{}")
            settings.complete(config, defaults, body, requested)
        return config

    handler._validate_request = lambda body: validate(without_further_fields(body))
    handler._build_generation_config = build_config
