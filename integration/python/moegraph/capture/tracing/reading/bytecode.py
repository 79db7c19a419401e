"""What each line of a function reads, from its bytecode. Source is not always at hand.

It follows the top of the interpreter's stack for as long as that holds variables, their attributes
and their items. Any instruction that it does not know counts as a use of all that is there, so a
new Python makes it less precise, and not wrong.
"""

import dis
import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple


class Use(enum.Enum):
    WHOLE = enum.auto()  # anything may be done with the value, so a container's contents count
    IDENTITY = enum.auto()  # it is only handed on
    IS_NONE = enum.auto()
    LENGTH = enum.auto()
    TRUTH = enum.auto()
    STORE = enum.auto()
    UPDATE = enum.auto()  # as by +=


class Constant(NamedTuple):
    value: Any


class Step(NamedTuple):
    kind: str  # "attribute", "item", "contains", or one of `LOOKUP_METHODS`
    key: "Constant | Path"


class Path(NamedTuple):
    """An expression such as `self.layers[i].scale`."""

    scope: str  # "local", "cell", "global" or "module"; or "len" or "tuple", of the `operands`
    root: str
    steps: tuple[Step, ...]
    line: int
    offset: int  # of the instruction that loads its root
    use: Use = Use.WHOLE
    operands: tuple["Constant | Path", ...] = ()

    def then(self, kind: str, key: "Constant | Path") -> "Path":
        return self._replace(steps=(*self.steps, Step(kind, key)))


@dataclass
class Summary:
    paths: dict[int, list[Path]] = field(default_factory=lambda: defaultdict(list))  # by line
    rebinding_lines: set[int] = field(default_factory=set)  # they read a variable that they set
    branching_lines: set[int] = field(default_factory=set)
    mutating_lines: set[int] = field(default_factory=set)  # by `del`, `setattr` and the like
    idle_lines: set[int] = field(default_factory=set)  # they drop the result of their last call
    # Attributes of what is no path, as in `settings().scale`. With `getattr` it may be any.
    loose_attributes: set[str] = field(default_factory=set)
    reads_any_attribute: bool = False


LOOKUP_METHODS = ("get", "setdefault")
NO_EFFECT = {"PRECALL", "KW_NAMES", "PUSH_NULL", "NOP", "EXTENDED_ARG", "RESUME", "NOT_TAKEN"}
_SCOPES = {"DEREF": "cell", "CLASSDEREF": "cell", "GLOBAL": "global", "NAME": "global"}
_IDENTITY_TESTS = {"isinstance", "id", "callable"}
_CHANGERS = {"setattr", "delattr", "__setattr__", "heappush", "heappop", "insort", "shuffle"}


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """With the pairs that Python 3.13 fuses, such as STORE_FAST_LOAD_FAST, taken apart."""
    for instruction in dis.get_instructions(code):
        halves = re.findall("(?:LOAD|STORE)_FAST", instruction.opname)
        if len(halves) < 2:
            yield instruction
            continue
        first, second = instruction.argval
        not_a_target: dict[str, Any] = {"label": None}
        yield instruction._replace(opname=halves[0], argval=first)
        yield instruction._replace(opname=halves[1], argval=second, **not_a_target)


def line_of(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def is_subscript(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]")


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it or the functions within it mention."""
    inner = (item for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*map(names_in, inner))


@functools.lru_cache(maxsize=4096)
def summary_of(code: CodeType) -> Summary:
    return _Reader(code).summary


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.summary = Summary()
        self._stack: list[Constant | Path] = []
        self._stored: set[tuple[int, str]] = set()
        self._updates = False  # the top was just copied, as `a.b += c` and `a[b] += c` begin
        self._offset = 0
        self._module = ""  # that was last imported
        for instruction in instructions_of(code):
            self._offset = instruction.offset
            self._note(instruction)
            if instruction.is_jump_target:
                self._flush()
            if instruction.opname not in NO_EFFECT and not self._follow(instruction):
                self._flush()
        self._flush()

    def _note(self, instruction: dis.Instruction) -> None:
        """What holds whatever is on the stack."""
        name, value, line = instruction.opname, instruction.argval, line_of(instruction)
        if name in ("DELETE_ATTR", "DELETE_SUBSCR") or (
            name.startswith("LOAD") and type(value) is str and value in _CHANGERS
        ):
            self.summary.mutating_lines.add(line)
        elif name == "POP_TOP":
            self.summary.idle_lines.add(line)
        elif name == "MATCH_CLASS":
            self.summary.reads_any_attribute = True
        elif name == "IMPORT_NAME":
            level: Any = self._stack[-2][0] if len(self._stack) > 1 else 0
            self._module = "." * level + value
        elif name == "IMPORT_FROM":
            module = Path("module", self._module, (), line, self._offset)
            self._emit(module.then("attribute", Constant(value)), Use.IDENTITY)

    def _follow(self, instruction: dis.Instruction) -> bool:
        """False if the stack's top is then unknown."""
        name, value, line = instruction.opname, instruction.argval, line_of(instruction)
        verb, _, what = name.partition("_")
        stack = self._stack
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Constant(value))
            return not self._updates
        if verb == "LOAD" and (what in _SCOPES or what.startswith("FAST")):
            self._load(_SCOPES.get(what, "local"), value, line)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            if not self._is_path(-1):
                self.summary.loose_attributes.add(value)
                return False
            return self._extend("attribute", Constant(value))
        elif is_subscript(instruction) and self._is_path(-2):
            return self._extend("item", stack.pop())
        elif name == "CALL":
            return self._call(instruction.arg or 0)
        elif name == "BUILD_TUPLE" and 0 < value <= len(stack) and not self._updates:
            stack[-value:] = [self._computed("tuple", stack[-value:], line)]
        elif name == "COPY" and value <= 2 and self._is_path(-value):
            self._updates = True
        elif verb == "STORE":
            return self._store(what, value, line)
        else:
            self._use(instruction)
            return False
        return True

    def _load(self, scope: str, root: str, line: int) -> None:
        if self._updates:
            self._flush()
        self._stack.append(Path(scope, root, (), line, self._offset))
        if (line, root) in self._stored:
            self.summary.rebinding_lines.add(line)

    def _extend(self, kind: str, key: Constant | Path) -> bool:
        path = self._pop_path().then(kind, key)
        if self._updates:
            self._emit(path, Use.UPDATE)
            return False
        self._stack.append(path)
        return True

    def _call(self, count: int) -> bool:
        if not (count and self._is_path(-count - 1)):
            return False
        callee, first, *rest = self._stack[-count - 1 :]
        assert isinstance(callee, Path)
        builtin = callee.root if callee.scope == "global" and not callee.steps else None
        kind, key = callee.steps[-1] if callee.steps else ("", None)
        if kind == "attribute" and isinstance(key, Constant) and key.value in LOOKUP_METHODS:
            path, others = callee._replace(steps=callee.steps[:-1]).then(key.value, first), rest
        elif not isinstance(first, Path):
            return False
        elif builtin in ("getattr", "hasattr") and rest:
            path, others = first.then("attribute", rest[0]), rest[1:]
        elif builtin == "len":
            path, others = self._computed("len", [first._replace(use=Use.LENGTH)], first.line), rest
        else:
            if builtin in _IDENTITY_TESTS:
                self._emit(self._stack.pop(-count), Use.IDENTITY)
            return False
        del self._stack[-count - 1 :]
        for other in others:
            self._emit(other, Use.WHOLE)
        self._stack.append(path)
        return True

    def _computed(self, scope: str, operands: list[Constant | Path], line: int) -> Path:
        """For keys such as `(len(x), x.device)`. With operands on other lines, it is not known."""
        for at, each in enumerate(operands):
            if isinstance(each, Path) and each.line != line:
                self._emit(each, each.use)
                operands[at] = Constant(...)
        return Path(scope, scope, (), line, self._offset, operands=tuple(operands))

    def _store(self, what: str, value: Any, line: int) -> bool:
        if what == "ATTR" and self._is_path(-1):
            self._emit(self._pop_path().then("attribute", Constant(value)), Use.STORE)
        elif what == "SUBSCR" and self._is_path(-2):
            key = self._stack.pop()
            self._emit(self._pop_path().then("item", key), Use.STORE)
        elif what in _SCOPES or what.startswith("FAST"):
            self._stored.add((line, value))
            if what in _SCOPES:
                self._emit(Path(_SCOPES[what], value, (), line, self._offset), Use.STORE)
            if self._stack and not self._updates:
                self._emit(self._stack.pop(), Use.IDENTITY)
            self._flush()
            return True
        return False

    def _use(self, instruction: dis.Instruction) -> None:
        name, stack = instruction.opname, self._stack
        if ("JUMP" in name and "IF" in name) or name == "FOR_ITER":
            self.summary.branching_lines.add(line_of(instruction))
        if not stack or self._updates:
            return
        if name.endswith("_NONE"):
            self._emit(stack.pop(), Use.IS_NONE)
        elif name == "IS_OP" and stack[-1] == Constant(None) and self._is_path(-2):
            self._emit(stack.pop(-2), Use.IS_NONE)
        elif name.startswith("POP_JUMP") or name in ("UNARY_NOT", "TO_BOOL"):
            self._emit(stack.pop(), Use.TRUTH)
        elif name in ("RETURN_VALUE", "IS_OP"):
            self._emit(stack.pop(), Use.IDENTITY)
        elif name == "CONTAINS_OP" and self._is_path(-1) and len(stack) > 1:
            self._emit(self._pop_path().then("contains", stack.pop()), Use.IDENTITY)
        elif name == "BINARY_OP" and instruction.argrepr.endswith("=") and self._is_path(-2):
            self._emit(stack.pop(-2), Use.UPDATE)

    def _is_path(self, at: int) -> bool:
        return len(self._stack) >= -at and isinstance(self._stack[at], Path)

    def _pop_path(self) -> Path:
        path = self._stack.pop()
        assert isinstance(path, Path)
        return path

    def _emit(self, item: Constant | Path, use: Use) -> None:
        if isinstance(item, Path):
            self.summary.paths[item.line].append(item._replace(use=use))
            if item.scope == "global" and item.root in ("getattr", "hasattr", "vars"):
                self.summary.reads_any_attribute = True

    def _flush(self) -> None:
        for item in self._stack:
            self._emit(item, Use.WHOLE)
        self._stack.clear()
        self._updates = False
