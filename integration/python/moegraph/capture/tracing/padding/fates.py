"""What a function does with the sizes that it reads of tensors, from its bytecode.

One walk over the instructions, which ignores jumps. What it cannot follow counts as handed on.
"""

import dis
import enum
import functools
from types import CodeType
from typing import Any, NamedTuple

from moegraph.capture.tracing.reading.bytecode import (
    NO_EFFECT,
    instructions_of,
    is_subscript,
    line_of,
)

QUERIES = {"len", "shape", "size", "numel", "nelement", "nbytes", "stride"}
_LOGGERS = {"append", "print", "debug", "info", "warning"}
_CONVERSIONS = {"tuple", "list", "int", "float", "str", "Size"}
_SHAPERS = {"view", "reshape", "expand", "repeat", "unflatten", "narrow", "arange", "rand", "randn"}
_SHAPERS |= {new + name for new in ("", "new_") for name in ("empty", "zeros", "ones")}
_CONSUMERS = {"range", "div", "div_", "mul", "mul_", "sqrt", "log"}


class Fate(enum.IntEnum):
    """From harmless to harmful, if the size is that of padded rows."""

    LOGGED = 0
    SHAPES = 1  # a tensor, or decides a branch
    HANDED_ON = 2
    COMPUTED_WITH = 3


class Size(NamedTuple):
    """An expression such as `x.shape[0]`."""

    line: int
    query: str
    subject: str  # the tensor's variable, if it is one
    dim: int | None  # None for all


class _Value(NamedTuple):
    """On the interpreter's stack."""

    name: str = ""  # of the variable or attribute
    subject: str = ""  # of which it is an attribute
    constant: Any = None
    sizes: frozenset[Size] = frozenset()  # that have gone into it


@functools.lru_cache(maxsize=4096)
def fates_in(code: CodeType) -> dict[Size, Fate]:
    return _Walk(code).fates


class _Walk:
    def __init__(self, code: CodeType) -> None:
        self.fates: dict[Size, Fate] = {}
        self._stack: list[_Value] = []
        self._variables: dict[str, frozenset[Size]] = {}
        self._shared = set(code.co_cellvars)  # with the functions within, which are not walked
        for _ in range(2):  # a loop may use a variable above the line that sets it
            for instruction in instructions_of(code):
                if instruction.is_jump_target:
                    self._end(Fate.HANDED_ON, self._pop(len(self._stack)))
                if instruction.opname not in NO_EFFECT:
                    self._step(instruction)

    def _step(self, instruction: dis.Instruction) -> None:
        name, value, line = instruction.opname, instruction.argval, line_of(instruction)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            (owner,) = self._pop(1)
            self._end(Fate.HANDED_ON, [owner])
            sizes = [Size(line, value, owner.name, None)] if value in ("shape", "nbytes") else []
            self._stack.append(_Value(value, owner.name, sizes=frozenset(sizes)))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._stack.append(_Value(constant=value))
        elif name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            self._stack.append(_Value(value, sizes=self._variables.get(value, frozenset())))
        elif name in ("STORE_FAST", "STORE_DEREF"):
            (stored,) = self._pop(1)
            self._variables[value] = self._variables.get(value, frozenset()) | stored.sizes
            self._end(Fate.HANDED_ON if value in self._shared else Fate.LOGGED, [stored])
        elif name in ("CALL", "CALL_KW"):
            callee, *arguments = self._pop(1 + value + (name == "CALL_KW"))
            self._stack.append(self._call(callee, arguments, line))
        elif is_subscript(instruction) or name == "BINARY_SLICE":
            self._stack.append(self._subscript(*self._pop(2 + (name == "BINARY_SLICE"))))
        elif name == "UNPACK_SEQUENCE":
            (whole,) = self._pop(1)
            self._stack += [self._subscript(whole, _Value(constant=n)) for n in range(value)][::-1]
        elif name in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "BUILD_STRING"):
            self._stack.append(self._joined(self._pop(value)))
        elif name == "BINARY_OP":
            self._stack.append(self._compute(instruction.argrepr, *self._pop(2)))
        elif name in ("COMPARE_OP", "FORMAT_VALUE", "FORMAT_SIMPLE"):
            is_text = name != "COMPARE_OP"
            operands = self._pop(1 if is_text else 2)
            self._end(Fate.LOGGED if is_text else Fate.SHAPES, operands)
            self._stack.append(self._joined(operands if is_text else []))
        else:
            # A write to `state[:n]`, or the count from the end, as in `table[-n:]`.
            is_used = name in ("STORE_SUBSCR", "STORE_SLICE", "COPY", "UNARY_NEGATIVE")
            self._end(Fate.COMPUTED_WITH if is_used else Fate.HANDED_ON, self._stack[-1:])
            self._end(Fate.HANDED_ON, self._pop(len(self._stack)))

    def _call(self, callee: _Value, arguments: list[_Value], line: int) -> _Value:
        first = arguments[0] if arguments else _Value()
        if callee.name == "len":
            self._end(Fate.LOGGED, arguments)
            return _Value(sizes=frozenset([Size(line, "len", first.name, 0)]))
        if callee.name in QUERIES:
            dim = first.constant if callee.name == "size" and type(first.constant) is int else None
            return _Value(sizes=frozenset([Size(line, callee.name, callee.subject, dim)]))
        if callee.name in _CONVERSIONS:
            return self._joined(arguments)
        fates = (_LOGGERS, Fate.LOGGED), (_SHAPERS, Fate.SHAPES), (_CONSUMERS, Fate.COMPUTED_WITH)
        self._end(
            next((f for names, f in fates if callee.name in names), Fate.HANDED_ON), arguments
        )
        return _Value()

    def _subscript(self, whole: _Value, *keys: _Value) -> _Value:
        self._end(Fate.SHAPES, list(keys))
        is_shape = all(size.dim is None and size.query != "numel" for size in whole.sizes)
        if not is_shape or type(index := keys[0].constant) is not int or len(keys) > 1:
            return _Value(sizes=whole.sizes)
        return _Value(sizes=frozenset(size._replace(dim=index) for size in whole.sizes))

    def _compute(self, symbol: str, left: _Value, right: _Value) -> _Value:
        result = self._joined([left, right])
        subjects = {size.subject for size in result.sizes} - {""}
        if symbol in ("/", "/=", "**") or subjects & {left.name, right.name}:
            self._end(Fate.COMPUTED_WITH, [result])
        else:  # the other may be a tensor
            self._end(Fate.SHAPES, [result])
        return result

    @staticmethod
    def _joined(values: list[_Value]) -> _Value:
        return _Value(sizes=frozenset().union(*(value.sizes for value in values)))

    def _pop(self, count: int) -> list[_Value]:
        taken = [self._stack.pop() if self._stack else _Value() for _ in range(count)]
        return taken[::-1]

    def _end(self, fate: Fate, values: list[_Value]) -> None:
        for size in self._joined(values).sizes:
            self.fates[size] = max(fate, self.fates.get(size, fate))
