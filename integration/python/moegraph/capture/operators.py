"""What the capture layer reads from the schema of a torch operator."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

Operator: TypeAlias = "torch._ops.OpOverload[..., Any]"
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Views whose schemas do not say so.
_UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}


@dataclass(frozen=True)
class Traits:
    composite: bool  # defined only in terms of other operators
    launches: bool  # false for views and queries, which touch no element
    written: tuple[tuple[int, str], ...]  # position and name of the arguments written in place


@functools.cache
def traits_of(op: Operator, device_type: str) -> Traits:
    schema = op._schema
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    is_view = op.is_view or schema.name in _UNDECLARED_VIEWS or op.namespace == "profiler"
    is_query = bool(schema.returns) and not any("Tensor" in str(r.type) for r in schema.returns)

    def has_kernel(key: Any) -> bool:
        return torch._C._dispatch_has_kernel(op._name) and op.has_kernel_for_dispatch_key(key)

    own_kernel = has_kernel(getattr(torch._C.DispatchKey, device_type.upper())) or has_kernel(
        torch._C.DispatchKey.CompositeExplicitAutograd
    )
    return Traits(
        composite=has_kernel(COMPOSITE) and not own_kernel,
        launches=torch.Tag.inplace_view not in op.tags
        and (bool(written) or not (is_view or is_query)),
        written=written,
    )


def tensors_in(*values: Any) -> Iterator[torch.Tensor]:
    """The tensors among an operator's arguments or results."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def written_tensors(traits: Traits, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    values = (args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written)
    return list(tensors_in(*values))


def has_mask(indices: list[torch.Tensor | None]) -> bool:
    return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices)


def by_name(op: Operator, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    return dict(zip(_parameters(op), args, strict=False)) | kwargs


@functools.cache
def _parameters(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def fixed(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same memory, which no `resize_` can move: torch never resizes a slice of a storage."""
    part: torch.UntypedStorage = storage[0 : storage.nbytes()]
    return part if storage.nbytes() else storage


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
