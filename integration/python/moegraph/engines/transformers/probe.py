"""Checks a formula against the router that it is to replace, on that router's own weights."""

import inspect
from typing import Any

import torch
from torch import Tensor

from moegraph.engines.transformers.formulas import Formula
from moegraph.engines.transformers.layouts import jetmoe_picks
from moegraph.engines.transformers.shadow import shadow_tree

_ROWS = 64
# Two experts can tie within rounding in a row, but hardly in two.
_ROWS_THAT_MAY_DIFFER = 1
# These routers take [batch, length, hidden]; the others take rows.
_TAKE_SEQUENCES = ("AfmoeTokenChoiceRouter", "ZayaRouter")


def disagreement(router: Any, formula: Formula) -> str | None:
    """How `formula` differs from `router`, or None if it does not."""
    try:
        with torch.no_grad():
            if _repeats_an_expert(router):
                return "its hash table gives some token the same expert twice"
            twin = _in_float32(router) if formula.method != "route_tokens_to_experts" else router
            original = (
                jetmoe_picks if formula.method == "picks" else getattr(type(twin), formula.method)
            )
            arguments = _arguments(twin, original)
            expected, actual = original(twin, *arguments), formula.function(twin, *arguments)
            differing = _differing_rows(expected, actual)
    except (AttributeError, TypeError, ValueError, RuntimeError, KeyError) as error:
        return f"it does not fit its formula ({error})"
    if differing > _ROWS_THAT_MAY_DIFFER:
        return f"it differs from its formula on {differing} of {_ROWS} probe rows"
    return None


def _repeats_an_expert(router: Any) -> bool:
    table = getattr(router, "tid2eid", None)
    return table is not None and bool((table.sort().values.diff() == 0).any())


def _in_float32(router: Any) -> Any:
    """In half precision, one row in twenty has a tie, which torch breaks as it likes."""
    twin = shadow_tree(router)
    for module in twin.modules():
        for name in ("_parameters", "_buffers"):
            vars(module)[name] = {
                key: value.float() if value is not None and value.is_floating_point() else value
                for key, value in vars(module)[name].items()
            }
    return twin


def _arguments(router: Any, method: Any) -> list[Tensor]:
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
        return rows[None] if type(router).__name__ in _TAKE_SEQUENCES else rows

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
