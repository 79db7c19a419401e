"""vLLM's general plugin. It waits for `--additional-config '{"moegraph": true}'`."""

import copy
import functools
from collections.abc import Callable
from typing import Any


def register() -> None:
    """Plugins are not given the configuration, so this looks at the objects that are."""
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.worker.worker_base import WorkerBase

    _wrap_constructor(WorkerBase, _make_worker)
    _wrap_constructor(InputProcessor, _make_input_processor)


def _wrap_constructor(kind: Any, wrapper: Callable[..., None]) -> None:
    construct = kind.__init__
    if getattr(construct, "looks_for_moegraph", False):
        return

    @functools.wraps(construct)
    def construct_and_look(*args: Any, **kwargs: Any) -> None:
        wrapper(construct, *args, **kwargs)

    vars(construct_and_look)["looks_for_moegraph"] = True
    kind.__init__ = construct_and_look


def _make_worker(construct: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    construct(worker, *args, **kwargs)
    if _is_switched_on(worker.vllm_config.additional_config):
        from moegraph.engines.vllm.worker import attach

        attach(worker)


def _make_input_processor(
    construct: Callable[..., None], processor: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    """This is the server's front end, which needs neither the adapter nor the library."""
    model = vllm_config.model_config
    if _is_switched_on(vllm_config.additional_config) and model.return_sampling_mask:
        # First, since the constructor binds the method for the server's threads.
        processor.process_inputs = _without_top_k(processor.process_inputs, model.get_vocab_size())
    construct(processor, vllm_config, *args, **kwargs)


def _without_top_k(process_inputs: Callable[..., Any], vocabulary: int) -> Callable[..., Any]:
    """vLLM asks for a top-k to size its sampling masks. moegraph's have a bit for every token."""

    def admit(request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        # Without any filter, each token would come with a list of the whole vocabulary.
        if getattr(params, "top_k", 1) <= 0 and (params.top_p < 1 or params.min_p > 0):
            params = copy.copy(params)
            params.top_k = vocabulary
        return process_inputs(request_id, prompt, params, *args, **kwargs)

    return admit


def _is_switched_on(additional_config: object) -> bool:
    if not isinstance(additional_config, dict):
        return False
    flag = additional_config.get("moegraph", False)
    if not isinstance(flag, bool):
        raise ValueError(f"--additional-config: moegraph is {flag!r}; expected true or false")
    return flag
