"""The small operators that a CPU graph replays with our kernels give torch's bits."""

import platform

import pytest
import torch
from torch.utils._pytree import tree_leaves

import moegraph
from moegraph.capture.backends import cpu_kernels

LENDING = {"aten::detach", "detach", "aten::empty", "aten::set_"}  # of the results
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def any_bits(dtype, *shape):
    """Half are ordinary numbers, and half any pattern: denormals, infinities and NaN too."""
    bits = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    x = torch.where(torch.rand(shape) < 0.5, bits.view(dtype), torch.randn(shape).to(dtype))
    x.view(-1)[:4] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf])
    return x


def replay(fn, make):
    """Compares a replay with `fn` on a fresh input, and gives the operators of torch that ran."""
    x = make()
    step = moegraph.graphed(lambda: [moegraph.whole(y) for y in tree_leaves(fn(x))], borrow=True)
    step()
    x.copy_(make())
    with torch.autograd.profiler.profile() as profile:
        results = step()
    assert step.stats()["replays"] == 1
    for actual, expected in zip(results, tree_leaves(fn(x)), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())
    return {event.name for event in profile.function_events} - LENDING


def rotary(x):
    heads, cos, sin = x[2:].view(1, 3, 8, 75).transpose(1, 2), x[0, :75], x[1, :225].view(3, 75)
    return heads * cos + torch.cat((-heads[..., 40:], heads[..., :40]), -1) * sin


OURS = {
    "tensors": lambda x: (x[:4] + x[4:], x[:4] - x[4:], x[:4] * x[4:], x[:4] / x[4:], -x),
    "broadcast": lambda x: (x * x[0], x[:, :1] / x, x + x[3, 5], x[3, 5] - x, x[0, 7] * x[1, 7]),
    "numbers": lambda x: (x * 0.22, x / 6, x * 1e-9, x * (2**24 + 1), x / 0.0, x * -1e300),
    "casts": lambda x: (x.float() * 1.0001).half().bfloat16().half().float().bfloat16().clone(),
    "transposed": lambda x: (x.t() * x.t(), x.t().clone(), torch.cat([x, x[:3]])),
    "rotary": rotary,
}


@dtypes
@pytest.mark.parametrize("name", OURS)
def test_torch_is_not_called_for(name, dtype):
    assert replay(OURS[name], lambda: any_bits(dtype, 8, 300)) == set()


@dtypes
def test_a_row_of_logits_is_scaled_without_torch(dtype):
    assert replay(lambda x: x / 6, lambda: any_bits(dtype, 1, 49155)) == set()


def test_float32_also_has_roots_squares_and_added_numbers():
    def fn(x):
        return x.rsqrt(), x**2, x + 1e-6, x - (2**40 + 1)

    assert replay(fn, lambda: any_bits(torch.float32, 8, 300)) == set()


@dtypes
def test_what_torch_rounds_or_lays_out_another_way_stays_right(dtype):
    def fn(x):
        return (
            *(x + 0.1, x - 3.3, x.rsqrt(), x**2, x**3, 1 / x, x * True),
            *(x.add(x, alpha=0.3), x.div(x[0], rounding_mode="floor"), x * x[0, 9].double()),
            *(x * x.float(), x[0, 9].half() * x, torch.cat([x, x.float()]), x.double()),
            *(x[:, ::2] + x[:, 1::2], x[:, :8].t() * x[:, :8], x[:, :1].expand(8, 5).clone()),
            *(x.view(2, 4, 3, 100)[:, :3, :2, :7].neg(), x.repeat(30, 1) * 2, x[:0] * 2),
            *(torch.cat([x[0, :0], x]), torch.cat([x[:0], x]), x.argmax(1) * 3, -x.argmax(1)),
            *(torch.cat([x[0, :0], x[0, :0]], -2), x * 1e-40),
            *(x.mean(0), x.mean(1), x[:, :64].mean(-1), x[:, :32].contiguous().mean()),
            x[:, :32].contiguous().mean(-1, dtype=torch.float64),
        )

    assert replay(fn, lambda: any_bits(dtype, 8, 300))


@pytest.mark.parametrize("size", [32, 480, 512, 544, 2880, 7168, 8192, 8224])
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_a_norms_mean(rows, size):
    ran = replay(lambda x: (x.mean(-1, True), x[0].mean(0)), lambda: torch.randn(rows, size))
    if platform.machine() == "x86_64":
        assert ("aten::mean" in ran) == (size > 8192)


def test_a_torch_that_sums_in_another_order_keeps_its_mean(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_sums_as_torch", cpu_kernels._sums_as_torch.__wrapped__)
    monkeypatch.setattr(torch.Tensor, "mean", lambda x, dim: torch.mean(x.flip(dim), dim))
    assert "aten::mean" in replay(lambda x: torch.mean(x, -1), lambda: torch.randn(2, 64))


@dtypes
def test_a_cache_is_written_where_its_index_says_now(dtype):
    cache, expected = torch.zeros(2, 2, 3, 8, 5, dtype=dtype)
    cache, places, x = cache.clone(), torch.tensor([0, 1]), any_bits(dtype, 2, 2, 3, 5)
    step = moegraph.graphed(lambda: (cache.index_copy_(2, places, x.transpose(1, 2)), None)[1])
    for pair in ([0, 1], [7, 2], [4, 5]):
        places.copy_(torch.tensor(pair))
        with torch.autograd.profiler.profile() as profile:
            step()
        expected.index_copy_(2, places, x.transpose(1, 2))
        assert torch.equal(cache.view(torch.uint8), expected.view(torch.uint8))
    assert "aten::index_copy_" not in {event.name for event in profile.function_events}
    for wild in (8, -1):
        places.fill_(wild)
        with pytest.raises(IndexError, match=f"index {wild} is out of bounds"):
            step()
    assert torch.equal(cache.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.filterwarnings("ignore:moegraph")
def test_a_weight_that_breaks_load_and_free():
    weight, stored = torch.ones(8), torch.randn(8)
    storage = weight.untyped_storage()
    load = moegraph.eager(lambda: (storage.resize_(stored.nbytes), weight.copy_(stored), None)[2])
    free = moegraph.eager(lambda: (storage.resize_(0), None)[1])
    step = moegraph.graphed(lambda: (load(), moegraph.whole(weight * 2), free())[1])
    for _ in range(3):
        assert torch.equal(step(), stored * 2)
