"""Whole servers, with SGLang's torch layers on a CPU."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from moegraph.tools.compare.engines import ENGINES
from moegraph.tools.compare.server import Server

ARGUMENTS = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
    *("--max-total-tokens", "512", "--mem-fraction-static", "0.5", "--skip-server-warmup"),
    "--disable-custom-all-reduce",
]
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parent),
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "native_rope",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    # Without NCCL, the ranks use Gloo.
    "SGLANG_NCCL_SO_PATH": os.devnull,
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
PROMPT = [5, 80, 33, 200, 17]
SECONDS_TO_START = 1200


@contextlib.contextmanager
def serve(checkpoint, log, *arguments):
    """Gives a function that asks a server with the flag. Its keywords are `SamplingParams`."""
    engine = replace(ENGINES["sglang"], body=lambda body: body, tokens=lambda response: response)
    arguments = [*ARGUMENTS, "--enable-moegraph", *arguments]
    with Server(engine, checkpoint, arguments, log, SECONDS_TO_START) as server:

        def generate(returns=None, **settings):
            settings = {"max_new_tokens": 12, "ignore_eos": True} | settings
            body = {"input_ids": PROMPT, "sampling_params": settings, "return_logprob": True}
            return server.generate(body | (returns or {}))

        yield generate
