import logging
import os
from pathlib import Path
from unittest.mock import patch

# Before vLLM is imported, and for the processes that it spawns.
os.environ["VLLM_TARGET_DEVICE"] = "cpu"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)

import pytest
import torch
from vllm import LLM, _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

import interpreted_worker
import tiny_checkpoint
from moegraph.engines.vllm.alignment import Aligner


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny_checkpoint.save(folder)
    return str(folder)


@pytest.fixture
def start(checkpoint, monkeypatch):
    """Starts an engine, by default in this process, and afterwards undoes what it changed there."""
    monkeypatch.setattr(_custom_ops, "moe_align_block_size", _custom_ops.moe_align_block_size)
    engines = []

    def start(**options):
        engines.append(LLM(checkpoint, **interpreted_worker.OPTIONS | options))
        return engines[-1]

    with patch.dict(os.environ):
        yield start
        for engine in engines:
            engine.llm_engine.engine_core.shutdown()


@pytest.fixture
def log(caplog, monkeypatch):
    """A filter, since vLLM resets its loggers' handlers when an engine starts."""
    monkeypatch.setattr(logging.getLogger("vllm.moegraph"), "filters", [caplog.handler.handle])
    return caplog


@pytest.fixture(scope="session")
def _default_config():
    return VllmConfig()


@pytest.fixture
def config(_default_config):
    # vLLM compiles its torch routers, which takes longer than all these tests.
    with set_current_vllm_config(_default_config), torch.compiler.set_stance("force_eager"):
        yield _default_config


@pytest.fixture
def padding(config):
    """Enters a forward pass whose rows are padded as the mask says."""
    return lambda mask: set_forward_context(None, config, is_padding=mask)


@pytest.fixture
def aligner(monkeypatch):
    monkeypatch.setattr(
        _custom_ops, "moe_align_block_size", Aligner(_custom_ops.moe_align_block_size)
    )
    return _custom_ops.moe_align_block_size
