"""Tells transformers' and torch's own code from code that has been put in its place.

Graphs skip some of a model's code, and run the rest once, on the tokens of all requests as one
sequence. Both are known to be right for the libraries' own code only. A patch may be older than
this process's import of moegraph, so a function is judged by the file that it comes from.
"""

import dis
import inspect
import logging
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moegraph.capture.tracing.reading.objects import in_cell
from moegraph.engines.transformers.assignments import assigned_by
from moegraph.engines.transformers.hub_kernels import kernel_of

_LIBRARIES = {"transformers", "torch", "moegraph", "peft"}
_LIBRARIES |= {"accelerate", "huggingface_hub", "kernels", "numpy"}  # which transformers calls
_LIBRARIES |= sys.stdlib_module_names - {"unittest"}  # which is the home of mocks
# The code that does a model's arithmetic. What any other code calls is not followed.
_FOLLOWED = (
    "peft.tuners.lora.layer",
    "peft.tuners.tuners_utils",
    "peft.utils.other",
    "transformers.models.",
    "transformers.activations",
    "transformers.generation.utils",
    "transformers.integrations.moe",
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
    "transformers.modeling_rope_utils",
    "torch.nn.modules.activation",
    "torch.nn.modules.dropout",
    "torch.nn.modules.linear",
    "torch.nn.modules.normalization",
    "torch.nn.modules.sparse",
)
_CALL = ("__call__", "_wrapped_call_impl", "_call_impl", "forward")
# A name such as `to` or `float` means a tensor's method, not the module's.
_UNUSED = set(dir(nn.Module)) - set(_CALL)
# These serve training only, or run in a break, where any function is welcome.
_UNUSED |= {"loss_function", "load_balancing_loss_func", "_gradient_checkpointing_func"}
_UNUSED |= {"eager_attention_forward"}


def _is_library(name: object) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _parts(value: object) -> Iterator[Any]:
    """`value`, and the callables that it wraps or closes over."""
    pending, seen = [value], set()
    while pending:
        if id(part := pending.pop()) in seen:
            continue
        seen.add(id(part))
        yield part
        inner: list[object] = []
        if isinstance(part, MethodType | staticmethod | classmethod):
            inner = [part.__func__]
        elif isinstance(part, property):
            inner = [part.fget]
        elif isinstance(part, partial):
            inner = [part.func, *part.args, *part.keywords.values()]
        elif isinstance(part, nn.Module) and hasattr(part, "kernel_layer_name"):
            inner = [type(part).forward]  # a function that can get a kernel from the hub
        elif isinstance(part, FunctionType):
            inner = list(map(in_cell, part.__closure__ or ()))
        pending += filter(callable, inner)


def is_own(value: object) -> bool:
    """Whether `value` is data, or a callable that consists of the libraries' code alone."""
    return all(map(_is_own_part, _parts(value)))


def _is_own_part(part: object) -> bool:
    if isinstance(part, FunctionType):  # `functools.wraps` copies a name, but neither of these.
        home, file = part.__globals__, part.__code__.co_filename
        is_from_there = file == home.get("__file__") or file.startswith("<frozen ")
        return is_from_there and _is_library(home.get("__name__"))
    kind = part if isinstance(part, type) else type(part)
    return not callable(part) or _is_library(kind.__module__)


def is_unpatched(instance: object) -> bool:
    """Whether an object's class and all its methods are transformers' own, or ours."""
    classes = type(instance).__mro__[:-1]
    tables = [getattr(instance, "__dict__", {}), *map(vars, classes)]
    return type(instance).__module__.startswith(("transformers.", "moegraph.")) and all(
        is_own(value)
        for table in tables
        for name, value in table.items()
        if name == "__call__" or not name.startswith("__")
    )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # perhaps for `getattr`
            yield constant


@cache
def _chained_names(code: CodeType) -> set[tuple[str, str]]:
    """The `a` and `b` of each `x.a.b` in it."""
    return {
        (first.argval, second.argval)
        for first, second in pairwise(dis.get_instructions(code))
        if first.opname == "LOAD_ATTR" and second.opname in ("LOAD_ATTR", "LOAD_METHOD")
    }


class Code:
    """What some functions can reach through the names in them."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.lookups: list[tuple[Any, str]] = []  # each an owner and an attribute
        self.replaced: list[str] = []  # the names of what is not the libraries' own
        self.replaced_in_torch: list[str] = []  # those among them that are torch's functions
        self.users_names: set[str] = set()  # those in the replaced functions
        self.assigned_by_users: set[str] = set()  # the attributes that those functions set
        self.functions: set[FunctionType] = set()

    def attributes_of(self, name: str) -> set[str]:
        """Those that the functions take from an attribute `name`, such as a child's methods."""
        pairs = (pair for each in self.functions for pair in _chained_names(each.__code__))
        return {second for first, second in pairs if first == name}

    def note_names(self, value: object) -> None:
        """Those in a user's function, or in the call of a user's object."""
        for part in (*_parts(value), type(value).__call__):
            if isinstance(part, FunctionType):
                self.users_names.update(_names_in(part.__code__))
                self.assigned_by_users.update(assigned_by(part))

    def follow(self, value: object, label: str) -> None:
        if not is_own(value):
            self.replaced.append(label)
            self.note_names(value)
            return
        for function in (part for part in _parts(value) if isinstance(part, FunctionType)):
            home = function.__globals__["__name__"]
            if home.startswith(_FOLLOWED) and function not in self.functions:
                self.functions.add(function)
                names = set(_names_in(function.__code__)) - _UNUSED
                self.names |= names
                self._follow_globals(sys.modules[home], names, set())
                self.follow_attributes(Tensor, names, "Tensor")

    def follow_attributes(self, owner: object, names: Iterable[str], label: str) -> None:
        """Follows those of `names` that are functions of `owner`."""
        for name in sorted({*dir(owner)}.intersection(names)):
            if callable(value := inspect.getattr_static(owner, name, None)):
                self.lookups.append((owner, name))
                self._follow_from(owner, value, f"{label}.{name}")

    def follow_methods(self, kind: type, names: Iterable[str]) -> None:
        """Follows these methods, and those of the same class that they name."""
        self.names.update(names)
        done = set(_UNUSED)
        while pending := sorted(self.names - done):
            done.update(pending)
            for name in pending:
                for owner in kind.__mro__:  # An override may call the one that it overrides.
                    if name in vars(owner):
                        self.lookups.append((kind, name))
                        self._follow_entry(owner, name)

    def _follow_globals(self, home: ModuleType, names: set[str], seen: set[ModuleType]) -> None:
        seen.add(home)
        for name in sorted(names & vars(home).keys()):
            value = vars(home)[name]
            if name.startswith("__") or isinstance(value, logging.Logger):
                continue
            self.lookups.append((home, name))
            if callable(value):
                self._follow_entry(home, name)
            elif name == "ALL_ATTENTION_FUNCTIONS" and value is not ALL_ATTENTION_FUNCTIONS:
                self.replaced.append(name)  # Our breaks would ask transformers' own.
            elif not isinstance(value, ModuleType):
                self.follow_attributes(value, names, name)
            elif value not in seen and value.__name__.startswith(("torch", "transformers")):
                self._follow_globals(value, names, seen)

    def _follow_entry(self, owner: Any, name: str) -> None:
        value, label = vars(owner)[name], f"{owner.__name__.rpartition('.')[2]}.{name}"
        if callable(value) or isinstance(value, classmethod | property):
            self.lookups.append((owner, name))
            # Graphs make a model's masks themselves, so they would also miss a swap of two makers.
            is_other_mask = name.endswith("_mask") and getattr(value, "__name__", name) != name
            if isinstance(value, partial) or is_other_mask:
                self.replaced.append(label)
            else:
                self._follow_from(owner, value, label)

    def _follow_from(self, owner: object, value: object, label: str) -> None:
        is_torch = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "torch"
        if (is_torch or owner is Tensor) and not is_own(value):
            self.replaced_in_torch.append(label)
        self.follow(value, label)


def restates_method(module: nn.Module, name: str) -> bool:
    """Whether an attribute of the instance is just its class's method, as an undone patch is."""
    value, method = vars(module)[name], inspect.getattr_static(type(module), name, None)
    return isinstance(value, MethodType) and value.__self__ is module and value.__func__ is method


class ModelCode:
    """The `Code` behind each module of a model."""

    def __init__(self, model: nn.Module, methods: Iterable[str] = ()) -> None:
        """`methods` are those of `model` that count besides its `forward`."""
        self._codes: dict[nn.Module, Code] = {}
        self._shared: dict[tuple[type, Code | None, object], Code] = {}
        self._add(model, None, methods)

    def __getitem__(self, module: nn.Module) -> Code:
        return self._codes[module]

    def replaced(self, module: nn.Module) -> list[str]:
        """What a call of `module` reaches that is not its own, short of its children."""
        code = self._codes[module]
        found = list(code.replaced)
        for name in sorted(code.names & vars(module).keys()):
            if not callable(value := vars(module)[name]) or restates_method(module, name):
                continue
            overrides = callable(getattr(type(module), name, None))
            if (overrides or not is_own(value)) and not (name == "forward" and kernel_of(module)):
                found.append(name)
        return found

    def _add(self, module: nn.Module, parent: Code | None, methods: Iterable[str] = ()) -> None:
        config = vars(module).get("config") if hasattr(module, "has_gate") else None
        experts = getattr(config, "_experts_implementation", None)
        if (key := (type(module), parent, experts)) not in self._shared:
            self._shared[key] = code = Code()
            if config:
                code.follow_attributes(ALL_EXPERTS_FUNCTIONS, ["get_interface"], "experts registry")
            if experts in ALL_EXPERTS_FUNCTIONS:
                code.follow(ALL_EXPERTS_FUNCTIONS[experts], f"experts function {experts!r}")
            # A parent may call any method of a child.
            called = [name for name in parent.names if hasattr(module, name)] if parent else []
            code.follow_methods(type(module), (*_CALL, *methods, *called))
        self._codes[module] = self._shared[key]
        for child in module.children():
            self._add(child, self._shared[key])
