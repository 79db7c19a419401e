"""These tests need an engine, and run in its environment: see `make test-engines`."""

import os

# Before Triton is imported: its kernels then run on the CPU, with or without a GPU at hand.
os.environ["TRITON_INTERPRET"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_buffers():
    """Makes `torch.empty` and its kin give NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)
