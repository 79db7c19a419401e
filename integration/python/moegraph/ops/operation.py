"""Joins an operation's function, its binding in C++ and its operator in `torch.ops.moegraph`.

A plain eager call goes straight to the binding, since torch's dispatcher costs more than a
decode-sized kernel. A call that something could observe goes through the operator, whose kernel is
that same binding. The binding checks the arguments, except what compiled code would hide from it.
"""

import functools
import inspect
import math
from collections.abc import Callable
from itertools import compress
from typing import Any, Literal, ParamSpec, TypeVar, get_origin

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from moegraph import _native
from moegraph._native import Mode, by_name

P = ParamSpec("P")
R = TypeVar("R")
Named = dict[str, Any]

# How a keyword stands in a schema, by its name or else its annotation. A schema has no union type,
# so "scalar or tensor" is a scalar and a tensor that overrides it.
_IN_SCHEMA: dict[object, str] = {
    bool: "bool {name}={default}",
    float: "float {name}={default}",
    int: "int {name}={default}",
    Literal: "str {name}='{default}'",
    int | None: "int? {name}=None",
    float | None: "float? {name}=None",
    Tensor | None: "Tensor? {name}=None",
    float | Tensor: "float {name}={default}, Tensor? {name}_tensor=None",
    int | Tensor: "SymInt {name}={default}, Tensor? {name}_tensor=None",
    "num_valid": f"SymInt num_valid={2**63 - 1}, Tensor? num_valid_tensor=None",
    "history": "Tensor? seen=None, Tensor? counts=None",
    "totals": "Tensor(k!)? totals_rows=None, Tensor(l!)? totals_picks=None, "
    "Tensor(m!)? totals_invalid=None",
    "logprobs": "str logprobs_of='raw'",
    "logit_bias": "Tensor? bias_ids=None, Tensor? bias_values=None",
    "top_logprobs": "int top_count=0, Tensor(k!)? top_ids=None, Tensor(l!)? top_logprobs=None",
    "kept": "Tensor(m!)? kept=None",
    **dict.fromkeys(("seeds", "positions"), "SymInt {name}, Tensor? {name}_tensor"),
}
OPERATIONS: dict[str, "Operation"] = {}

_library: Any = torch.library.Library("moegraph", "DEF")  # type: ignore[no-untyped-call]
_EAGER, _CHECK = Mode.EAGER, Mode.CHECK  # looking up an enumerator is slow


class Operation:
    """Decorates a function, which gives the signature. Its body only allocates the result.

    The operator's arguments are `head`, and then the function's keywords in their order. It takes
    each named tuple as its fields, which may have its name as a prefix: `tuples` gives the class of
    each such argument. `prepare` completes a call's arguments in place.
    """

    def __init__(
        self, *head: str, prepare: Callable[[Named], Named] | None = None, **tuples: Any
    ) -> None:
        self._prepare = prepare
        self._head = head
        self._tuples = tuples

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters.values()
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        rest = [_in_schema(p) for p in keywords if p.name not in ("index_dtype", "out")]
        self._register(function.__name__, ", ".join([*self._head, *rest]))
        defaults = {p.name: ... if p.default is p.empty else p.default for p in parameters}
        binding, positional, prepare = self._binding, len(parameters) - len(keywords), self._prepare

        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            named = None if is_dynamo_compiling() else by_name(defaults, positional, args, kwargs)
            if named:
                result = binding(
                    prepare(named) if prepare else named, _CHECK if is_observed() else _EAGER
                )
                if result is not NotImplemented:
                    return result
            result = function(*args, **kwargs)  # This also refuses a call that does not fit.
            if not named:
                named = defaults | dict(zip(defaults, args, strict=False)) | kwargs
                _check_flags(function.__name__, named, defaults)
                named = prepare(named) if prepare else named
            self._operator(*self.to_operator(named | {"out": result}))
            return result

        # torch.compile counts recompilations by code object, and would add up those of all.
        call.__code__ = call.__code__.replace(co_name=function.__name__)
        return functools.wraps(function)(call)

    def to_operator(self, named: Named) -> list[Any]:
        """The operator's arguments for the function's."""
        flat = dict(self._defaults)
        for name, value in named.items():
            if name in self._tuples:
                flat |= _fields_of(value, self._prefixes[name])
            elif name in self._overridable and isinstance(value, Tensor):
                flat[f"{name}_tensor"] = value
            elif name != "num_valid" or value is not None:
                flat[name] = value
        return [flat[name] for name in self._defaults]

    def from_operator(self, flat: Named) -> Named:
        """The function's arguments for the operator's."""
        tensors = {name: flat[f"{name}_tensor"] for name in self._overridable}
        tuples = {
            name: _gather(kind, flat, self._prefixes[name]) for name, kind in self._tuples.items()
        }
        overrides = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        return flat | overrides | tuples | {"index_dtype": torch.int32}

    def record(self, *args: Any, **kwargs: Any) -> Callable[[], object]:
        """What runs the operator's CPU kernel on these arguments, whose memory must not move."""
        named = self._read(args, kwargs)
        launches: Callable[[], object] | None = self._binding(named, Mode.RECORD)
        return launches or functools.partial(self._binding, named, Mode.OPERATOR)

    def _read(self, args: tuple[Any, ...], kwargs: Named) -> Named:
        return self.from_operator(
            self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs
        )

    def _register(self, name: str, schema: str) -> None:
        OPERATIONS[name] = self
        _library.define(f"{name}({schema}) -> ()")
        self._name, self._binding = name, getattr(_native, name)
        self._operator = getattr(torch.ops.moegraph, name).default
        arguments = self._operator._schema.arguments
        self._defaults: Named = {
            each.name: each.default_value
            if each.has_default_value() or "Tensor" in str(each.type)
            else 0
            for each in arguments
        }
        self._written = [each.is_write for each in arguments]
        self._overridable = [each for each in self._defaults if f"{each}_tensor" in self._defaults]
        self._prefixes = {
            each: f"{each}_" if f" {each}_" in schema else "" for each in self._tuples
        }
        for device in ("CPU", "CUDA"):
            _library.impl(name, self._run, device)
        _library.impl(name, self._run_autograd, "Autograd", with_keyset=True)
        for key in ("Negative", "Conjugate"):  # the binding sees to these
            _library.impl(name, torch.library.fallthrough_kernel, key)
        torch.library.register_fake(self._operator, self._run_fake, lib=_library)

    def _run(self, *args: Any) -> None:
        self._binding(self._read(args, {}), Mode.OPERATOR)

    def _run_autograd(self, keys: torch.DispatchKeySet, *args: Any) -> None:
        """A wrapper's gradient and version are gone by the time that the kernel is reached."""
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            self._binding(self._read(args, {}), _CHECK)
        with torch._C._AutoDispatchBelowAutograd():
            self._operator.redispatch(keys & torch._C._after_autograd_keyset, *args)
        increment_version([each for each in compress(args, self._written) if each is not None])

    def _run_fake(self, *args: Any) -> None:
        """torch also sends a call here if any one of its tensors is on the meta device."""
        self._binding(self._read(args, {}), _CHECK)
        for name, value in zip(self._defaults, args, strict=False):
            if isinstance(value, Tensor) and value.device != args[0].device:
                raise ValueError(
                    f"moegraph.{self._name}: {name.removesuffix('_tensor')} is on {value.device}; "
                    f"expected {args[0].device}"
                )


def is_observed() -> bool:
    """Whether something would miss a call that goes around torch's dispatcher."""
    return (
        _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _profiler_enabled()
    )


def _check_flags(operation: str, named: Named, defaults: Named) -> None:
    """In compiled code the binding comes after the dispatcher, which takes None for False."""
    for name, value in named.items():
        if isinstance(value, bool) != isinstance(defaults[name], bool):
            expected = "no bool" if isinstance(value, bool) else "True or False"
            raise TypeError(f"moegraph.{operation}: {name} is {value}; expected {expected}")


def _in_schema(keyword: inspect.Parameter) -> str:
    kind = Literal if get_origin(keyword.annotation) is Literal else keyword.annotation
    form = _IN_SCHEMA.get(keyword.name) or _IN_SCHEMA[kind]
    if isinstance(keyword.default, float) and not math.isfinite(keyword.default):
        raise TypeError(f"{keyword.name}: a schema has no infinite default; use `float | None`")
    return form.format(name=keyword.name, default=keyword.default)


def _fields_of(value: Any, prefix: str = "") -> Named:
    if type(value) is tuple:  # route's pair
        return _fields_of(value[0]) | _fields_of(value[1])
    return {} if value is None else {prefix + name: getattr(value, name) for name in value._fields}


def _gather(kind: Any, flat: Named, prefix: str = "") -> Any:
    if isinstance(kind, tuple):
        return tuple(_gather(each, flat) for each in kind)
    fields = [flat.get(prefix + name) for name in kind._fields]
    return None if all(field is None for field in fields) else kind(*fields)
