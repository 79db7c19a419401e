"""Decoding with prompt lookup against decoding without drafts, both on graphs."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from moegraph.tools.bench import decoding, generation, logits
from moegraph.tools.bench.cases import OURS, Case, Run, Setup, Side, Steps, Target, Tier, Trial

PLAIN = f"{OURS}, no drafts"
_NEW_TOKENS, _LEAD_IN, _MOST_DRAFTS = 128, 2, 10
_COUNTS = {"Steps": "steps", "Drafted": "drafted_tokens", "Accepted": "accepted_tokens"}
# Each answer is longer than what is timed. With each, the least gain that is aimed for.
_TASKS = {
    "quoting": ("Repeat this text word for word:\n\n{passage}", 1.5),
    "summary": ("Summarise this text in your own words:\n\n{passage}", 0.95),
    "story": ("Write a story about a lighthouse keeper who finds a map.", 0.95),
}


def trial(model: Any, prompt: Tensor, new_tokens: int = _NEW_TOKENS) -> Trial:
    context, cleanup = decoding.Context(model, prompt), ExitStack()
    totals: list[dict[str, Any]] = []

    def with_lookup() -> Run:
        generate = generation.with_flag(model, cleanup, totals.append)
        return context.going_on(partial(generate, prompt_lookup_num_tokens=_MOST_DRAFTS))

    def counts() -> dict[str, float]:
        """Of the second call, which is a whole one."""
        before, after = totals[:2]
        return {label: after[name] - before[name] for label, name in _COUNTS.items()}

    return Trial(
        [Side(OURS, with_lookup, figures=counts), Side(PLAIN, partial(context.flag_on, cleanup))],
        [new_tokens],
        context.check,
        cleanup=cleanup,
        steps=Steps(new_tokens - _LEAD_IN, without=_LEAD_IN),
    )


def _granite(setup: Setup, task: str) -> Trial:
    model, tokenizer = decoding.load_granite(setup)
    passage = " ".join(logits.prose("objects").split()[5:135])  # after its heading
    chat = [{"role": "user", "content": task.format(passage=passage)}]
    # The template would tell today's date, which changes the answer.
    chat.insert(0, {"role": "system", "content": "You are a helpful assistant."})
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return trial(model, inputs["input_ids"].to(setup.device))


def cases(setup: Setup) -> Iterator[Case]:
    for name, (task, gain) in _TASKS.items():
        targets = [Target(gain, PLAIN)]
        yield Case(f"lookup granite {name}", partial(_granite, setup, task), Tier.FULL, targets)
