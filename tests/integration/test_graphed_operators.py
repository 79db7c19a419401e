"""Torch's operators and ours give the same bits replayed as eager."""

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import moegraph
from moegraph.capture.host_memory import HostMemory, Layout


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


def test_random_operators_draw_once_in_every_call(device):
    def fn(x):
        return x + torch.rand_like(x) + torch.empty_like(x).exponential_()

    step = moegraph.graphed(fn, buckets=(4,))
    x = torch.zeros(4, 8, device=device)
    torch.manual_seed(1)
    replayed = torch.stack([step(x) for _ in range(3)])
    torch.manual_seed(1)
    assert torch.equal(replayed, torch.stack([fn(x) for _ in range(3)]))


def test_python_numbers_are_frozen_as_recorded(device):
    runs = []

    def fn(x):
        runs.append(None)
        return x + len(runs)

    step = moegraph.graphed(fn, buckets=(1,))
    assert [step(torch.zeros(1, device=device)).item() for _ in range(3)] == [1, 2, 2]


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
    memory, layout = HostMemory(), Layout((100,), (1,), torch.float32)
    tensor = memory.allocate(layout)
    pinned, view = memory.pin(tensor), tensor[1:]
    del tensor
    other = memory.allocate(layout)
    assert other.data_ptr() != pinned.data_ptr()
    del view
    assert memory.allocate(layout._replace(shape=(30,))).data_ptr() == pinned.data_ptr()
