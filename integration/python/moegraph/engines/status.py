"""What an adapter checks and says when it is switched on."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Part(NamedTuple):
    """Whether moegraph serves one part of the engine, and how, or else why not."""

    active: bool
    detail: str


def table(engine: str, *, gate: Part, alignment: Part, sampler: Part, graphs: Part) -> str:
    """The table that each worker logs once."""
    parts = {"gate": gate, "alignment": alignment, "sampler": sampler, "graphs": graphs}
    rows = [
        f"  {name:<10} {'active' if part.active else 'inactive':<9} {part.detail}".rstrip()
        for name, part in parts.items()
    ]
    return "\n".join([f"moegraph in {engine}:", *rows])


def verify_hooks(engine: str, supported: str, hooks: Mapping[str, Sequence[str] | None]) -> None:
    """Raises unless the engine has everything that an adapter is about to replace or call.

    Args:
        engine: Its name and version.
        supported: The versions that the adapter was written for.
        hooks: From "module:attribute" to the names of all its parameters, in order, or to None
            if it only has to exist. A further parameter is a misfit too: it would be ignored.
    """
    misfits = [misfit for hook in hooks.items() if (misfit := _misfit(*hook))]
    if misfits:
        raise RuntimeError(
            f"moegraph does not fit {engine}; supported is {supported}. " + "; ".join(misfits)
        )


def _misfit(name: str, expected: Sequence[str] | None) -> str | None:
    try:
        hook = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        return f"{name} is missing ({error})"
    if expected is None:
        return None
    found = tuple(inspect.signature(hook).parameters)
    if found == tuple(expected):
        return None
    return f"{name} takes ({', '.join(found)}), not ({', '.join(expected)})"
