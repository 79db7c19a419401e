"""What `check` returns."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from moegraph.capture.errors import source_at

Kind = Literal[
    "host read",
    "frozen Python state",
    "frozen randomness",
    "stale address",
    "padding leak",
    "unwritten output",
    "expert id out of range",
    "uncapturable",
]


@dataclass(frozen=True, repr=False)
class Finding:
    """One fault. `line` is "path:number", the innermost outside torch and moegraph."""

    kind: Kind
    cause: str
    line: str
    remedy: str

    def __str__(self) -> str:
        source = source_at(self.line)
        parts = [f"    {source}"] if source else []
        parts += [f"  cause:  {self.cause}", f"  remedy: {self.remedy}"]
        return "\n".join([f"{self.kind} at {self.line}", *parts])

    def __repr__(self) -> str:
        return f"<{self.kind} at {Path(self.line).name}: {self.cause}>"


class Report(str):
    """True if there is no finding. `notes` say what could not be checked, `buckets` what was.

    It is its own text, since pytest cuts short any message of an assertion that is no `str`.
    """

    findings: list[Finding]
    notes: list[str]
    buckets: list[int]
    _name: str

    def __new__(
        cls, name: str, findings: list[Finding], notes: list[str], buckets: list[int]
    ) -> Self:
        count = len(findings)
        head = f"moegraph.check({name}): {count or 'no'} finding{'' if count == 1 else 's'}"
        if buckets:
            head += f" (buckets {', '.join(map(str, buckets))})"
        entries = [*map(str, findings), *(f"note: {note}" for note in notes)]
        text = "\n".join([head, *(textwrap.indent(entry, "  ") for entry in entries)])
        report = super().__new__(cls, text)
        report._name, report.findings, report.notes, report.buckets = name, findings, notes, buckets
        return report

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self._name, self.findings, self.notes, self.buckets)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        """One line, which is all that pytest shows of a bare `assert check(...)`."""
        if self.ok:
            return f"<{self.splitlines()[0]}>"
        more = len(self.findings) - 1
        return repr(self.findings[0]) + (f" and {more} more" if more else "")
