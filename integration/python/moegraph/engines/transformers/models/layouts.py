"""transformers' modules of experts: where each keeps its matrices, and its `forward` on ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from moegraph import capture
from moegraph.engines.transformers.moe.activations import gating_options, options_of
from moegraph.engines.transformers.moe.experts import Matrices, run_in_step
from moegraph.results import Projection

# Takes rows, their ids and their weights, and gives each row's weighted sum over its experts.
Run = Callable[[Tensor, Tensor, Tensor], Tensor]

_SILU = nn.SiLU()


def _as_given(run: Run, experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return run(x, ids, weights)


@dataclass(frozen=True)
class Layout:
    matrices: Callable[[Any], Matrices]
    call: Callable[..., Tensor] = _as_given  # takes a `Run`, and the arguments of `forward`
    takes_sequences: bool = False  # [batch, length, hidden], and not rows

    @cached_property
    def forward(self) -> Callable[..., Tensor]:
        """Stands in for the module's own."""
        matrices, call = self.matrices, self.call
        return lambda experts, *args: call(partial(run_in_step, matrices, experts), experts, *args)


def _gated(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return activation(gate) * up


def _gated_matrices(both: Tensor, activation: Any, down: Tensor) -> Matrices:
    activate = partial(_gated, activation)
    return Matrices((Projection(both),), activate, Projection(down), options_of(activation))


def _standard_matrices(experts: Any) -> Matrices:
    """The layout that transformers' `use_experts_implementation` describes, perhaps packed."""

    def projection(name: str) -> Projection:
        weight, scales = getattr(experts, name), getattr(experts, f"{name}_scales", None)
        is_transposed = getattr(experts, "is_transposed", False) and scales is None
        bias = getattr(experts, f"{name}_bias") if getattr(experts, "has_bias", False) else None
        return Projection(weight.mT if is_transposed else weight, bias, scales)

    down = projection("down_proj")
    if not getattr(experts, "has_gate", True):
        options = options_of(experts.act_fn)
        return Matrices((projection("up_proj"),), experts.act_fn, down, options, has_gate=False)
    interleaved = not getattr(experts, "is_concatenated", True)
    options = gating_options(experts, interleaved)
    ups = (projection("gate_up_proj"),)
    return Matrices(ups, experts._apply_gate, down, options, interleaved=interleaved)


def _aria_matrices(experts: Any) -> Matrices:
    return _gated_matrices(experts.fc1.weight.mT, _SILU, experts.fc2.weight.mT)


def _aria(run: Run, experts: Any, x: Tensor, logits: Tensor) -> Tensor:
    return run(x, *experts.route_tokens_to_experts(logits))


def _dbrx_matrices(experts: Any) -> Matrices:
    mlp = experts.mlp
    gate, up, down = (w.unflatten(0, (experts.num_experts, -1)) for w in (mlp.w1, mlp.v1, mlp.w2))
    return Matrices(
        (Projection(gate), Projection(up)),
        lambda gate, up: mlp.activation_fn(gate) * up,
        Projection(down.mT),
        options_of(mlp.activation_fn),
    )


def _longcat_matrices(experts: Any) -> Matrices:
    up = experts.gate_up_proj[: experts.num_routed_experts]
    return _gated_matrices(up, experts.act_fn, experts.down_proj)


def _longcat(run: Run, experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The experts past those with weights return their input."""
    unchanged: Tensor = (weights * (ids >= experts.num_routed_experts)).sum(1, keepdim=True)
    return run(x, ids, weights) + (x * unchanged).to(x.dtype)


def _jetmoe_matrices(block: Any) -> Matrices:
    return _gated_matrices(block.input_linear.weight, block.activation, block.output_linear.weight)


def jetmoe_picks(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and ids [T, k] that JetMoE's own router gives, sorted by expert."""
    pairs, _, weights, counts, _ = router.forward(hidden_states)
    ids = torch.repeat_interleave(pairs.new_tensor(counts))
    places = pairs.argsort().view(-1, router.top_k)
    return weights[places], ids[places]


def _jetmoe(run: Run, block: Any, x: Tensor) -> Tensor:
    own_picks = partial(capture.eager(jetmoe_picks), block.router)
    weights, ids = getattr(block.router, "picks", own_picks)(x.flatten(0, -2))
    return run(x, ids, weights) + block.bias  # type: ignore[no-any-return]


standard = Layout(_standard_matrices)
aria = Layout(_aria_matrices, _aria)
dbrx = Layout(_dbrx_matrices, takes_sequences=True)
jetmoe = Layout(_jetmoe_matrices, _jetmoe, takes_sequences=True)
longcat = Layout(_longcat_matrices, _longcat)
