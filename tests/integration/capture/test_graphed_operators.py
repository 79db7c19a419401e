"""Torch's operators and ours give the same bits replayed as eager."""

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import moegraph
from moegraph.capture.backends.cpu_memory import CpuMemory, Layout


def writes(x):
    y = x.clone()
    y[0] = 1
    y[1, 2] = 2
    y[y > 0.5] = 3
    y[torch.arange(2, device=x.device), torch.arange(2, device=x.device)] = 4
    y.t().mul_(x.t()).unsqueeze_(0)
    return y


def into_out(x):
    values, ids = x.new_empty(0), x.new_empty(0, dtype=torch.int64)
    torch.topk(x, 3, out=(values, ids))
    return values * 2, ids


def accumulates(x):
    total, count = torch.zeros_like(x), torch.tensor(1.0)
    total += x
    count += 1
    return total * count


def host_scalars(x):
    half, two, ids = torch.tensor(0.5), torch.tensor(2), x.argmax(0) % 4
    return (
        torch.where(x > 0, x, half),
        torch.where(torch.tensor(True), x, -x),
        x * half.to(x.device),
        x * torch.ops.aten.index(x, [ids, two]),
        x[:, 0].select_scatter(half, 0, 1),
        x.as_strided_scatter(half, (), (), 3),
        x.masked_fill(x > 0, half),
    )


def fills_from_the_device(x):
    value, ids = x.mean(), x.argmax(1) - 8
    y = x.clone()
    y.masked_fill_(x > 1, y[0, 0]).index_fill_(1, ids[:1], y[1, 1])
    y[x < -1] = value
    y[:, x[0] > 0] = value.view(1)
    y[x[:, 0] > 1] = value * 2
    return (
        y,
        x.masked_fill(x > 0, value),
        x[0].half().masked_fill(x > 0, x.argmax()),
        x.index_fill(-1, ids, value),
        x[0, 0].index_fill(0, ids[0] * 0, value),
        x.index_put((x > 0,), value),
    )


def many_members(x):
    ids = (x * 20).long()
    odd = x.round().where(x > -0.5, torch.nan).where(x < 1, torch.inf)
    return (
        torch.isin(ids, ids[1:]),
        torch.isin(ids.t().int(), ids[1:] / 2, invert=True).t(),
        torch.isin(x.round(), odd),
        torch.isin(odd, odd.where(x < 1, torch.nan)),
        torch.isin(odd, odd * torch.nan),
        torch.isin(3, ids),
    )


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x) * 2 / 3 + x**2 - torch.add(x, x, alpha=3) + 2 ** x.abs() % 3,
    "promotion": lambda x: (x.long() / 3, x.half() + x, (x > 0) & (x < 1), x.int() // 2 * 0.5),
    "activations": lambda x: (functional.silu(x), functional.gelu(x, approximate="tanh"), x.relu()),
    "selection": lambda x: (x.where(x > 0, 0.0), x.clamp(-1), x.masked_fill(x < 0, 7), x.triu()),
    "reductions": lambda x: (x.sum(), x.mean(1), x.amax(1), x.argmax(1), x.cumsum(1), x.var(1)),
    "products": lambda x: (
        x @ x.t(),
        torch.einsum("ab,ac->abc", x, x),
        x[None].bmm(x.t()[None])[0],
    ),
    "norms": lambda x: (x.softmax(1), functional.rms_norm(x, (8,)), functional.layer_norm(x, (8,))),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x.view(4, 1, 2, 4)] * 3),
    "several results": lambda x: (x.sort(1), x.topk(2), x.chunk(2, 1), torch.frexp(x)),
    "layouts": lambda x: (x.t().reshape(4, 8), torch.cat([x, x.flip(1)], 1), x[:, ::2].exp()),
    "indexing": lambda x: (x[x[:, 0].argsort()], x.gather(1, x.argsort(1)), x[:, 0:0] + 1),
    "embedding": lambda x: (
        functional.embedding(x.argsort(0), x),
        functional.embedding(x.argsort(1)[:, ::2], x.t()),
        functional.embedding(x.argmax(0)[0], x).sum(),
    ),
    "integers": lambda x: (x * 3, x / 7, x - 2**24 - 1, x + (2**40 + 1), x.double() ** 2, x**2.0),
    "one_hot": lambda x: functional.one_hot(x.argmax(1), num_classes=8),
    "complex": lambda x: (torch.complex(x, x).conj() * 2j, torch.complex(x, x).conj().imag + 1),
    "writes": writes,
    "out": into_out,
    "literals": accumulates,
    "host scalars": host_scalars,
    "fills": fills_from_the_device,
    "isin": many_members,
    "sorter": lambda x: torch.searchsorted(x, x / 2, sorter=x.argsort(1), right=True),
    "statistics": lambda x: (x.histc(4, -1, 1), x.round().mode(1).values),
    "growth in place": lambda x: x[0, :4].clone().addbmm_(x[None], x.t()[None]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_replay_equals_eager(device, name, mode):
    fn = FUNCTIONS[name]
    step = moegraph.graphed(fn, buckets=(4,))
    for _ in range(3):
        x = torch.randn(4, 8, device=device)
        with mode():
            torch.testing.assert_close(tree_leaves(step(x)), tree_leaves(fn(x)), rtol=0, atol=0)
    assert step.stats()["replays"] == 2


def segments(x):
    return torch.segment_reduce(x, "sum", lengths=x[:, 0].long())


# On a GPU each of these waits for the device, deep in torch's C++.
WAITING = {
    "histc": lambda x: x.histc(4),
    "linspace": lambda x: torch.linspace(x[0, 0], 2, 4, device=x.device),
    "logspace": lambda x: torch.logspace(0, x[0, 0], 4, device=x.device),
    "mode": lambda x: x.repeat(1, 513).mode(1),
    "segment_reduce": segments,
    "tensor_split": lambda x: x.tensor_split(x[0].long(), 1),
    "normal": lambda x: torch.normal(x, x, out=torch.empty_like(x)),
    "isin": lambda x: torch.isin(x, x.repeat(2, 1), out=torch.empty_like(x, dtype=torch.bool)),
    "searchsorted": lambda x: torch.searchsorted(x, x, sorter=x.argsort(), out=x.long()),
    "pack_padded": lambda x: torch._pack_padded_sequence(x, x[0].long(), False),
    "pinv": torch.linalg.pinv,
    "eig": torch.linalg.eig,
    "eigvals": lambda x: torch.linalg.eigvals(x, out=x.new_empty(4, dtype=torch.complex64)),
    "cholesky": torch.cholesky,
    "cholesky_inverse": torch.cholesky_inverse,
    "matrix_exp": torch.linalg.matrix_exp,
}


@pytest.mark.parametrize("name", WAITING)
def test_an_operator_that_waits_on_a_gpu_is_refused_before_it_runs(device, name):
    step = moegraph.graphed(WAITING[name], buckets=(4,))
    with pytest.raises(moegraph.CaptureError, match=f"{name}.* reads a tensor's values"):
        step(torch.ones(4, 4, device=device))


def test_a_sparse_result_is_refused(device):
    step = moegraph.graphed(lambda x: x.to_sparse().to_dense(), buckets=(4,))
    with pytest.raises(moegraph.CaptureError, match="gives a sparse"):
        step(torch.ones(4, 4, device=device))


def test_random_operators_draw_once_in_every_call(device):
    def fn(x):
        y = x + torch.rand_like(x) + torch.empty_like(x).exponential_()
        return torch.normal(y[0], y) + torch.normal(2.0, y)

    step = moegraph.graphed(fn, buckets=(4,))
    x = torch.zeros(4, 8, device=device)
    torch.manual_seed(1)
    replayed = torch.stack([step(x) for _ in range(3)])
    torch.manual_seed(1)
    assert torch.equal(replayed, torch.stack([fn(x) for _ in range(3)]))


def test_an_alignment_crosses_steps_and_breaks(device):
    def route(logits):
        return moegraph.route(logits, 2, 4, num_valid=moegraph.live_rows())

    def experts(x, weights, alignment):
        alignment = moegraph.eager(lambda alignment: alignment)(alignment)
        return moegraph.combine(moegraph.dispatch(x, alignment) * 2, alignment, weights)

    first, second = moegraph.graphed(route, (8,)), moegraph.graphed(experts, (8,))
    for rows in (5, 8, 1):
        logits, x = torch.randn(rows, 6, device=device), torch.randn(rows, 16, device=device)
        gating, alignment = first(logits)
        expected = moegraph.route(logits, 2, 4)[1]
        assert torch.equal(alignment.slots, expected.slots)
        assert torch.equal(alignment.offsets, expected.offsets)
        torch.testing.assert_close(second(x, gating.weights, alignment), x * 2)
    assert second.stats()["replays"] == 2


def test_an_unseeded_sampler_draws_afresh_on_replay(device):
    step = moegraph.graphed(lambda logits: moegraph.sample(logits).tokens, buckets=(8,))
    logits = torch.zeros(8, 1000, device=device)
    assert len({tuple(step(logits).tolist()) for _ in range(4)}) == 4


def test_host_memory_is_reused_once_the_last_view_is_gone():
    memory, layout = CpuMemory(), Layout((100,), (1,), torch.float32)
    tensor = memory.allocate(layout)
    pinned, view = memory.pin(tensor), tensor[1:]
    del tensor
    other = memory.allocate(layout)
    assert other.data_ptr() != pinned.data_ptr()
    del view
    assert memory.allocate(layout._replace(shape=(30,))).data_ptr() == pinned.data_ptr()
