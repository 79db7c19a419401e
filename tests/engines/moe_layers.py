"""The routers that people serve, and a plain expert layer to hold an engine's kernels against."""

from dataclasses import dataclass

import torch
from torch.nn.functional import silu


@dataclass(frozen=True)
class Shape:
    experts: int
    k: int
    scoring: str = "softmax"
    biased: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int | None = None
    top_groups: int | None = None

    def bias(self):
        return 0.1 * torch.randn(self.experts) if self.biased else None

    def logits(self, rows, dtype=torch.float32):
        """No two of a row are equal, also in bfloat16: `torch.topk` breaks ties as it likes."""
        values = torch.linspace(-4, 4, 100_000).bfloat16().unique()
        values = values[values.abs() > 2**-5]
        picks = [torch.randperm(len(values))[: self.experts] for _ in range(rows)]
        return values[torch.stack(picks)].to(dtype)


SHAPES = {
    "Mixtral": Shape(8, 2),
    "Qwen1.5-MoE": Shape(60, 4, renormalize=False),
    "Qwen3-MoE": Shape(128, 8),
    "Qwen3-Next": Shape(512, 10),
    "MiniMax-M2": Shape(256, 8, "sigmoid", biased=True),
    "DeepSeek-V2": Shape(160, 6, renormalize=False, scale=16.0, groups=8, top_groups=3),
    "DeepSeek-V3": Shape(256, 8, "sigmoid", biased=True, scale=2.5, groups=8, top_groups=4),
    "Kimi K2": Shape(384, 8, "sigmoid", biased=True, scale=2.827, groups=1, top_groups=1),
}
DEEPSEEK_V4 = Shape(256, 6, "sqrtsoftplus", biased=True, scale=1.5)


def assert_same_routing(actual, expected):
    """Each is (weights, ids). The order within a row is free."""

    def by_id(weights, ids):
        ids, order = ids.long().sort()
        return weights.gather(1, order), ids

    torch.testing.assert_close(by_id(*actual), by_id(*expected), rtol=1e-5, atol=1e-7)


def expert_weights(experts, hidden=32, width=16):
    """The gate and up projections as one matrix, and the down projection, of each expert."""
    return torch.randn(experts, 2 * width, hidden) / 4, torch.randn(experts, hidden, width) / 4


def expert_layer(x, gate_up, down, weights, ids):
    """One pick at a time. An id of -1 adds nothing."""
    output = torch.zeros_like(x)
    for row, pick in (ids >= 0).nonzero().tolist():
        expert = ids[row, pick]
        gate, up = (gate_up[expert] @ x[row]).chunk(2)
        output[row] += weights[row, pick] * (down[expert] @ (silu(gate) * up))
    return output
