"""A refusal names the operation, the argument, the value received and what is accepted."""

import math
import weakref

import pytest
import torch

import moegraph
from moegraph import Gating, Samples


@pytest.fixture(params=["direct", "operators"], autouse=True)
def _path(request, monkeypatch):
    monkeypatch.setattr("moegraph.ops.operation.is_observed", lambda: request.param == "operators")


def call(op, device, **changes):
    """Calls `op` with valid arguments but for `changes`, whose CPU tensors move to `device`."""
    logits = torch.zeros(3, 8, device=device)
    gating, alignment = moegraph.route(logits, 2, 4)
    y = moegraph.dispatch(logits, alignment)
    valid = {
        "gate": {"logits": logits, "k": 2},
        "align": {"ids": gating.ids, "num_experts": 8, "block_size": 4},
        "route": {"logits": logits, "k": 2, "block_size": 4},
        "dispatch": {"x": logits, "alignment": alignment},
        "combine": {"y": y, "alignment": alignment, "weights": gating.weights},
        "sample": {"logits": logits, "seeds": 1, "positions": 0},
        "filter_logits": {"logits": logits},
    }[op]
    for name, value in changes.items():
        on_cpu = isinstance(value, torch.Tensor) and value.is_cpu
        valid[name] = value.to(device) if on_cpu else value
    return getattr(moegraph, op)(**valid)


BAD_VALUES = [
    ("gate", "logits", torch.zeros(8), "[8]"),
    ("gate", "logits", torch.zeros(()), "[]"),
    ("gate", "logits", torch.zeros([1] * 9), "[1, 1, 1"),
    ("gate", "logits", torch.zeros(3, 8).double(), "float64"),
    ("gate", "logits", torch.zeros(3, 8).to(torch.float8_e5m2fnuz), "e5m2fnuz"),
    ("gate", "k", -1, "-1"),
    ("gate", "k", 9, "9"),
    ("gate", "k", 2**62, str(2**62)),
    ("gate", "k", 2**64, str(2**64)),
    ("gate", "scoring", "relu", "relu"),
    ("gate", "bias", torch.zeros(7), "[7]"),
    ("gate", "bias", torch.zeros(8, device="meta"), "meta"),
    ("gate", "scale", math.inf, "inf"),
    ("gate", "scale", 10**400, "1000"),
    ("gate", "groups", 3, "3"),
    ("gate", "top_groups", 2, "2"),
    ("gate", "group_score", "sum", "sum"),
    ("gate", "forced_ids", torch.zeros(3, 2), "float32"),
    ("gate", "num_valid", torch.tensor([1]), "int64"),
    ("gate", "is_padding", torch.zeros(4).bool(), "[4]"),
    ("gate", "pad", "last", "last"),
    ("gate", "index_dtype", torch.int16, "int16"),
    ("gate", "shared_experts", -1, "-1"),
    ("gate", "shared_experts", 63, "63"),
    ("gate", "shared_experts", 2**63 - 1, str(2**63 - 1)),
    ("gate", "shared_weight", math.nan, "nan"),
    ("route", "shared_experts", 2**40, str(2**40)),
    ("route", "dropped_first", True, "is set"),
    ("align", "dropped_first", True, "is set"),
    ("align", "ids", torch.zeros(3, 2), "float32"),
    ("align", "num_experts", -3, "-3"),
    ("align", "num_experts", 2**40, str(2**40)),
    ("align", "block_size", 0, "0"),
    ("align", "block_size", 2**40, str(2**40)),
    ("align", "expert_map", torch.arange(7), "[7]"),
    ("route", "logits", torch.zeros(1, 3, 8), "[1, 3, 8]"),
    ("route", "k", 0, "0"),
    ("route", "block_size", 1025, "1025"),
    ("dispatch", "x", torch.zeros(4, 8), "[4, 8]"),
    ("combine", "y", torch.zeros(5, 8), "[5, 8]"),
    ("combine", "weights", torch.zeros(3, 2).half(), "float16"),
    ("sample", "seeds", 2**64, str(2**64)),
    ("sample", "positions", None, "None"),
    ("sample", "temperature", -1, "-1"),
    ("sample", "top_k", torch.ones(3), "float32"),
    ("sample", "top_p", 1.5, "1.5"),
    ("sample", "top_p", torch.ones(3, device="meta"), "meta"),
    ("sample", "min_p", math.nan, "nan"),
    ("sample", "vocab_size", 9, "9"),
    ("filter_logits", "logits", torch.zeros(8), "[8]"),
    ("filter_logits", "top_p_over", "min_p", "min_p"),
]

BAD_TYPES = [
    ("gate", "logits", [[0.0]], "list"),
    ("gate", "k", 2.0, "2.0"),
    ("gate", "k", True, "True"),
    ("gate", "k", torch.tensor(2), "tensor"),
    ("gate", "scale", "1", "'1'"),
    ("gate", "renormalize", 1, "1"),
    ("gate", "pad", None, "None"),
    ("gate", "index_dtype", "int32", "'int32'"),
    ("gate", "out", Samples(None, None), "Samples"),
    ("route", "out", Gating(None, None, None), "Gating"),
    ("dispatch", "alignment", (), "tuple"),
    ("sample", "seeds", 1.5, "1.5"),
    ("sample", "temperature", None, "None"),
    ("sample", "top_k", [1, 2, 3], "list"),
]


@pytest.mark.parametrize(
    ("error", "op", "name", "value", "shown"),
    [
        pytest.param(error, *row, id=f"{row[0]}-{row[1]}-{row[3]}")
        for error, rows in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES))
        for row in rows
    ],
)
def test_a_bad_argument_is_explained(error, op, name, value, shown, device):
    with pytest.raises(error, match=rf"^moegraph\.{op}: {name} ") as raised:
        call(op, device, **{name: value})
    received, accepted = str(raised.value).split("expected", 1)
    assert shown in received
    assert accepted


def test_too_many_pairs_are_refused_without_allocating_them(device):
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device).expand(2**40, 8)
    with pytest.raises(ValueError, match=r"2147483647|2\^31"):
        moegraph.align(ids, 8, 4)


def test_a_refused_call_writes_nothing(device):
    ids = torch.full((3, 2), -7, device=device)
    with pytest.raises(ValueError, match="block_size"):
        call("route", device, block_size=0, out=(Gating(ids, None, None), None))
    assert (ids == -7).all()


def test_a_refused_call_keeps_no_tensor_alive(device):
    bias = torch.zeros(8, device=device)
    storage = weakref.ref(bias.untyped_storage())
    with pytest.raises(ValueError, match="scoring"):
        call("gate", device, scoring="relu", bias=bias)
    del bias
    assert storage() is None


def test_a_bad_out_is_refused(device):
    ids = torch.zeros(3, 2, dtype=torch.int32, device=device)
    for bad in (ids[:2], ids.float(), ids[:1].expand(3, 2)):
        with pytest.raises(ValueError, match="gate: ids "):
            call("gate", device, out=Gating(bad, None, None))
    with pytest.raises(ValueError, match=r"index_dtype is torch\.int64; expected torch\.int32"):
        call("gate", device, out=Gating(ids, None, None), index_dtype=torch.int64)


def test_a_gradient_is_never_dropped_in_silence(device):
    logits = torch.zeros(3, 8, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=r"gate: logits requires grad"):
        moegraph.gate(logits, 2)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert moegraph.gate(logits, 2).ids.tolist() == [[0, 1]] * 3


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_host_and_device_tensors_do_not_mix(device):
    with pytest.raises(ValueError, match=f"bias is on cpu; expected {device}"):
        moegraph.gate(torch.zeros(3, 8, device=device), 2, bias=torch.zeros(8))
    with pytest.raises(ValueError, match=f"bias is on {device}; expected cpu"):
        moegraph.gate(torch.zeros(3, 8), 2, bias=torch.zeros(8, device=device))
