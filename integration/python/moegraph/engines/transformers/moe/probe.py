"""Checks a formula or a layout against the module that it is to replace, on probe rows."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moegraph.engines.transformers.hub_kernels import remove_kernel
from moegraph.engines.transformers.models.formulas import Formula
from moegraph.engines.transformers.models.layouts import Layout
from moegraph.engines.transformers.module_copy import copy_tree
from moegraph.engines.transformers.moe.experts import looped_product, run_experts

_ROWS = 64
# Two experts can tie within rounding in a row, but hardly in two.
_ROWS_THAT_MAY_DIFFER = 1
_EXPERT_ROWS = 4
# Relative to the norm of the experts' result.
_TOLERANCES, _HALF_TOLERANCE = {torch.float32: 0.005}, 0.05


def disagreement(router: Any, formula: Formula) -> str | None:
    """How `formula` differs from `router`, or None if it does not."""
    try:
        with _plain_arithmetic(router):
            objection = formula.objection(router) if formula.objection else None
            twin = _twin(router) if formula.method != "route_tokens_to_experts" else router
            original = formula.own or getattr(type(twin), formula.method)
            arguments = _arguments(twin, original, formula.takes_sequences)
            expected, actual = original(twin, *arguments), formula.function(twin, *arguments)
            differing = _differing_rows(expected, actual)
    except Exception as error:  # The code may be a later release's, or the shape past a limit.
        return f"it does not fit its formula ({error})"
    if differing > _ROWS_THAT_MAY_DIFFER:
        return f"it differs from its formula on {differing} of {_ROWS} probe rows"
    return objection


def experts_disagreement(experts: nn.Module, layout: Layout) -> str | None:
    """How the `forward` of `layout` differs from that of `experts`, or None if it does not."""
    twin, matrices = copy_tree(experts), layout.matrices(experts)
    for module in twin.modules():
        remove_kernel(module)
    run = partial(run_experts, layout.matrices, twin, product=looped_product)  # copies no weights
    own = inspect.unwrap(type(twin).forward)  # without the choice among faster kernels
    try:
        with _plain_arithmetic(experts):
            arguments = _experts_arguments(own, matrices.down.weight, layout.takes_sequences)
            expected = own(twin, *arguments).float()
            actual = layout.call(run, twin, *arguments).float()
            is_sound = expected.isfinite() & actual.isfinite()
            gap, size = (t.where(is_sound, 0).norm() for t in (actual - expected, expected))
    except Exception as error:
        return f"it does not fit its layout ({error})"
    if gap > _TOLERANCES.get(matrices.down.weight.dtype, _HALF_TOLERANCE) * size:
        return "it differs from its layout on probe rows"
    return None


def _experts_arguments(
    forward: Callable[..., Tensor], down: Tensor, as_sequence: bool
) -> list[Tensor]:
    generator, count = torch.Generator().manual_seed(0), len(down)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(down)

    x = random(_EXPERT_ROWS, down.shape[1])
    x = x[None] if as_sequence else x
    # Some route for themselves: JetMoE's from `x` alone, and Aria's from logits.
    if (others := len(inspect.signature(forward).parameters) - 2) < 2:
        return [x, *[random(_EXPERT_ROWS, count)] * others]
    ids = torch.tensor([0, count - 1], device="cpu").repeat(_EXPERT_ROWS, 1)[:, :count]
    return [x, ids.to(down.device), random(*ids.shape).abs()]


@contextmanager
def _plain_arithmetic(module: nn.Module) -> Iterator[None]:
    device = next(module.parameters()).device
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _twin(router: nn.Module) -> Any:
    """A copy of the router on which a right formula agrees with it, and a wrong one does not."""
    twin, generator = copy_tree(router), torch.Generator().manual_seed(1)
    for module in twin.modules():
        for name in ("_parameters", "_buffers"):
            vars(module)[name] = {
                key: None if value is None else _telling(value, generator)
                for key, value in vars(module)[name].items()
            }
    table = getattr(twin, "tid2eid", None)
    if table is not None and (table == table[0, 0]).all():
        ids = torch.randint(twin.num_experts, table.shape, generator=generator, device="cpu")
        twin.tid2eid = ids.to(table)
    return twin


def _telling(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """A router's own weights in float32, with noise if they treat experts alike.

    Equal rows make ties, as does half precision, and torch breaks those as it likes. A constant
    bias would hide a formula that misuses it, until other weights are loaded in place.
    """
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.float()
    if tensor.squeeze().dim() < 2:
        if len(torch.unique(tensor)) > 1:
            return tensor
        return tensor + 0.1 * torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
    if len(torch.unique(tensor.flatten(1).sum(1))) == len(tensor):
        return tensor
    noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)
    return tensor + noise * tensor.std().clamp(min=tensor.shape[-1] ** -0.5)


def _arguments(router: Any, method: Callable[..., object], as_sequence: bool) -> list[Tensor]:
    matrix = next(parameter for parameter in router.parameters() if parameter.dim() > 1)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(matrix.device)

    def argument(name: str) -> Tensor:
        if name == "router_logits":
            return random(_ROWS, 128)
        if name.endswith("bias"):
            return 0.1 * random(len(matrix))
        if name == "input_ids":
            return torch.arange(_ROWS, device=matrix.device) % len(router.tid2eid)
        if name == "router_states":
            return random(1, _ROWS, len(matrix))
        # Logits near 1 in size, where no score saturates.
        rows: Tensor = random(_ROWS, matrix.shape[-1]) / matrix.norm(dim=-1).mean().clamp(min=1e-3)
        return rows[None] if as_sequence else rows

    return [argument(name) for name in list(inspect.signature(method).parameters)[1:]]


def _differing_rows(expected: tuple[Tensor, ...], actual: tuple[Tensor, ...]) -> int:
    agrees = [
        torch.isclose(ours.double(), theirs.double(), rtol=1e-4, atol=1e-6).reshape(_ROWS, -1)
        for ours, theirs in zip(_by_expert(actual), _by_expert(expected), strict=True)
    ]
    return int((~torch.cat(agrees, dim=1).all(dim=1)).sum())


def _by_expert(results: tuple[Tensor, ...]) -> list[Tensor]:
    """A router's results with each row's picks in ascending order; the weights adjoin the ids."""
    ordered = list(results)
    (ids,) = (at for at, result in enumerate(results) if not result.is_floating_point())
    weights = ids - 1 if ids else 1
    # By weight first, for a router that turns a pick into a second, weightless one of expert 0.
    order = results[weights].argsort(dim=1)
    order = order.gather(1, results[ids].gather(1, order).argsort(dim=1, stable=True))
    for at in (ids, weights):
        ordered[at] = results[at].gather(1, order)
    return ordered
