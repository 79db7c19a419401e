"""`moegraph.experts` against torch in float64. tests/ops/experts_test.cpp holds it to its bits."""

import pytest
import torch
from torch.nn import functional

import moegraph
from moegraph import Projection, ops

EXPERTS, HIDDEN, INNER, PICKS = 5, 64, 96, 2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nibbles(packed):
    as_bytes = packed.view(torch.uint8)
    return torch.stack([as_bytes & 15, as_bytes >> 4], -1).flatten(-2).long()


def exact_weights(projection):
    weight, _, scales = (None if each is None else each.cpu() for each in projection)
    if scales is None:
        return weight.double()
    if weight.dtype == torch.uint8:
        codes, scales = E2M1[nibbles(weight)], scales.view(torch.float8_e8m0fnu).float()
    else:
        codes = nibbles(weight) - 8 if weight.dtype == torch.int32 else weight.float()
    for axis in (1, 2):
        scales = scales.repeat_interleave(codes.shape[axis] // scales.shape[axis], axis)
    return codes.double() * scales.double()


def projection(kind, outputs, inputs, dtype, device):
    shape, scales = (EXPERTS, outputs, inputs), None
    packed = torch.randint(256, (EXPERTS, outputs, inputs // 2), dtype=torch.uint8)
    if kind == "fp8":
        weight = (50 * torch.randn(shape)).to(torch.float8_e4m3fn)
        scales = torch.rand(EXPERTS, outputs // 32, inputs // 32) / 200
    elif kind == "mxfp4":
        weight = packed
        scales = torch.randint(120, 124, (EXPERTS, outputs, inputs // 32), dtype=torch.uint8)
    elif kind == "int4":
        weight = packed.view(torch.int32)
        scales = (torch.rand(EXPERTS, outputs, inputs // 32) / 20).bfloat16()
    else:
        weight = (torch.randn(shape) / inputs**0.5).to(dtype)
        weight = weight.mT.contiguous().mT if kind == "transposed" else weight
    tensors = weight, torch.randn(EXPERTS, outputs).to(dtype), scales
    return Projection(*(None if each is None else each.to(device) for each in tensors))


def layer(kind, dtype, device):
    sizes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
    return [projection(kind, *size, dtype, device) for size in sizes]


def routed(rows, dtype, device):
    ids, weights, _ = moegraph.gate(torch.randn(rows, EXPERTS), PICKS)
    return torch.randn(rows, HIDDEN).to(device, dtype), ids.to(device), weights.to(device)


def expected(x, ids, weights, gate, up, down, activate=lambda g, u: functional.silu(g) * u):
    x, ids, weights = x.cpu().double(), ids.cpu().long(), weights.cpu()

    def apply(each, rows):
        products = torch.einsum("tkoi,tki->tko", exact_weights(each)[ids], rows)
        return products + each.bias.cpu()[ids]

    rows = x[:, None].expand(-1, PICKS, -1)
    hidden = activate(*(apply(each, rows) for each in (gate, up) if each))
    return (apply(down, hidden) * weights[..., None]).sum(1)


def assert_near(actual, wanted):
    """The hidden state and the result are rounded to the dtype; all else is float32."""
    gap = (actual.cpu() - wanted).norm() / wanted.norm()
    assert gap < max(torch.finfo(actual.dtype).eps, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["plain", "transposed", "fp8", "mxfp4", "int4"])
def test_a_layer_in_each_format(kind, dtype, device):
    arguments = *routed(3, dtype, device), *layer(kind, dtype, device)
    output, invalid_ids = moegraph.experts(*arguments)
    assert output.dtype == dtype
    assert invalid_ids.tolist() == [0, 0, 0]
    assert_near(output, expected(*arguments))


def gpt_oss(gate, up):
    gate = gate.clamp(max=0.7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-0.9, 0.9) + 1)


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({"activation": "gelu_tanh"}, lambda g, u: functional.gelu(g, approximate="tanh") * u),
        ({"alpha": 1.702, "gate_limit": 0.7, "up_limit": 0.9, "up_offset": 1.0}, gpt_oss),
        ({"activation": "relu2"}, lambda up: up.relu() ** 2),
    ],
    ids=["gelu", "limits", "no gate"],
)
def test_activations(options, activate, device):
    gate, up, down = layer("plain", torch.float32, device)
    gate = None if options.get("activation") == "relu2" else gate
    arguments = *routed(3, torch.float32, device), gate, up, down
    assert_near(moegraph.experts(*arguments, **options).output, expected(*arguments, activate))


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "int4"])
def test_the_product_reads_the_weights_that_dequantize_gives(kind, device):
    weight, _, scales = quantised = projection(kind, 32, 64, torch.float32, device)
    plain = ops.dequantize(weight, scales, torch.float32)
    assert torch.equal(plain.cpu(), exact_weights(quantised).float())
    columns = ops.linear(torch.eye(64, device=device), Projection(weight[:1], None, scales[:1]))
    assert torch.equal(columns.T, plain[0])


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_denormal_codes_survive_a_cpu_that_flushes_denormals(kind):
    weight, _, scales = quantised = projection(kind, 32, 64, torch.float32, "cpu")
    weight.view(torch.uint8)[0, 0, 0] = 1
    wanted = exact_weights(quantised).float()
    torch.set_flush_denormal(True)
    try:
        assert torch.equal(ops.dequantize(weight, scales, torch.float32), wanted)
    finally:
        torch.set_flush_denormal(False)


def test_a_graphed_layer_gives_a_row_the_bits_that_it_gets_alone(device):
    projections = layer("int4", torch.bfloat16, device)
    step = moegraph.graphed(lambda *rows: moegraph.experts(*rows, *projections).output)
    for count in (3, 4, 3):
        rows = routed(count, torch.bfloat16, device)
        alone = [
            moegraph.experts(*(each[t : t + 1] for each in rows), *projections).output
            for t in range(count)
        ]
        assert torch.equal(step(*rows), torch.cat(alone))
    assert step.stats()["graphs"] == 1


def test_wild_ids_are_dropped_and_counted(device):
    x, _, weights = routed(3, torch.float32, device)
    projections = layer("plain", torch.float32, device)
    wild = torch.tensor([[2**32, 1], [-1, EXPERTS], [-2, -2]], device=device)
    tame = torch.tensor([[-1, 1], [-1, -1], [-1, -1]], device=device)
    output, invalid_ids = moegraph.experts(x, wild, weights, *projections, num_valid=2)
    assert invalid_ids.tolist() == [1, 1, 0]
    assert torch.equal(output, moegraph.experts(x, tame, weights, *projections).output)
    assert output.any(1).tolist() == [True, False, False]


def test_check_finds_the_maker_of_a_wild_id():
    projections = layer("plain", torch.float32, "cpu")
    report = moegraph.check(
        lambda x, ids, weights: moegraph.experts(x, ids + EXPERTS, weights, *projections).output,
        *routed(3, torch.float32, "cpu"),
    )
    assert "expert id out of range" in str(report)
    assert not report.ok


def test_it_compiles_whole_and_passes_opcheck(device):
    x, ids, weights = routed(2, torch.float32, device)
    _, up, down = layer("mxfp4", torch.float32, device)

    def run(x):
        return moegraph.experts(x, ids, weights, None, up, down, gate_limit=2.0).output

    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))
    out = torch.empty_like(x), ids.new_empty(2)
    flat = x, ids, weights, None, None, None, *up, *down, *out
    torch.library.opcheck(torch.ops.moegraph.experts.default, flat)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda up: {"up": up.weight}, TypeError, "up is a tensor .* a moegraph.Projection"),
        (lambda up: {"up": up._replace(weight=None)}, TypeError, "up.weight is None"),
        (lambda up: {"down": up}, ValueError, r"down.weight has shape \[5, 96, 64\]"),
        (lambda up: {"activation": "swish"}, ValueError, "expected one of 'silu'"),
        (lambda up: {"up_limit": "7"}, TypeError, "up_limit is '7' .* a float or None"),
        (
            lambda up: {"up": up._replace(weight=up.weight.clone().requires_grad_())},
            ValueError,
            "up.weight requires grad",
        ),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    named = dict(zip(("gate", "up", "down"), layer("plain", torch.float32, "cpu"), strict=True))
    with pytest.raises(error, match=f"moegraph.experts: .*{message}"):
        moegraph.experts(*routed(2, torch.float32, "cpu"), **named | change(named["up"]))
