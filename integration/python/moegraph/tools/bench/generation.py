"""Greedy `generate`: with the flag on, off, and with a static cache under torch.compile."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moegraph
from moegraph.tools.bench.cases import (
    OURS,
    Case,
    Missing,
    Run,
    Setup,
    Side,
    Target,
    Tier,
    Trial,
    require,
)

EAGER, COMPILED = "flag off", "static cache + torch.compile"
_PROMPT_TOKENS, _NEW_TOKENS = 12, 64
_QWEN3: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def demo_model(setup: Setup) -> Any:
    from moegraph.tools.demo.comparison import load

    return load(None, None, str(setup.dtype).removeprefix("torch."), setup.device.type).model


def qwen3_layers(setup: Setup) -> Any:
    """Eight layers of Qwen3-30B-A3B's shape, with random weights."""
    if not setup.on_gpu:
        raise Missing("its 5.6 billion weights are measured on a GPU only")
    import transformers

    config = transformers.Qwen3MoeConfig(**_QWEN3, norm_topk_prob=True)
    config.head_dim = 128
    with setup.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setup.dtype).eval()  # type: ignore[no-untyped-call]


def _twin(model: Any) -> Any:
    """A model of its own for a side to change, over the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def greedy(model: Any, prompt: Tensor, new_tokens: int, **options: Any) -> Any:
    options |= {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def with_flag(
    model: Any, cleanup: ExitStack, note: Callable[[dict[str, Any]], object] = len
) -> Callable[..., Any]:
    """`greedy` for an enabled twin of `model`. `note` gets the handle's totals after each call."""
    model = _twin(model)
    handle = moegraph.enable(model)
    cleanup.callback(handle.disable)

    def run(prompt: Tensor, new_tokens: int, **options: Any) -> Any:
        output = greedy(model, prompt, new_tokens, **options)
        note(stats := handle.stats())
        require(stats["stock_calls"] == 0, "generate took transformers' own path")
        return output

    return run


def _compiled(model: Any, new_tokens: int, cleanup: ExitStack) -> Run:
    from torch._inductor.utils import fresh_cache
    from transformers import CompileConfig

    # As on a first start: nothing that an earlier case or run compiled is found.
    torch.compiler.reset()
    cleanup.enter_context(fresh_cache())
    cleanup.callback(torch.compiler.reset)
    config: Any = CompileConfig()
    config._compile_all_devices = True  # else it leaves a CPU model as it is
    model = _twin(model)

    def run(prompt: Tensor) -> Any:
        output = greedy(
            model, prompt, new_tokens, cache_implementation="static", compile_config=config
        )
        require(hasattr(model, "_compiled_call"), "generate did not compile")
        return output

    return run


def check_greedy(model: Any, new_tokens: int, prompt: Tensor, output: Tensor, **past: Any) -> None:
    """Has the stock model score the output. Unlike equal tokens, this survives a near tie.

    `past` may pass the model a cache of all of the prompt but its last token.
    """
    length = prompt.shape[1]
    require(output.shape == (len(prompt), length + new_tokens), "the wrong number of tokens")
    require(torch.equal(output[:, :length], prompt), "the prompt has changed")
    logits = (
        model(output[:, length - 1 if past else 0 : -1], **past).logits[:, -new_tokens:].float()
    )
    chosen = logits.gather(2, output[:, length:, None])[..., 0]
    shortfall = (logits.amax(-1) - chosen) / logits.std(-1)
    # Below float32, rounding also changes experts. A random token falls short by about 4.
    error = shortfall.max() if model.dtype == torch.float32 else shortfall.mean() / 250
    require(error < 1e-3, "its tokens are not the model's best")


def trial(model: Any, batch: int, new_tokens: int = _NEW_TOKENS, compiled: bool = False) -> Trial:
    cleanup = ExitStack()
    prompts = torch.randint(model.config.vocab_size, (2, batch, _PROMPT_TOKENS)).to(model.device)
    # Libraries start up on their first use, which is no side's time to be ready.
    greedy(model, prompts[0], 2)
    sides = [
        Side(OURS, lambda: partial(with_flag(model, cleanup), new_tokens=new_tokens)),
        Side(EAGER, lambda: partial(greedy, model, new_tokens=new_tokens)),
    ]
    if compiled:
        sides.append(Side(COMPILED, partial(_compiled, model, new_tokens, cleanup)))
    check = partial(check_greedy, model, new_tokens)
    return Trial(sides, prompts.unbind(), check, tokens=batch * new_tokens, cleanup=cleanup)


def cases(setup: Setup) -> Iterator[Case]:
    def case(name: str, load: Any, batch: int, tier: Tier, *targets: Target) -> Case:
        compiled = "demo" not in name or "compile" in name
        return Case(
            f"generate {name} B={batch}",
            lambda: trial(load(setup), batch, compiled=compiled),
            tier,
            targets,
        )

    on_cpu = [] if setup.on_gpu else [Target(1.5, EAGER)]
    yield case("demo", demo_model, 1, Tier.QUICK, *on_cpu)
    yield case("demo", demo_model, 16, Tier.DEFAULT)
    yield case("demo+compile", demo_model, 1, Tier.FULL)
    for batch in (1, 16):
        targets = Target(4, EAGER), Target(0.9, COMPILED), Target(10, COMPILED, of="ready")
        yield case("qwen3-30b-8-layers", qwen3_layers, batch, Tier.DEFAULT, *targets)
