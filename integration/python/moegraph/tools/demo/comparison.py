"""Loads the demo's model, generates both ways, and prints how they compare."""

import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import moegraph
from moegraph.engines.transformers import checkpoints
from moegraph.engines.transformers.models.parts import check_is_mixture
from moegraph.tools.usage import device_for

_DEFAULT_PROMPT = "In two sentences, why is the sky blue?"
_GREEDY = {"do_sample": False, "num_beams": 1}
_WARM_UP_TOKENS, _BATCH_TOKENS = 2, 16
# Two logits nearly tie if they are within so many roundings of each other.
_TIE_ROUNDINGS = 4


@dataclass(frozen=True)
class Subject:
    description: str
    model: Any
    prompt: Tensor  # [1, length]
    tokenizer: Any = None


def load(name: str | None, prompt: str | None, dtype: str, device: str | None) -> Subject:
    target, precision = device_for(device), getattr(torch, dtype)
    subject = _random_subject(precision) if name is None else _checkpoint(name, prompt, precision)
    check_is_mixture(subject.model)
    subject.model.to(target).eval()
    if subject.model.use_kernels:
        _fetch_kernels(subject.model)
    return subject


def _fetch_kernels(model: Any) -> None:
    """Gives the model the hub's kernels for its new device, as loading with `device_map` does.

    That load fails as a whole if they cannot be fetched, as behind a mirror of the hub.
    """
    try:
        with checkpoints.explained("going on without the hub's kernels"):
            model.set_use_kernels(True)
    except checkpoints.CheckpointError as error:
        model.use_kernels = False
        print(f"moegraph demo: {error}", file=sys.stderr)


def _random_subject(dtype: torch.dtype) -> Subject:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=4096,
        hidden_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=32,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        # Weights large enough that every token depends on the routing.
        initializer_range=0.1,
    )
    return Subject(
        "a small Qwen3-MoE with seeded random weights, built in memory (try --model for real text)",
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype),  # type: ignore[no-untyped-call]
        torch.randint(config.vocab_size, (1, 12)),
    )


def _checkpoint(name: str, prompt: str | None, dtype: torch.dtype) -> Subject:
    model, tokenizer = checkpoints.load(name, dtype)
    text = _DEFAULT_PROMPT if prompt is None else prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        with checkpoints.explained(f"the chat template of {name!r} is not usable"):
            encoded = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
    else:
        encoded = tokenizer(text, return_tensors="pt")
    if encoded["input_ids"].numel() == 0:
        raise ValueError(f"the tokenizer of {name} finds no token in the prompt {text!r}")
    return Subject(name, model, encoded["input_ids"], tokenizer)


def _generate(subject: Subject, new_tokens: int, **options: Any) -> tuple[list[int], float]:
    """Returns the new tokens and their rate per second, prefill included."""
    prompt = subject.prompt.to(subject.model.device)
    options |= {"attention_mask": torch.ones_like(prompt), **_GREEDY}
    start = time.perf_counter()
    output = subject.model.generate(prompt, max_new_tokens=new_tokens, **options)
    tokens = output[0, prompt.shape[1] :].tolist()
    return tokens, len(tokens) / (time.perf_counter() - start)


def _generate_batches(subject: Subject, new_tokens: int) -> None:
    """The prompt's endings, padded on the left: work for further buckets."""
    prompt = subject.prompt.to(subject.model.device)
    length = prompt.shape[1]
    for rows in (3, 7):
        starts = torch.arange(rows)[:, None] * length // rows
        mask = (torch.arange(length) >= starts).to(prompt)
        subject.model.generate(
            prompt.repeat(rows, 1), attention_mask=mask, max_new_tokens=new_tokens, **_GREEDY
        )


def _first_difference(subject: Subject, stock_tokens: list[int], tokens: list[int]) -> str:
    """Says how far apart the two choices were, with the flag off."""
    at = next(at for at, (a, b) in enumerate(zip(stock_tokens, tokens, strict=False)) if a != b)
    latest: list[Tensor] = []

    def keep(_: Tensor, logits: Tensor) -> Tensor:
        latest[:] = logits
        return logits

    _generate(subject, at + 1, logits_processor=[keep])
    theirs, ours = latest[0][[stock_tokens[at], tokens[at]]].tolist()
    rounding = torch.finfo(subject.model.dtype).eps * abs(theirs)
    verdict = "a near tie" if theirs - ours <= _TIE_ROUNDINGS * rounding else "NOT a near tie"
    return f"token {at + 1}, {verdict}: with the flag off, the logits are {theirs:g} and {ours:g}"


def _show(label: str, value: object) -> None:
    print(f"{label + ':':<21}{value}", flush=True)


def compare(subject: Subject, new_tokens: int, report: Path | None = None) -> int:
    """Prints the comparison, draws the load into `report`, and returns the exit status."""
    model = subject.model
    on_gpu = model.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads"
    _show("model", subject.description)
    _show("device", f"{model.device.type} ({hardware}), {str(model.dtype).removeprefix('torch.')}")

    _generate(subject, _WARM_UP_TOKENS)
    stock_tokens, stock_rate = _generate(subject, new_tokens)
    handle = moegraph.enable(model)
    _generate(subject, _WARM_UP_TOKENS)
    handle._forget_load()
    warm = handle.stats()
    tokens, rate = _generate(subject, new_tokens)
    stats = handle.stats()
    if report is not None:
        _generate_batches(subject, min(new_tokens, _BATCH_TOKENS))
    load, graphs = handle.stats(), handle.parts()["graphs"].detail
    handle.disable()

    agree = tokens == stock_tokens
    if subject.tokenizer is not None:
        text = partial(subject.tokenizer.decode, skip_special_tokens=True)
        _show("text", text(tokens))
        if not agree:
            _show("text, flag off", text(stock_tokens))
    _show("greedy tokens agree", f"yes, all {len(tokens)}" if agree else "NO")
    if not agree:
        _show("first difference", _first_difference(subject, stock_tokens, tokens))
    _show("graphs", graphs)
    _show("captures", stats["captures"])
    _show("replays", stats["replays"])
    calls = (stats[name] - warm[name] for name in ("replays", "captures", "eager_runs"))
    _show("after the warm-up", "{} replays, {} captures, {} eager runs".format(*calls))
    _show("flag off", f"{stock_rate:.1f} tokens/s")
    _show("flag on", f"{rate:.1f} tokens/s ({rate / stock_rate:.2f}x)")
    if report is not None:
        from moegraph.tools.demo import load_report

        name = subject.description.partition(", built in")[0]
        load_report.draw(load, f"{load['tokens']} tokens through {name}", report)
        _show("report", report)
    if not agree and model.dtype != torch.float32:
        print("Below float32, experts can tie too, which moves the logits. Try --dtype float32.")
        return 0
    return 0 if agree else 1
