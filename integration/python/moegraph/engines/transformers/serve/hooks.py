"""The private parts of transformers' server that the adapter replaces or calls."""

import importlib.util

import transformers

from moegraph.engines.status import verify_hooks

ENGINE = f"transformers {transformers.__version__}"
SUPPORTED = "transformers 5.27, which moegraph[serving] installs"

_PACKAGES = ("accelerate", "fastapi", "openai", "uvicorn", "xgrammar")
_SERVING = "transformers.cli.serving"
_BATCHING = "transformers.generation.continuous_batching"
_HOOKS = {
    "transformers.cli.serve:Serve.run": "self socket engine_connection",
    f"{_SERVING}.server:build_server": None,
    f"{_SERVING}.model_manager:CBGenerateRunner.__init__": (
        "self model processor send_results cb_config context_length"
    ),
    f"{_SERVING}.model_manager:GenerateRunner.submit": "self request_id function args stream",
    f"{_SERVING}.model_manager:EngineClient._send_request": "self method args streamer",
    f"{_SERVING}.response:ResponseHandler._streaming": (
        "self request_id engine body inputs generation_kwargs"
    ),
    f"{_SERVING}.response:ResponseHandler._normalize_input": "body",
    f"{_BATCHING}.model_runner:ModelRunner.compute_batch": "self model batch_data",
    f"{_BATCHING}.model_runner:ModelRunner._get_forward_fn": "self is_varlen_batch",
    f"{_BATCHING}.input_outputs:ContinuousBatchingIOs.prepare_batch_update": "self",
    f"{_BATCHING}.continuous_api:ContinuousBatchingManager._get_batch_processor": "self",
    f"{_BATCHING}.continuous_api:ContinuousBatchProcessor._handle_request_error": (
        "self error state"
    ),
    f"{_BATCHING}.cache:PagedAttentionCache.update": (
        "self key_states value_states layer_idx kwargs"
    ),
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
