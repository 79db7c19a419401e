"""For each of torch's operators: does it keep rows apart, and which dimension are they afterwards?

A rule gives that dimension, which may count from the end, or None if rows meet. An operator without
a rule of its own is taken to work along its `dim`. If it has none, it counts as mixing them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from moegraph.capture.operators import Kwargs, Operator, has_mask, tensors_in


class Call:
    """An operator's call in which `dims` gives the dimension of rows, by the `id` of an input."""

    def __init__(
        self, op: Operator, named: Kwargs, dims: dict[int, int], numbers_rows: Callable[[Any], bool]
    ) -> None:
        outputs = {each.name for each in op._schema.arguments if each.is_out}
        self.arguments = {name: value for name, value in named.items() if name not in outputs}
        self.numbers_rows = numbers_rows  # whether a tensor is `arange(rows)`
        self._dims = dims

    def dim_of(self, tensor: Tensor) -> int | None:
        return self._dims.get(id(tensor))

    def inputs(self) -> Iterator[tuple[str, Tensor, int]]:
        for name, value in self.arguments.items():
            for tensor in tensors_in(value):
                if (dim := self.dim_of(tensor)) is not None:
                    yield name, tensor, dim


Rule = Callable[[Call], int | None]


def _only(dims: set[Any]) -> int | None:
    return dims.pop() if len(dims) == 1 else None


def _elementwise(call: Call) -> int | None:
    return _only({dim - tensor.dim() for _, tensor, dim in call.inputs()})


def _along_dims(call: Call) -> int | None:
    """Reductions, scans, sorts and the like, which work along the given dimensions."""
    named = call.arguments
    dim = _only({dim for _, _, dim in call.inputs()})
    given = named.get("dim", named.get("dims"))
    rank = tensors_in(*named.values())[0].dim()
    along = [each % max(rank, 1) for each in ([given] if isinstance(given, int) else given or ())]
    if dim is None or not along or dim in along:
        return None
    return dim if named.get("keepdim", True) else dim - sum(each < dim for each in along)


def _leading(most: int, *only: str) -> Rule:
    """The first `most` dimensions are a batch."""

    def rule(call: Call) -> int | None:
        return _only(
            {d if d < most and (not only or name in only) else None for name, _, d in call.inputs()}
        )

    return rule


def _trailing(count: int | Callable[[dict[str, Any]], int]) -> Rule:
    """It works within the last `count` dimensions."""

    def rule(call: Call) -> int | None:
        mixed = count if isinstance(count, int) else count(call.arguments)
        return _only({d if d < tensor.dim() - mixed else None for _, tensor, d in call.inputs()})

    return rule


def _product(result: str, **operands: str) -> Rule:
    """In einsum's letters. Any other operand is broadcast to the result."""

    def rule(call: Call) -> int | None:
        letters = {operands.get(name, result)[d - t.dim()] for name, t, d in call.inputs()}
        letter = letters.pop()
        return result.index(letter) if not letters and letter in result else None

    return rule


def _gather(call: Call) -> int | None:
    source, dim = call.arguments["self"], _only({dim for _, _, dim in call.inputs()})
    is_along_rows = dim == call.arguments["dim"] % source.dim()
    return None if is_along_rows and call.dim_of(source) is not None else dim


def _index_select(call: Call) -> int | None:
    source, index = call.arguments["self"], call.arguments["index"]
    if call.dim_of(index) is None:
        return _along_dims(call)
    return call.arguments["dim"] % source.dim() if call.dim_of(source) is None else None


def _index_write(call: Call) -> int | None:
    return _along_dims(call) if call.dim_of(call.arguments["index"]) is None else None


def _cat(call: Call) -> int | None:
    tensors = [tensor for tensor in call.arguments["tensors"] if tensor.shape != (0,)]
    dim = _only({dim for _, _, dim in call.inputs()})
    is_along_rows = dim == call.arguments["dim"] % tensors[0].dim()
    # Even an empty one counts: it may be a cache, which the next call finds filled.
    return None if is_along_rows and None in map(call.dim_of, call.arguments["tensors"]) else dim


def _stack(call: Call) -> int | None:
    dim = _only({dim for _, _, dim in call.inputs()})
    new = call.arguments["dim"] % (call.arguments["tensors"][0].dim() + 1)
    return None if dim is None else dim + (new <= dim)


def _indexed(call: Call, source_dim: int | None) -> tuple[int | None, int]:
    """The rows' dimension in `self[indices]`, and that result's rank."""
    rank = call.arguments["self"].dim()
    indices = {at: each for at, each in enumerate(call.arguments["indices"]) if each is not None}
    if has_mask(call.arguments["indices"]):
        return None, 0
    width = max(each.dim() for each in indices.values())
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    dims: set[int | None] = set()
    for at, index in indices.items():
        dim = call.dim_of(index)
        if at == source_dim:  # as in x[arange(len(x)), ids], where each row picks from itself
            dim = index.shape.index(index.numel()) if call.numbers_rows(index) else None
            dims.add(None if dim is None else start + width - index.dim() + dim)
        elif dim is not None:
            dims.add(start + width - index.dim() + dim)
    if source_dim is not None and source_dim not in indices:
        place = source_dim - sum(at < source_dim for at in indices)
        dims.add(place if place < start else place + width)
    return _only(dims), rank - len(indices) + width


def _index(call: Call) -> int | None:
    return _indexed(call, call.dim_of(call.arguments["self"]))[0]


def _index_put(call: Call) -> int | None:
    target, values = call.arguments["self"], call.arguments["values"]
    indices = [each for each in call.arguments["indices"] if each is not None]
    own, from_values = call.dim_of(target), call.dim_of(values)
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1:
        skipped = next(at for at, each in enumerate(call.arguments["indices"]) if each is not None)
        from_mask = call.dim_of(indices[0])
        return _only({own, None if from_mask is None else skipped + from_mask} - {None})
    for dim in range(target.dim()) if own is None else (own,):
        found, rank = _indexed(call, dim)
        if found is not None and from_values in (None, found - rank + values.dim()):
            return dim
    return None


def _attention(call: Call) -> int | None:
    """Rows may be the batch or the heads, or else queries that attend to other keys."""
    dims = {dim - tensor.dim() for _, tensor, dim in call.inputs()}
    names = {name for name, _, _ in call.inputs()}
    dim = _only(dims)
    if dim is None or dim == -1 or (dim == -2 and names & {"key", "value"}):
        return None
    return int(dim + call.arguments["query"].dim())


def _batch_norm(call: Call) -> int | None:
    return None if call.arguments.get("training") else _leading(1, "input")(call)


def _loss(call: Call) -> int | None:
    return _leading(1)(call) if call.arguments["reduction"] == 0 else None


def _search(call: Call) -> int | None:
    for name, tensor, dim in call.inputs():
        if name not in ("self", "elements") and dim == tensor.dim() - 1:
            return None
        if name == "test_elements":
            return None
    return _only({dim for _, _, dim in call.inputs()})


def _extension(call: Call) -> int | None:
    """No tracer sees into it, so it is trusted if its results have the rows where its input had."""
    return next(call.inputs())[2]


def _by_name(rules: dict[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


_RULES = _by_name(
    {
        """copy _to_copy clone fill zero repeat masked_fill where floor_divide rsub polar complex
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like native_dropout
        bernoulli uniform normal exponential random poisson gelu silu mish elu celu softplus
        softshrink hardshrink hardswish hardsigmoid hardtanh leaky_relu threshold _prelu_kernel
        log_sigmoid_forward rrelu_with_noise heaviside logit __lshift__ __rshift__ lerp
        __ilshift__ __irshift__ _conj_physical gcd lcm lt le gt ge eq ne
        record_stream""": _elementwise,
        "mm _int_mm _scaled_mm": _product("ij", self="ik", mat2="kj"),
        "addmm _addmm_activation": _product("ij", mat1="ik", mat2="kj"),
        "bmm": _product("bij", self="bik", mat2="bkj"),
        "baddbmm": _product("bij", batch1="bik", batch2="bkj"),
        "mv": _product("i", self="ik", vec="k"),
        "addmv": _product("i", mat="ik", vec="k"),
        "addr": _product("ij", vec1="i", vec2="j"),
        "multinomial diag_embed": _trailing(1),
        "tril triu": _trailing(2),
        "native_layer_norm _fused_rms_norm": _trailing(lambda a: len(a["normalized_shape"])),
        "constant_pad_nd": _trailing(
            lambda a: max((n // 2 + 1 for n, p in enumerate(a["pad"]) if p), default=0)
        ),
        """convolution _convolution native_group_norm _grouped_mm _weight_int4pack_mm
        _weight_int8pack_mm pixel_shuffle pixel_unshuffle channel_shuffle im2col
        col2im""": _leading(1, "input", "self", "x1"),
        "_thnn_fused_lstm_cell _thnn_fused_gru_cell grid_sampler_2d": _leading(1),
        """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
        cudnn_batch_norm _batch_norm_no_update""": _batch_norm,
        "nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss": _loss,
        "searchsorted bucketize isin": _search,
        "index_add index_copy index_fill index_reduce": _index_write,
        "index _unsafe_index": _index,
        "index_put _index_put_impl _unsafe_index_put": _index_put,
        "embedding": _leading(64, "indices"),
        "take": _leading(64, "index"),
        "renorm unique_dim unique_consecutive _weight_norm_interface": lambda _: None,
        "_cdist_forward": _leading(1, "x1"),
        "gather": _gather,
        "index_select": _index_select,
        "cat": _cat,
        "stack": _stack,
    }
)
# By a part of the name.
_FAMILIES = _by_name(
    {
        "_scaled_dot_product": _attention,
        "reflection_pad replication_pad": _trailing(lambda a: len(a["padding"]) // 2),
        "pool2d": _trailing(2),
        "pool3d": _trailing(3),
        "upsample_": _leading(2),
        "_foreach_": lambda _: None,
    }
)


@functools.cache
def rule_of(op: Operator) -> Rule:
    name = op._opname if op._opname.endswith("__") else op._opname.removesuffix("_")
    if op.namespace != "aten" or name in ("linear", "matmul"):  # whole, with a subclass's weights
        return _extension
    if name in _RULES:
        return _RULES[name]
    if family := next((rule for part, rule in _FAMILIES.items() if part in name), None):
        return family
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    # torch tags only some overloads of an operator. Those of max and min differ in kind.
    tagged = [op] if name in ("max", "min") else [op, *overloads]
    return _elementwise if any(torch.Tag.pointwise in each.tags for each in tagged) else _along_dims
