import os
from collections import Counter

import pytest
import torch

from moegraph import _native


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if item.get_closest_marker("mostly_host") and item.callspec.params["device"] == "cuda":
            if seen[item.function] % 5:
                item.add_marker(pytest.mark.exhaustive)
            seen[item.function] += 1


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device in turn. Without a GPU, cuda is skipped, or fails if one was asked for."""
    if request.param == "cuda" and not (torch.cuda.is_available() and _native.WITH_CUDA):
        reason = "no GPU" if _native.WITH_CUDA else "moegraph was built without CUDA"
        if os.environ.get("MOEGRAPH_REQUIRE_GPU") == "1":
            pytest.fail(f"MOEGRAPH_REQUIRE_GPU=1, but: {reason}")
        pytest.skip(reason)
    if request.param == "cpu":
        return torch.device("cpu")
    # The last one, so that with several the tests are not on the current device.
    return torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def torch_products(monkeypatch):
    """Leaves the experts of transformers' models to torch's products, at any size."""
    for limit in ("CPU_PAIRS_PER_EXPERT", "GPU_ROWS", "GPU_ROWS_UNGROUPED"):
        monkeypatch.setattr(f"moegraph.engines.transformers.moe.experts.{limit}", 0)
