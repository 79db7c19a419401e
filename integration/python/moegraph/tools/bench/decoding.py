"""One decoding step of a whole model, without its prefill, against the bytes that it must read."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import moegraph
from moegraph.tools.bench import generation, logits
from moegraph.tools.bench.cases import (
    FLOOR,
    MEMORY,
    OURS,
    Case,
    Missing,
    Run,
    Setup,
    Side,
    Steps,
    Target,
    Tier,
    Trial,
)
from moegraph.tools.bench.generation import EAGER
from moegraph.tools.bench.peers import llama_cpp

UNQUANTISED = f"{OURS}, unquantised"
# The first two tokens also pay for the call's set-up, and for the move to a static cache.
_LEAD_IN, _STEPS = 2, 8
_SHORT, _LONG, _LONG_ON_GPU = 32, 1024, 16384


class Context:
    """A model, and a prompt of which it has cached all but the last token."""

    def __init__(self, model: Any, prompt: Tensor) -> None:
        from moegraph.engines.transformers.attention.dynamic import CACHE

        self.model, self.prompt = model, prompt
        self._keyword = CACHE
        self._cache = model(prompt[:, :-1], use_cache=True, logits_to_keep=1)[CACHE]
        self._checked: list[Tensor] = []

    def side(self, name: str, prepare: Callable[[], Run]) -> Side:
        """Its input is a count of new tokens, and this model judges them."""
        return Side(name, prepare, figures=self._memory, check=self.check)

    def flag_off(self) -> Run:
        return self.going_on(partial(generation.greedy, self.model))

    def flag_on(self, cleanup: ExitStack) -> Run:
        return self.going_on(generation.with_flag(self.model, cleanup))

    def going_on(self, generate: Callable[..., Tensor]) -> Run:
        return lambda new_tokens: generate(self.prompt, new_tokens, **self._past())

    def check(self, new_tokens: int, output: Tensor) -> None:
        if not any(torch.equal(output, each) for each in self._checked):
            generation.check_greedy(self.model, new_tokens, self.prompt, output, **self._past())
            self._checked.append(output)

    def step_bytes(self, steps: int) -> int:
        """The weights, keys and values that one of the `steps` must read, on average."""
        model, (rows, length) = self.model, self.prompt.shape
        layers = [module for module in model.modules() if type(module).__name__.endswith("Experts")]
        picked = model.config.num_experts_per_tok if rows == 1 else self._picked(layers, steps)
        unread = sum(map(_bytes_of, layers)) * (1 - picked / layers[0].num_experts)
        if not model.config.tie_word_embeddings:
            unread += _bytes_of(model.get_input_embeddings())
        cached = sum(layer.keys.nbytes + layer.values.nbytes for layer in self._cache.layers)
        tokens = length + _LEAD_IN + (steps - 1) / 2
        return int(_bytes_of(model) - unread + cached * tokens / (length - 1))

    def _memory(self) -> dict[str, float]:
        return {MEMORY: _bytes_of(self.model) / 2**20}

    def _picked(self, layers: list[nn.Module], steps: int) -> float:
        """How many different experts a layer's rows pick in a step of the stock model."""
        counts: list[int] = []
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(
                    layer.register_forward_pre_hook(
                        lambda _, arguments: counts.append(len(arguments[1].unique()))
                    )
                )
            self.flag_off()(_LEAD_IN + steps)
        return sum(counts[_LEAD_IN * len(layers) :]) / (steps * len(layers))

    def _past(self) -> dict[str, Any]:
        return {self._keyword: copy.deepcopy(self._cache)}


def _bytes_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _trial(context: Context, peers: list[Side], steps: int, cleanup: ExitStack) -> Trial:
    return Trial(
        [context.side(OURS, partial(context.flag_on, cleanup)), *peers],
        [_LEAD_IN + steps],
        context.check,
        bytes_moved=context.step_bytes(steps),
        cleanup=cleanup,
        steps=Steps(steps, without=_LEAD_IN),
    )


def trial(model: Any, prompt: Tensor, steps: int = _STEPS) -> Trial:
    context, cleanup = Context(model, prompt), ExitStack()
    peers = [context.side(EAGER, context.flag_off)]
    if prompt.is_cpu:
        decode = partial(llama_cpp.decode, model, prompt, _LEAD_IN + steps, cleanup)
        peers.append(Side(llama_cpp.NAME, decode))
    return _trial(context, peers, steps, cleanup)


def int4_trial(folder: Path, model: Any, prompt: Tensor, steps: int = _STEPS) -> Trial:
    """`model` is what `folder` holds."""
    from moegraph.tools.bench.quantised import write_quantised

    with ExitStack() as unless_built:
        packed = unless_built.enter_context(tempfile.TemporaryDirectory())
        write_quantised(folder, "int4", Path(packed))
        quantised = moegraph.from_pretrained(packed, dtype=model.dtype).to(model.device)
        context, plain = Context(quantised, prompt), Context(model, prompt)
        cleanup = unless_built.pop_all()
    peer = plain.side(UNQUANTISED, partial(plain.flag_on, cleanup))
    return _trial(context, [peer], steps, cleanup)


def granite_folder(setup: Setup) -> Path:
    from huggingface_hub import try_to_load_from_cache

    name = setup.granite
    folder = Path(name)
    if not folder.is_dir():
        with suppress(ValueError):  # not a hub's name either
            if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
                folder = Path(config).parent
    if not any(folder.glob("*.safetensors")):
        raise Missing(f"{name} is not on this machine: see --granite")
    return folder


@lru_cache(1)
def load_granite(setup: Setup) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    from moegraph.engines.transformers import checkpoints

    model, tokenizer = checkpoints.load(str(granite_folder(setup)), setup.dtype)
    return model.to(setup.device), tokenizer


def granite_and_prompts(setup: Setup, batch: int, length: int) -> tuple[Any, Tensor]:
    """The model, and a different passage for each row, so that the routing is a real one."""
    model, tokenizer = load_granite(setup)
    tokens = torch.tensor(tokenizer.encode(logits.prose("objects", "types")), device=setup.device)
    return model, tokens[: batch * length].view(batch, length)


def _granite_int4(setup: Setup) -> Trial:
    return int4_trial(granite_folder(setup), *granite_and_prompts(setup, 1, _SHORT))


def _qwen3(setup: Setup) -> Trial:
    model = generation.qwen3_layers(setup)
    prompt = torch.randint(model.config.vocab_size, (1, _LONG_ON_GPU), device=setup.device)
    return trial(model, prompt, steps=256)


def cases(setup: Setup) -> Iterator[Case]:
    def case(name: str, build: Callable[[], Trial], *targets: Target) -> Case:
        has_targets = not setup.on_gpu and setup.dtype == torch.bfloat16
        return Case(f"decode granite {name}", build, Tier.FULL, targets if has_targets else ())

    def granite(batch: int, length: int) -> Callable[[], Trial]:
        return lambda: trial(*granite_and_prompts(setup, batch, length))

    alone = Target(2.2, EAGER), Target(1.2, llama_cpp.NAME), Target(1 / 1.25, FLOOR)
    yield case("short B=1", granite(1, _SHORT), *alone)
    yield case("short B=4", granite(4, _SHORT), Target(1.5, EAGER))
    packed = Target(1.3, UNQUANTISED), Target(2, UNQUANTISED, of="memory")
    yield case("int4 B=1", partial(_granite_int4, setup), *packed)
    yield case("long B=1", granite(1, _LONG), Target(1, EAGER))
    if setup.on_gpu:
        name = "decode qwen3-30b-8-layers long B=1"
        yield Case(name, partial(_qwen3, setup), targets=[Target(1, EAGER)])
