"""The private parts of transformers' server that the adapter replaces or calls."""

import importlib.util

import transformers

from moegraph.engines.status import verify_hooks

ENGINE = f"transformers {transformers.__version__}"
SUPPORTED = "transformers 5.17, which moegraph[serving] installs"

_PACKAGES = ("accelerate", "fastapi", "openai", "uvicorn")
_SERVING = "transformers.cli.serving"
_BATCHING = "transformers.generation.continuous_batching"
_REQUEST = ["self", "model", "processor", "inputs", "gen_config", "request_id"]
_HOOKS = {
    f"{_SERVING}.server:build_server": None,
    f"{_SERVING}.utils:BaseHandler._resolve_model": ["self", "body"],
    f"{_SERVING}.utils:BaseHandler._validate_request": ["self", "body"],
    f"{_SERVING}.utils:BaseHandler._build_generation_config": None,
    f"{_SERVING}.utils:GenerationState.get_manager": ["self", "model_id", "use_cb"],
    f"{_SERVING}.utils:CBGenerateManager.generate_streaming": [*_REQUEST, "response_parser"],
    f"{_SERVING}.utils:CBGenerateManager.generate_non_streaming": _REQUEST,
    f"{_SERVING}.utils:GenerateManager.generate_streaming": [*_REQUEST, "response_parser"],
    f"{_SERVING}.utils:GenerateManager.generate_non_streaming": _REQUEST,
    f"{_BATCHING}.model_runner:ModelRunner._forward_process_and_sample": [
        *("self", "model", "batch_data", "carry_over_ids", "prev_output_ids", "output_ids")
    ],
    f"{_BATCHING}.continuous_api:ContinuousBatchProcessor._handle_request_error": [
        *("self", "error", "state")
    ],
    f"{_BATCHING}.cache:PagedAttentionCache.update": [
        *("self", "key_states", "value_states", "layer_idx", "read_index", "write_index")
    ],
}


class Unservable(RuntimeError):
    """The server cannot start with this model, these options or this transformers."""


def verify() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise Unservable(f"the server needs {', '.join(missing)}: install moegraph[serving]")
    try:
        verify_hooks(ENGINE, SUPPORTED, _HOOKS)
    except RuntimeError as error:
        raise Unservable(error) from None
