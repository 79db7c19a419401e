"""Takes the tensors out of nested arguments and results, and puts others in their places."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils._pytree import SUPPORTED_NODES

from moegraph.capture.operators import Args, Kwargs
from moegraph.results import Alignment

_WHOLE = "_moegraph_whole"


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Marks an argument or result whose dimension 0 is not rows, so it is neither padded nor cut.

    Returns an alias that bears the mark; `tensor` and what is computed from either do not.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"moegraph.whole: got {type(tensor).__name__}; expected a tensor")
    alias = tensor.detach()
    setattr(alias, _WHOLE, True)
    return alias


class Value(NamedTuple):
    """A tensor as the C++ manager takes it."""

    tensor: torch.Tensor
    whole: bool
    pad: float = 0


def has_rows(value: Value) -> bool:
    return not value.whole and value.tensor.dim() > 0


class _Constant:
    """Equal only to what behaves the same: 1, 1.0 and True differ, and so do 0.0 and -0.0."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constant) or type(self.value) is not type(other.value):
            return False
        if isinstance(self.value, float):
            return bool(self.value.hex() == other.value.hex())
        if self.value is other.value:
            return True
        equal = self.value == other.value
        return getattr(equal, "ndim", 0) == 0 and bool(equal)

    def __hash__(self) -> int:
        try:
            return hash(self.value.hex() if isinstance(self.value, float) else self.value)
        except TypeError:
            raise TypeError(
                f"moegraph.graphed: got an argument of type {type(self.value).__name__}; expected "
                "tensors and hashable values, alone or in tuples, lists and dicts"
            ) from None

    def __repr__(self) -> str:
        return repr(self.value)


class _Atom(NamedTuple):
    """A constant that a plain tuple can compare and hash, which is several times faster."""

    kind: type
    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


class _Branch(NamedTuple):
    kind: type
    context: Any  # what rebuilds the container, such as a dict's keys
    children: tuple["Structure", ...]

    def __repr__(self) -> str:
        return f"{self.kind.__name__}({self.context or ''}{list(self.children)})"


class _RegisteredBranch(_Branch):
    """A container from torch's registry, whose context may not be hashable."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash((self.kind, self.children))


_TENSOR = "tensor"
_ATOMS = frozenset({type(None), bool, int, str})
# Everything about a value but its tensors. It compares and hashes by value.
Structure: TypeAlias = str | _Atom | _Constant | _Branch
Flat: TypeAlias = tuple[Structure, list[Value]]  # a value, taken apart
# These make a named tuple without the call of its constructor.
_make: Callable[..., Structure] = tuple.__new__
_make_value: Callable[..., Value] = tuple.__new__


def split(node: Any, *, copy: bool = True) -> Flat:
    """With `copy=False`, a container without tensors is kept as the object that it is."""
    values: list[Value] = []
    return _split(node, values, 0, copy), values


def _split(node: Any, values: list[Value], pad: float, copy: bool = True) -> Structure:
    kind = type(node)
    if kind in _ATOMS:
        return _make(_Atom, (kind, node))
    if isinstance(node, torch.Tensor):
        values.append(_make_value(Value, (node, hasattr(node, _WHOLE), pad)))
        return _TENSOR
    branch: type[_Branch] = _Branch
    if kind is dict:
        items, context = node.values(), tuple(node)
    elif kind is tuple or kind is list or (isinstance(node, tuple) and hasattr(kind, "_fields")):
        items, context = node, None
    elif kind in SUPPORTED_NODES:
        branch = _RegisteredBranch
        items, context = SUPPORTED_NODES[kind].flatten_fn(node)
    else:
        return _Constant(node)
    first = len(values)
    children = tuple([_split(item, values, pad, copy) for item in items])
    if kind is Alignment:
        for at in range(first, len(values)):
            if values[at].tensor is not node.slots:
                values[at] = values[at]._replace(whole=True)
    if not copy and len(values) == first:
        return _Constant(node)
    return _make(branch, (kind, context, children))


def split_call(args: Args, kwargs: Kwargs, pads: dict[int | str, float]) -> Flat:
    """`split((args, kwargs))`, with a pad value for each position or keyword in `pads`."""
    values: list[Value] = []
    positional = tuple([_split(arg, values, pads.get(at, 0)) for at, arg in enumerate(args)])
    named = tuple([_split(arg, values, pads.get(name, 0)) for name, arg in kwargs.items()])
    return _call(positional, tuple(kwargs), named), values


def _call(
    positional: tuple[Structure, ...], names: tuple[str, ...], named: tuple[Structure, ...]
) -> Structure:
    halves = _make(_Branch, (tuple, None, positional)), _make(_Branch, (dict, names, named))
    return _make(_Branch, (tuple, None, halves))


def are_plain_tensors(nodes: tuple[Any, ...]) -> bool:
    """Whether `split` would find nothing in them but the tensors that they are."""
    for node in nodes:  # noqa: SIM110  (a generator costs more than the tests)
        if type(node) is not torch.Tensor or hasattr(node, _WHOLE):
            return False
    return True


def positional_tensors(count: int) -> Structure:
    """What `split_call` gives for so many tensors and nothing else."""
    return _call((_TENSOR,) * count, (), ())


def parts_of(call: Structure, names: Iterable[str]) -> Iterator[tuple[str, object]]:
    """The parts of a call by their paths: None for a tensor, else something hashable to compare."""

    def walk(path: str, node: Structure) -> Iterator[tuple[str, object]]:
        if not isinstance(node, _Branch):
            yield path, None if isinstance(node, str) else node
            return
        keys = node.context if node.kind is dict else range(len(node.children))
        yield path, f"a {node.kind.__name__} of {list(keys) if node.kind is dict else len(keys)}"
        for key, child in zip(keys, node.children, strict=True):
            yield from walk(f"{path}[{key!r}]", child)

    args, kwargs = _halves(call)
    for name, child in zip(names, args.children, strict=False):
        yield from walk(name, child)
    for name, child in zip(kwargs.context, kwargs.children, strict=True):
        yield from walk(name, child)


def constants_of(node: Structure) -> list[Any]:
    if isinstance(node, _Branch):
        return [each for child in node.children for each in constants_of(child)]
    return [] if isinstance(node, str) else [node.value]


def atoms_of(node: Structure) -> list[Any]:
    """Its numbers, strings and flags."""

    def within(value: Any) -> list[Any]:
        if isinstance(value, tuple):
            return [atom for item in value for atom in within(item)]
        return [value] if type(value) in (*_ATOMS, float) else []

    return within(tuple(constants_of(node)))


def has_mutable_container(call: Structure) -> bool:
    """Whether the arguments of a call hold tensors in something other than tuples."""
    return any(_is_mutable(child) for half in _halves(call) for child in half.children)


def _is_mutable(node: Structure) -> bool:
    if not isinstance(node, _Branch):
        return False
    return not issubclass(node.kind, tuple) or any(map(_is_mutable, node.children))


def _halves(call: Structure) -> list[_Branch]:
    """Its positional and its named arguments, except where `split` kept them as they are."""
    halves = call.children if isinstance(call, _Branch) else ()
    return [half for half in halves if isinstance(half, _Branch)]


def join(structure: Structure, tensors: Iterable[torch.Tensor]) -> Any:
    """The inverse of `split`."""
    return _join(structure, iter(tensors))


def _join(structure: Structure, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(structure, str):
        return next(tensors)
    if not isinstance(structure, _Branch):
        return structure.value
    kind = structure.kind
    items = [_join(child, tensors) for child in structure.children]
    if kind is tuple or kind is list:
        return kind(items)
    if kind is dict:
        return dict(zip(structure.context, items, strict=True))
    if kind in SUPPORTED_NODES:
        return SUPPORTED_NODES[kind].unflatten_fn(items, structure.context)
    return kind(*items)


def alias(
    tensor: torch.Tensor, is_whole: bool = False, storage: torch.UntypedStorage | None = None
) -> torch.Tensor:
    """The same memory under a new object, writable in and out of inference mode.

    It holds no reference to `tensor`, whose lifetime thus shows whether its owner kept it.
    `storage`, if given, is another claim on that memory.
    """
    if storage is None:
        storage = tensor.untyped_storage()
    with torch.inference_mode(False):
        result = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        result.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    if is_whole:
        setattr(result, _WHOLE, True)
    return result
