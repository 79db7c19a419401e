"""Evaluates the expressions of a line, without running any of the step's own code."""

import types
from typing import Any

import torch

from moegraph.capture.tracing.reading import facts
from moegraph.capture.tracing.reading.bytecode import LOOKUP_METHODS, Constant, Path, Step, Use
from moegraph.capture.tracing.reading.notes import WRITERS, Notes
from moegraph.capture.tracing.reading.objects import Node
from moegraph.capture.tracing.reading.values import (
    UNKNOWN,
    containers_behind,
    has_state,
    imported,
    is_array,
    is_container,
    is_generator,
    is_key,
    is_mutable,
    item_of,
    layout_of,
    length_of,
    target_of,
)
from moegraph.capture.tracing.state import ABSENT, CONTAINERS

_TENSOR_FLAGS = ("requires_grad", "_version")
_REMOVERS = {"discard", "pop", "popleft", "popitem", "remove"}
_MUTATORS = WRITERS | _REMOVERS | {"reverse", "rotate", "sort"}


class Expressions:
    def __init__(self, notes: Notes) -> None:
        self.locals: Any = None  # of the line at hand
        self._notes = notes

    def read(self, path: Path) -> Any:
        """Notes what the expression depends on. Gives its value, or `UNKNOWN`."""
        last_use = path.use if not path.steps else Use.IDENTITY
        if path.operands:
            self._loosen(path.steps)
        value, name, lasting = self._root(path, last_use)
        for at, step in enumerate(path.steps):
            value = self._look_through(value, name, lasting, id(path))
            if not has_state(value) and not _is_note_on_tensor(value, step):
                self._note_flag(value, step, name)
                self._notes.use(value, name, lasting, id(path))
                keys = [self._value_of(each.key) for each in path.steps[at:]]
                if value is UNKNOWN:
                    self._loosen(path.steps[at:])
                return layout_of(value, keys)
            node = self._notes.objects.node(value, name, lasting)
            node.is_named = True
            use = path.use if at == len(path.steps) - 1 else Use.IDENTITY
            key = self._value_of(step.key)
            value, name = self._step(node, step.kind, key, use, id(path))
            lasting = node.is_lasting and not (is_key(key) and key in node.stored)
            if value is UNKNOWN or type(value) is property:
                self._loosen(path.steps[at + 1 :])
                if step.kind != "attribute" and path.steps[at + 1 :]:  # it may be any of the items
                    self._notes.spread(node, self._notes.frames[-1])
                return UNKNOWN
        value = self._look_through(value, name, lasting, id(path))
        if path.use is Use.LENGTH and isinstance(value, CONTAINERS):
            self._notes.note(self._notes.objects.node(value, name, lasting), name, facts.length)
        elif path.use is Use.TRUTH and type(value) in CONTAINERS and value:
            self._notes.note(self._notes.objects.node(value, name, lasting), name, facts.truth)
        elif path.use in (Use.WHOLE, Use.LENGTH, Use.TRUTH):
            self._notes.use(value, name, lasting, id(path))
        elif path.use in (Use.IDENTITY, Use.UPDATE):
            met = self._notes.meet(value, name, lasting)
            if met and path.use is Use.UPDATE and is_mutable(value):
                self._notes.effects.on_mutation(met)
        return value

    def _look_through(self, value: Any, name: str, lasting: bool, site: int) -> Any:
        for container in containers_behind(value):
            self._notes.use(container, name, lasting, site)
        return target_of(value)

    def _note_flag(self, value: Any, step: Step, name: str) -> None:
        key = step.key.value if isinstance(step.key, Constant) else None
        if isinstance(value, torch.Tensor) and key in _TENSOR_FLAGS:
            node = self._notes.objects.node(value, name)
            self._notes.note(node, f"{name}.{key}", facts.computed, key)

    def _value_of(self, expression: Constant | Path) -> Any:
        return expression.value if isinstance(expression, Constant) else self.read(expression)

    def _root(self, path: Path, use: Use) -> tuple[Any, str, bool]:
        name = path.root
        if path.operands:
            values = tuple(map(self._value_of, path.operands))
            value = length_of(values[0]) if path.scope == "len" else values
            return (value if is_key(value) else UNKNOWN), name, False
        if path.scope == "module":
            return imported(name, self._notes.frame.f_globals), name, True
        if path.scope == "global":
            table = self._notes.objects.node(self._notes.frame.f_globals, "", True)
            value = table.value.get(name, ABSENT)
            self._notes.rely(table, facts.item, name, value, use, name)
            return value, name, name not in table.stored
        value = self.locals.get(name, ABSENT)
        lasting = False
        if path.scope == "cell" and name in self._notes.frame.f_code.co_freevars:
            for cell in self._notes.objects.cells(name, value, use is Use.STORE):
                self._notes.rely(cell, facts.member, "cell_contents", value, use, name)
                lasting |= cell.is_lasting and not cell.stored
        return value, name, lasting

    def _step(self, node: Node, kind: str, key: Any, use: Use, site: int) -> tuple[Any, str]:
        owner = node.value
        if is_generator(owner):
            self._notes.effects.on_draw(owner, self._notes.source("").line)
        if kind in LOOKUP_METHODS and not isinstance(owner, dict):
            self._step(node, "attribute", kind, Use.IDENTITY, site)
            return UNKNOWN, node.name
        if kind == "setdefault":
            self._notes.effects.on_mutation(node)
        if kind == "attribute" and type(key) is str:
            name = f"{node.name}.{key}"
            value = self._notes.attribute(node, key, use)
            if isinstance(value, types.MethodDescriptorType | types.GetSetDescriptorType):
                if key in _MUTATORS and isinstance(owner, CONTAINERS):
                    self._notes.effects.on_mutation(node)
                if key not in WRITERS:
                    self._notes.use(owner, node.name, node.is_lasting, site)
                return UNKNOWN, name
            if value is ABSENT and isinstance(owner, dict):  # as with `__getattr__ = dict.get`
                self._notes.use(owner, node.name, node.is_lasting, site)
            if type(owner).__module__.startswith("torch.backends") and not callable(value):
                self._notes.note(node, name, facts.computed, key)
            return (UNKNOWN if value is ABSENT else value), name
        if is_array(owner) and use in (Use.STORE, Use.UPDATE):
            self._notes.effects.on_mutation(node)
        elif is_array(owner) and kind == "item" and is_key(key):
            name = f"{node.name}[{key!r}]"
            self._notes.note(node, name, facts.element, key)
            return UNKNOWN, name
        if kind == "attribute":
            self._notes.frames[-1].reads_any_attribute = True
        elif is_key(key) and is_container(owner):
            name = f"{node.name}[{key!r}]"
            if kind == "contains" and isinstance(owner, dict | set):
                self._notes.note(node, name, facts.presence, key)
                return UNKNOWN, name
            if kind != "contains" and (value := item_of(owner, key)) is not UNKNOWN:
                if not isinstance(owner, tuple):
                    self._notes.rely(node, facts.item, key, value, use, name)
                return (UNKNOWN if value is ABSENT else value), name
        if use in (Use.STORE, Use.UPDATE) and isinstance(owner, CONTAINERS):
            self._notes.effects.on_mutation(node)
        if use is not Use.STORE:
            self._notes.use(owner, node.name, node.is_lasting, site)
        return UNKNOWN, node.name

    def _loosen(self, steps: tuple[Step, ...]) -> None:
        current = self._notes.frames[-1]
        for kind, key in steps:
            if isinstance(key, Path):
                self.read(key)
            if kind == "attribute" and isinstance(key, Constant):
                current.loose = current.loose | {key.value}
            elif kind == "attribute":
                current.reads_any_attribute = True


def _is_note_on_tensor(value: Any, step: Step) -> bool:
    """Engines hang settings on their weights."""
    if not (isinstance(value, torch.Tensor) and step.kind == "attribute"):
        return False
    return isinstance(step.key, Constant) and not hasattr(type(value), str(step.key.value))
