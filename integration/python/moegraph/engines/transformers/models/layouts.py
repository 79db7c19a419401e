"""transformers' modules of experts: where each keeps its matrices, and its `forward` on ours."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import moegraph
from moegraph.engines.transformers.moe.experts import Matrices, run_experts


def _gated(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return activation(gate) * up


def _standard_matrices(experts: Any) -> Matrices:
    """The layout that transformers' `use_experts_implementation` describes."""
    has_gate = getattr(experts, "has_gate", True)
    names = ("gate_up_proj" if has_gate else "up_proj", "down_proj")
    up, down = (getattr(experts, name) for name in names)
    if getattr(experts, "is_transposed", False):
        up, down = up.mT, down.mT
    has_bias = getattr(experts, "has_bias", False)
    biases = [getattr(experts, f"{name}_bias") for name in names if has_bias]
    return Matrices((up,), experts._apply_gate if has_gate else experts.act_fn, down, *biases)


def _standard(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return run_experts(_standard_matrices, experts, x, ids, weights)


def _aria_matrices(experts: Any) -> Matrices:
    activate = partial(_gated, functional.silu)
    return Matrices((experts.fc1.weight.mT,), activate, experts.fc2.weight.mT)


def _aria(experts: Any, x: Tensor, logits: Tensor) -> Tensor:
    return run_experts(_aria_matrices, experts, x, *experts.route_tokens_to_experts(logits))


def _dbrx_matrices(experts: Any) -> Matrices:
    mlp = experts.mlp
    gate, up, down = (w.unflatten(0, (experts.num_experts, -1)) for w in (mlp.w1, mlp.v1, mlp.w2))
    return Matrices((gate, up), lambda gate, up: mlp.activation_fn(gate) * up, down.mT)


def _dbrx(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return run_experts(_dbrx_matrices, experts, x, ids, weights)


def _longcat_matrices(experts: Any) -> Matrices:
    up = experts.gate_up_proj[: experts.num_routed_experts]
    return Matrices((up,), partial(_gated, experts.act_fn), experts.down_proj)


def _longcat(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The experts past those with weights return their input."""
    unchanged: Tensor = (weights * (ids >= experts.num_routed_experts)).sum(1, keepdim=True)
    return run_experts(_longcat_matrices, experts, x, ids, weights) + (x * unchanged).to(x.dtype)


def _jetmoe_matrices(block: Any) -> Matrices:
    activate = partial(_gated, block.activation)
    return Matrices((block.input_linear.weight,), activate, block.output_linear.weight)


def jetmoe_picks(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and ids [T, k] that JetMoE's own router gives, sorted by expert."""
    pairs, _, weights, counts, _ = router.forward(hidden_states)
    ids = torch.repeat_interleave(pairs.new_tensor(counts))
    places = pairs.argsort().view(-1, router.top_k)
    return weights[places], ids[places]


def _jetmoe(block: Any, x: Tensor) -> Tensor:
    own_picks = partial(moegraph.eager(jetmoe_picks), block.router)
    weights, ids = getattr(block.router, "picks", own_picks)(x.flatten(0, -2))
    return run_experts(_jetmoe_matrices, block, x, ids, weights) + block.bias  # type: ignore[no-any-return]


class Layout(NamedTuple):
    forward: Callable[..., Tensor]  # stands in for the module's own
    matrices: Callable[[Any], Matrices]


_STANDARD = Layout(_standard, _standard_matrices)
_OTHERS = {
    "AriaExperts": Layout(_aria, _aria_matrices),
    "DbrxExperts": Layout(_dbrx, _dbrx_matrices),
    "JetMoeMoE": Layout(_jetmoe, _jetmoe_matrices),
    "LongcatFlashExperts": Layout(_longcat, _longcat_matrices),
    "Step3p7Experts": _STANDARD,
}


def layout_of(module: Any) -> Layout | None:
    """None unless `module` holds experts in a known layout."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    if all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        return _STANDARD
    return _OTHERS.get(type(module).__name__)
