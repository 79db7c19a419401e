"""What a backend of attention must do, and the way to it from a model's attention modules."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moegraph import capture
from moegraph.engines.transformers.models.parts import defined_beside
from moegraph.engines.transformers.provenance import Code

# An attention module whose config names this implementation calls its own `attend`.
IMPLEMENTATION = "moegraph_attend"
_EAGER = "eager_attention_forward"

Options = dict[str, Any]
# Takes the query, the key and the value, all [rows, heads, size], and gives the same of the output.
Attend = Callable[["AttentionLayer", Tensor, Tensor, Tensor, Options], Tensor]


class AttentionBackend(Protocol):
    """Keeps the KV cache, and attends to it. The projections around it stay in the graph."""

    def begin(self, rows: int) -> Attend:
        """Comes once in a step, before its first layer. What it gives may be a break."""


class AttentionLayer:
    """One of a model's plain attention modules."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.index: int = module.layer_idx
        self.mask_kind = ""  # known once it has run
        self.function: Callable[..., tuple[Tensor, Any]] = _function_of(module)
        # A user's function may have taken either name, or that of the mask. It expects a call in
        # each step, and the tokens in order.
        self.is_stock = not attention_code(module).replaced
        self.is_eager = self.is_stock and module.config._attn_implementation == "eager"
        self.is_eager &= self.function is defined_beside(module, _EAGER)
        self.is_latent = hasattr(module, "expand_kv")  # it caches latents, not keys and values
        is_sdpa = self.is_stock and self.function is sdpa_attention_forward
        self.can_be_captured = not self.is_latent and (self.is_eager or is_sdpa)


def _function_of(module: Any) -> Any:
    implementation = module.config._attn_implementation
    return ALL_ATTENTION_FUNCTIONS.get_interface(implementation, defined_beside(module, _EAGER))


def attention_code(module: Any) -> Code:
    """A plain module's attention function, and the function that writes out its masks."""
    code, implementation = Code(), module.config._attn_implementation
    code.lookups.append((sys.modules[type(module).__module__], _EAGER))
    code.follow(_function_of(module), "attention function")
    mask = ALL_MASK_ATTENTION_FUNCTIONS.get(implementation)
    if mask not in (sdpa_mask, eager_mask):
        code.replaced.append("mask function")
    code.follow(mask, "mask function")
    return code


def _enter(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: str | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Gets the rows as one sequence, [1, heads, rows, size], and the kind of mask for a mask."""
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    options.pop("position_ids", None)  # padded, and a break has the batch's own
    for name, option in options.items():
        options[name] = capture.whole(option) if isinstance(option, Tensor) else option
    return module.attend(attention_mask, *rows, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _enter)
