"""Notices when a model is no longer the one that was examined and copied."""

from collections.abc import Container, Hashable
from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moegraph.capture.tracing.state import State
from moegraph.engines.transformers import lora
from moegraph.engines.transformers.attention.base import attention_code
from moegraph.engines.transformers.edits import has_hooks, hooks_of, is_training
from moegraph.engines.transformers.hub_kernels import FUNCTIONS, with_functions
from moegraph.engines.transformers.models.registry import is_plain_attention
from moegraph.engines.transformers.module_copy import HOOKS, NOT_COPIED
from moegraph.engines.transformers.placement import Placement
from moegraph.engines.transformers.provenance import Code, ModelCode
from moegraph.engines.transformers.unsupported import global_obstacles, model_obstacles

_GENERATION = [name for name in vars(GenerationMixin) if not name.startswith("__")]
# What matters to any module, whether or not its code names it.
_ALWAYS_READ = {*vars(nn.Module()), *NOT_COPIED, FUNCTIONS}
# What `generate` writes on a model or reads in each call anyway, and what `enable` sets.
_PER_CALL = {"generation_config", "rope_deltas", "_previous_max_cache_length", "_compiled_call"}
_PER_CALL |= {"_last_compile_config", "generate", "__getstate__"}
# Training sets these again and again, and no graph depends on them.
_OF_TRAINING = {"_gradient_checkpointing_func", "gradient_checkpointing", "_require_grads_hook"}
_OF_TRAINING |= {"_require_grads_hooks", "_output_capturing_hooks_installed"}
_OF_TRAINING |= {name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name}
# How many settings of a model's switches are remembered, and keep their graphs.
MOST_SETTINGS = 16


class Watch:
    """A model's `obstacles` and `placement`, and the state that it had when they were found."""

    def __init__(self, model: PreTrainedModel, packed: bool = False) -> None:
        """Of a model that is served in `packed` batches, only its `forward` counts."""
        self._code = code = ModelCode(model, () if packed else _GENERATION)
        self._of_hooks = Code()
        for hook in (hook for module in model.modules() for hook in hooks_of(module)):
            self._of_hooks.note_names(hook)
        users = self._of_hooks, *self._codes_of(list(model.modules()))
        assigned = {name for each in users for name in each.assigned_by_users}
        self.placement = placement = Placement(model, code, packed, assigned)
        self.obstacles = [*model_obstacles(model, code, packed)]
        if placement.obstacle and placement.obstacle not in self.obstacles:
            self.obstacles.append(placement.obstacle)
        interfaces = ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS, ALL_EXPERTS_FUNCTIONS
        self._registries = SimpleNamespace(
            functions=[(each._global_mapping, each._local_mapping) for each in interfaces]
        )
        modules = [each for each in model.modules() if each not in placement.as_they_are]
        self._ignored = self._unread(modules)
        # While this holds, so do the copies that were made for the placement.
        self.copied = self._state(modules, self._ignored)
        self._switches = state_of_switches(modules)
        # Modules in breaks may change as they like during a call, and only the placement follows.
        others = list(placement.as_they_are)
        self._others = self._state(others, self._unread(others))
        self._others_switches = state_of_switches(others)

    def holds(self) -> bool:
        """Whether the obstacles and the placement are still those of the model."""
        states = self._switches, self._others_switches, self.copied, self._others
        return all(each.holds() for each in states)

    def resume(self) -> bool:
        """Likewise, for a model that has been switched and is back at the same `_setting`."""
        self._switches.seal()
        self._others_switches.seal()
        return self.holds()

    def change(self) -> str | None:
        """Names what has come up since, if anything, that graphs would miss."""
        for state in (self.copied, self._switches):
            if not state.holds():
                return f"a change of the model ({state.change()})"
        return next(global_obstacles(), None)

    def state_read_by(self, modules: list[nn.Module]) -> State:
        """Of some modules in the graphs. It leaves out their switches, and any note."""
        state = State()
        for module in modules:
            ignore = self._ignored | lora.SWITCHES if lora.is_layer(module) else self._ignored
            for each in with_functions(module):
                state.watch_part_of(each, {*vars(each), *self._code[module].names} - ignore)
        return self._with_code(state, modules)

    def _state(self, modules: list[nn.Module], ignore: frozenset[str]) -> State:
        """All but the switches."""
        state = State()
        for module in modules:
            for each in with_functions(module):
                state.watch_object(each, ignore | lora.SWITCHES if lora.is_layer(each) else ignore)
        return self._with_code(state, modules)

    def _with_code(self, state: State, modules: list[nn.Module]) -> State:
        """Adds their configs and the functions that they call, and seals it."""
        codes = self._codes_of(modules)
        state.watch_object(self._registries)
        for config in _configs(modules).values():
            state.watch_object(config)
        lookups = {(id(owner), name): owner for code in codes for owner, name in code.lookups}
        for (_, name), owner in lookups.items():
            state.watch_attribute(owner, name)
        for function in {function for each in codes for function in each.functions}:
            state.watch_call(getattr, (function, "__code__"), f"`{function.__qualname__}`")
        state.seal()
        return state

    def _codes_of(self, modules: list[nn.Module]) -> set[Code]:
        attentions = {type(module): module for module in modules if is_plain_attention(module)}
        return {*(self._code[each] for each in modules), *map(attention_code, attentions.values())}

    def _unread(self, modules: list[nn.Module]) -> frozenset[str]:
        """Attributes on which no graph depends, such as a user's notes and counters."""
        codes = self._codes_of(modules)
        by_users = (code.users_names for code in (self._of_hooks, *codes))
        known = set[str]().union(*map(vars, modules), *by_users)
        unnamed = known.difference(_ALWAYS_READ, *(code.names for code in codes))
        return frozenset({*unnamed, *_PER_CALL, *_OF_TRAINING, *NOT_COPIED})


class Watches:
    """Examining a large model takes longer than a short call, so a switch back repeats none."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._by_setting: dict[Hashable, Watch] = {}
        self.last: Watch | None = None

    def now(self) -> Watch:
        if self.last and self.last.holds():
            return self.last
        self.last = None
        lora.unmerge_disabled(self._model)
        setting = tuple(map(_setting, self._model.modules()))
        if not ((watch := self._by_setting.pop(setting, None)) and watch.resume()):
            valid = [pair for pair in self._by_setting.items() if pair[1].copied.holds()]
            self._by_setting, watch = dict(valid[1 - MOST_SETTINGS :]), Watch(self._model)
        self.last = self._by_setting[setting] = watch
        return watch


def state_of_switches(modules: list[nn.Module], hooked: Container[nn.Module] = ()) -> State:
    """What users turn on and off between calls: the mode, hooks and adapters.

    It leaves out the hooks that a break looks up in each step, which are those of `hooked`.
    """
    state = State()
    for module in modules:
        kind = type(module).__name__
        for each in with_functions(module):
            for name in NOT_COPIED:
                state.watch_entry(vars(each), name, f"an attribute of a {kind}")
            for hooks in (each._forward_pre_hooks, each._forward_hooks):
                if not (hooks and each in hooked):
                    state.watch_contents(hooks, f"the hooks of a {kind}")
        if lora.is_layer(module):
            state.watch_call(lora.switches, (module,), "a switch of adapters")
    state.seal()
    return state


def _setting(module: nn.Module) -> Hashable:
    """All that a watch depends on among a module's switches."""
    setting: list[object] = [is_training(module), module._compiled_call_impl]
    if has_hooks(module):
        setting += (len(vars(module)[name]) for name in HOOKS)
        setting += (getattr(hook, "__code__", type(hook)) for hook in hooks_of(module))
    if lora.is_layer(module):
        setting += (*lora.switches(module)[:-1], lora.oddity(module))
    return tuple(setting)


def _configs(owners: list[Any]) -> dict[int, PreTrainedConfig]:
    """Those that `owners` hold, and those nested in them."""
    values = (value for owner in owners for value in vars(owner).values())
    found = {id(value): value for value in values if isinstance(value, PreTrainedConfig)}
    return found | _configs(list(found.values())) if found else {}
