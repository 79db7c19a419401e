"""What an adapter checks and says when it is switched on."""

import inspect
import pkgutil
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moegraph import _native


class Part(NamedTuple):
    """Whether moegraph serves one part of the engine, and how, or else why not."""

    active: bool
    detail: str


def table(engine: str, **parts: Part | None) -> str:
    """What each worker logs once: of its gate, alignment, sampler, graphs, and any drafts."""
    rows = [
        f"  {name:<10} {'active' if part.active else 'inactive':<9} {part.detail}".rstrip()
        for name, part in parts.items()
        if part is not None
    ]
    return "\n".join([f"moegraph in {engine}:", *rows])


ALIGNS = Part(True, "stable, wherever the expert backend calls moe_align_block_size")


def graphs_part(engine: str, captured: str | None, holds_moegraph: bool) -> Part:
    """For an engine that captures graphs of its own. `captured` says which, if any."""
    if not captured:
        return Part(False, f"{engine} captures no CUDA graphs")
    if not holds_moegraph:
        return Part(False, f"{engine}'s graphs hold neither the gate nor the alignment")
    return Part(True, f"{engine}'s own ({captured})")


def by_layers(outcomes: Sequence[str]) -> str:
    """Sums up what became of each MoE layer."""
    counts = Counter(outcomes).items()
    return "; ".join(f"{count} of {len(outcomes)} layers {what}" for what, count in counts)


def verify_device(engine: str, device: str) -> None:
    """Raises unless this build has kernels for `device`. "cuda" means an NVIDIA GPU."""
    if device != "cpu" and not (device == "cuda" and _native.WITH_CUDA):
        built_for = "the CPU and NVIDIA GPUs" if _native.WITH_CUDA else "the CPU alone"
        raise RuntimeError(f"moegraph was built for {built_for}, but {engine} runs on {device}")


def verify_hooks(engine: str, supported: str, hooks: Mapping[str, str | None]) -> None:
    """Raises unless the engine has everything that an adapter is about to replace or call.

    Args:
        engine: Its name and version.
        supported: The versions that the adapter was written for.
        hooks: From "module:attribute" to all its parameters in order, as in "self logits", or to
            None if it only has to exist. A further parameter is a misfit too: it would be ignored.
    """
    misfits = [misfit for hook in hooks.items() if (misfit := _misfit(*hook))]
    if misfits:
        raise RuntimeError(
            f"moegraph does not fit {engine}; supported is {supported}. " + "; ".join(misfits)
        )


def _misfit(name: str, expected: str | None) -> str | None:
    try:
        hook = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        return f"{name} is missing ({error})"
    if expected is None:
        return None
    found, wanted = ", ".join(inspect.signature(hook).parameters), ", ".join(expected.split())
    return None if found == wanted else f"{name} takes ({found}), not ({wanted})"
