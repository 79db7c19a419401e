"""The stand-in gives the CPU's values, and catches each classic bug that is planted here."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import moegraph


def test_it_is_the_stand_in_that_runs():
    assert torch.cuda.get_device_name() == "software stand-in (not a GPU)"


def alone(program):
    """In a process of its own, since torch does not recover from these."""
    prelude = "import ctypes, torch; x = torch.ones(4, device='cuda'); g = torch.cuda.CUDAGraph()\n"
    return subprocess.run([sys.executable, "-c", prelude + program], capture_output=True, text=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: functional.linear(x, x, x[0]).softmax(-1).topk(3).values,
        lambda x: x.clone().index_put_((x[:, 0] > 0,), x[0], accumulate=True).t().cumsum(0),
        lambda x: x[x > 0].sort().values.unique(),
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 4),
        lambda x: functional.conv1d(x[None], x[:, None, :3], groups=16),
        lambda x: functional.grouped_mm(x, x.expand(2, 16, 16), offs=x.new_tensor([5, 16]).int()),
        lambda x: moegraph.route(x, k=2, block_size=1)[0].weights,
    ],
    ids=["linear", "index_put", "unique", "flash", "efficient", "conv", "grouped_mm", "route"],
)
def test_values_are_the_cpus(fn, dtype):
    x = torch.randn(16, 16, dtype=dtype)
    torch.testing.assert_close(fn(x.cuda()).cpu(), fn(x))


def test_a_graph_freezes_scalars_and_addresses_and_draws_anew():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    scale = torch.tensor(2.0)
    with torch.cuda.graph(graph):
        y, noise = x * scale, torch.rand_like(x)
    scale.fill_(100)
    x.fill_(3)
    torch.manual_seed(0)
    eager = [torch.rand_like(x), torch.rand_like(x)]
    torch.manual_seed(0)
    for expected in eager:
        graph.replay()
        assert y.tolist() == [6] * 4
        assert torch.equal(noise, expected)
    assert not torch.equal(*eager)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("x.sum().item()", "not permitted when stream is capturing"),
        ("x.nonzero()", "not permitted when stream is capturing"),
        ("torch.cuda.synchronize()", "not permitted when stream is capturing"),
        ("x[None] @ x[:, None]", "CUBLAS_STATUS_NOT_INITIALIZED"),  # no warm-up
        ("torch.cuda.current_stream().wait_stream(torch.cuda.Stream())", "uncaptured work"),
        (
            "s = torch.cuda.Stream(); s.wait_stream(torch.cuda.current_stream())\n"
            "    with torch.cuda.stream(s): x + 1",
            "unjoined work",
        ),
    ],
)
def test_a_capture_refuses(bug, message):
    assert message in alone(f"with torch.cuda.graph(g):\n    {bug}").stderr


def test_a_tensor_freed_to_the_pool_is_overwritten_by_a_replay():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    scratch = torch.empty_like(x)
    with torch.cuda.graph(graph):
        scratch.copy_(x + 1)
    del scratch
    victim = torch.zeros_like(x)
    graph.replay()
    assert victim.tolist() == [2] * 4


def test_a_replay_on_memory_given_back_to_the_driver_faults():
    program = (
        "big = torch.ones(1 << 22, device='cuda')\n"
        "with torch.cuda.graph(g): y = big.sum()\n"
        "del big; torch.cuda.empty_cache(); g.replay(); y.item()"
    )
    assert "illegal address" in alone(program).stderr


def test_the_host_cannot_read_device_memory():
    assert "on the host: is it device memory?" in alone("ctypes.string_at(x.data_ptr(), 4)").stderr


@pytest.mark.parametrize("waits", [False, True])
def test_work_on_another_stream_needs_a_wait(waits):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    x.add_(1)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = x.clone()
    torch.cuda.synchronize()
    assert y.tolist() == [int(waits)] * 4


def test_a_copy_that_does_not_block_needs_a_wait():
    host = torch.zeros(4).pin_memory()
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    assert host.tolist() == [0] * 4
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4


def test_an_index_out_of_range_is_reported_by_the_next_wait():
    x = torch.ones(4, device="cuda")
    x[torch.full((1,), 4, device="cuda")]
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("value", ["sm_90", "90 0"])
def test_a_bad_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("STANDIN_GPUS", value)
    assert f'STANDIN_GPUS is "{value}"; expected a value like 90' in alone("").stderr


def test_a_second_device_has_its_own_architecture_and_memory(monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "90 80")
    program = "print(torch.cuda.get_device_capability(1), (x.to(1) + 1).to(0).tolist())"
    assert alone(program).stdout == "(8, 0) [2.0, 2.0, 2.0, 2.0]\n"
