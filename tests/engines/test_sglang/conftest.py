import os

os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

import servers
import tiny_checkpoint
import workers


@pytest.fixture(scope="session", autouse=True)
def _switched_on(tmp_path_factory):
    """Makes this process a worker of a server that was started with the flag."""
    from sglang.srt.server_args import prepare_server_args

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOEGRAPH_SGLANG", "1")
        workers.start(prepare_server_args(workers.ARGUMENTS), 0, tmp_path_factory.mktemp("group"))


@pytest.fixture(autouse=True)
def _uncompiled():
    """SGLang compiles its torch routers, which would take minutes."""
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Also sets the environment that a server needs here."""
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny_checkpoint.save(folder, heads=2)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.ENVIRONMENT.items():
            patch.setenv(name, value, prepend=":" if name == "PYTHONPATH" else None)
        yield str(folder)
