"""What would make a replay silently wrong is refused, or leads to a new capture."""

import pytest
import torch
from torch.nn.functional import one_hot

import moegraph

UNCAPTURABLE = {
    "item": (lambda x: x * x.sum().item(), "on the host"),
    "condition": (lambda x: x if x.sum() > 0 else -x, "on the host"),
    "tolist": (lambda x: x * len(x.tolist()), "on the host"),
    "numpy": (lambda x: x * x.numpy().sum(), "on the host"),
    "print": (lambda x: x * len(f"{x}"), "on the host"),
    "equal": (lambda x: x * torch.equal(x, x), "on the host"),
    "nonzero": (lambda x: x.nonzero().sum(), "shape depends"),
    "unique": (lambda x: x.unique().sum(), "shape depends"),
    "mask": (lambda x: x[x > 0].sum(), "shape depends"),
    "one_hot": (lambda x: one_hot(x.long()), "shape depends"),
    "masked write": (lambda x: x.index_put((x > 0,), x), "through a mask"),
    "list": (lambda x: x[[0, 0]], "host data"),
    "number": (lambda x: x + torch.tensor(1.0, device=x.device), "host data"),
    "other device": (lambda x: x.to("meta"), "between devices"),
    "live_count": (lambda x: x * moegraph.live_count(), "outside a break"),
    "no rows": (lambda x: x.repeat(3), "rows"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_refusals_name_the_cause_and_the_line(device, mode, name):
    fn, cause = UNCAPTURABLE[name]
    step = moegraph.graphed(fn, buckets=(2,))
    x = torch.ones(2, device=device)
    for _ in range(2):
        with mode(), pytest.raises(moegraph.CaptureError, match=cause) as error:
            step(x)
        assert f"{__file__}:{fn.__code__.co_firstlineno}:" in str(error.value)
    assert step.stats()["graphs"] == 0
    assert x.sum().item() == 2


@pytest.mark.parametrize(
    "update",
    [
        lambda state, x: state.update(value=state["value"] + 1),
        lambda state, x: state.update(value=torch.zeros(2, device=x.device)),
        lambda state, x: state.update(value=(x + 1)[:]),
        lambda state, x: state.update(value=x),
        lambda state, x: state.update(value=moegraph.eager(torch.neg)(x)),
        lambda state, x: setattr(state["value"], "data", x + 1),
    ],
    ids=["sum", "factory", "view", "argument", "break", "data"],
)
def test_state_that_the_step_rebinds_is_refused(device, update):
    x = torch.ones(2, device=device)
    state = {"value": x.clone()}
    rebinds = True

    def fn(x):
        y = x + state["value"]
        if rebinds:
            update(state, x)
        return y

    step = moegraph.graphed(fn, buckets=(2,))
    with pytest.raises(moegraph.CaptureError, match=r"test_graphed_safety.py.*(keeps|replaces)"):
        step(x)
    rebinds, state["value"] = False, x.clone()
    assert [step(x).tolist(), step(x * 2).tolist()] == [[2, 2], [3, 3]]


def test_a_table_built_on_first_use_and_cyclic_garbage_are_not_kept_tensors(device):
    tables = {}

    def fn(x):
        if not tables:
            tables["ramp"] = torch.arange(3, device=device)
        cycle = [x + tables["ramp"]]
        cycle.append(cycle)
        return cycle[0] * 2

    step = moegraph.graphed(fn)
    assert [step(torch.full((1, 3), n, device=device)).sum().item() for n in (0, 1)] == [6, 12]


def test_a_function_that_reaches_other_breaks_when_recorded_is_refused(device):
    runs = []

    def fn(x):
        runs.append(None)
        return moegraph.eager(torch.neg)(x) if len(runs) == 2 else x

    with pytest.raises(moegraph.CaptureError, match="second run"):
        moegraph.graphed(fn)(torch.ones(1, device=device))


def test_closure_tensors_are_read_in_place_until_they_are_replaced(device):
    state = {"scale": torch.ones(3, device=device)}
    step = moegraph.graphed(lambda x: x * state["scale"][1:].sum(), buckets=(1,))
    x = torch.ones(1, device=device)

    def call():
        return step(x).item(), step.stats()["captures"]

    assert call() == (2, 1)
    state["scale"].fill_(2)
    assert call() == (4, 1)
    state["scale"] = torch.full((3,), 3.0, device=device)
    assert call() == (6, 2)
    state["scale"].data = torch.full((3,), 4.0, device=device)
    assert call() == (8, 3)
    old, state["scale"] = state["scale"], state["scale"] + 1
    assert call() == (2 * (old[0].item() + 1), 4)


@pytest.mark.parametrize("by_forward", [False, True])
@pytest.mark.parametrize(
    "replace",
    [
        lambda m: setattr(m[0], "weight", torch.nn.Parameter(m[0].weight + 1)),
        lambda m: setattr(m[0], "bias", torch.nn.Parameter(m[0].weight[0] + 1)),
        lambda m: setattr(m[1], "running_mean", m[1].running_mean + 1),
        lambda m: m.__setitem__(1, torch.nn.Tanh()),
    ],
    ids=["parameter", "absent parameter", "buffer", "child"],
)
def test_replacing_part_of_a_module_captures_again(device, replace, by_forward):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(4))
    model.to(device).eval()
    step = moegraph.graphed(model.forward if by_forward else lambda x: model(x), buckets=(2,))
    x = torch.randn(2, 4, device=device)
    before = step(x)
    still_alive = [*model.modules(), *model.parameters(), *model.buffers()]
    replace(model)
    assert torch.equal(step(x), model(x))
    assert not torch.equal(step(x), before)
    assert step.stats()["captures"] == 2
    del still_alive


def test_reshaping_a_closure_tensor_is_refused(device):
    table = torch.ones(2, device=device)
    with pytest.raises(moegraph.CaptureError, match="changes the shape"):
        moegraph.graphed(lambda x: x + table.unsqueeze_(0).sum())(table.clone())
    assert table.shape == (2,)


def test_a_break_that_replaces_what_a_later_segment_reads_is_refused(device):
    state = {}
    remember = moegraph.eager(lambda x: state.update(mask=x.clone()))

    def fn(x):
        remember(x)
        return x * state["mask"]

    step = moegraph.graphed(fn)
    x = torch.ones(1, device=device)
    step(x)
    with pytest.raises(moegraph.CaptureError, match=r"(?s)a break replaced.*x \* state"):
        step(x)


def test_a_closure_tensor_given_another_layout_is_captured_again(device):
    weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
    step, x = moegraph.graphed(lambda x: x @ weight), torch.eye(2, device=device)
    step(x)
    weight.data = weight.data.t()
    assert step(x).tolist() == [[1, 3], [2, 4]]


def test_a_break_that_gives_a_later_weight_new_storage_is_refused(device):
    weight, swaps = torch.ones(1, device=device), []
    old = weight.data

    @moegraph.eager
    def swap():
        if swaps:
            weight.data = old + 4

    step = moegraph.graphed(lambda x: (swap(), x * weight))
    step(torch.ones(1, device=device))
    swaps.append(True)
    with pytest.raises(moegraph.CaptureError, match="a break replaced the tensor"):
        step(torch.ones(1, device=device))


def test_a_break_may_not_change_a_container_of_tensors(device):
    cache, append = [], moegraph.eager(lambda x, cache: cache.append(x.clone()))
    with pytest.raises(moegraph.CaptureError, match="by closure"):
        moegraph.graphed(lambda x: append(x, cache))(torch.ones(1, device=device))


def test_pad_values_of_a_nested_step_are_not_ignored(device):
    inner = moegraph.graphed(lambda slots: slots + 1, pad_values={"slots": 8})
    with pytest.raises(moegraph.CaptureError, match="pad_values"):
        moegraph.graphed(inner)(torch.ones(3, device=device))


def test_what_our_operators_write_in_a_break_is_copied_back(device):
    @moegraph.eager
    def draw(logits, tokens):
        moegraph.sample(logits, temperature=0, out=moegraph.Samples(tokens, None))

    step = moegraph.graphed(draw)
    for _ in range(2):
        tokens = torch.full((3,), -1, device=device)
        step(torch.eye(3, device=device), tokens)
        assert tokens.tolist() == [0, 1, 2]
