"""What was measured, and the ratios that follow from it."""

from dataclasses import dataclass, field
from typing import Literal

from moegraph.tools.bench.cases import FASTEST, FLOOR, MEMORY, OURS, Target
from moegraph.tools.bench.timing import Timing

Status = Literal["ok", "missing", "failed", "wrong"]

# We count as behind a peer only past both margins.
_BEHIND_SHARE, _BEHIND_SECONDS = 0.1, 0.3e-6


@dataclass
class Measurement:
    """One side of a case. Times are in seconds, and None unless the status is "ok"."""

    name: str
    aside: bool = False
    status: Status = "ok"
    reason: str = ""
    timing: Timing | None = None
    ready: float | None = None
    """From the start of its preparation to the end of its first call."""
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def median(self) -> float | None:
        return self.timing.median if self.timing else None

    @property
    def memory(self) -> float | None:
        return self.figures.get(MEMORY)


@dataclass
class Outcome:
    """One case."""

    name: str
    targets: tuple[Target, ...] = ()
    sides: list[Measurement] = field(default_factory=list)
    floor: float | None = None
    tokens: int | None = None
    workspace_bytes: int | None = None
    workspace_limit: int | None = None

    @property
    def kind(self) -> str:
        return self.name.split()[0]

    @property
    def ours(self) -> Measurement:
        return next(side for side in self.sides if side.name == OURS)

    @property
    def fastest_peer(self) -> Measurement | None:
        peers = [s for s in self.sides if s.timing and s.name != OURS and not s.aside]
        return min(peers, key=lambda side: side.median or 0.0, default=None)

    def ratio(self, peer: str = FASTEST, of: str = "median") -> float | None:
        """The peer's time over ours: above 1, we are faster."""
        named = next((side for side in self.sides if side.name == peer), None)
        other = self.fastest_peer if peer == FASTEST else named
        theirs = self.floor if peer == FLOOR else other and getattr(other, of)
        ours = getattr(self.ours, of)
        return theirs / ours if theirs and ours else None

    @property
    def over_floor(self) -> float | None:
        return self.ours.median / self.floor if self.ours.median and self.floor else None

    @property
    def behind(self) -> bool:
        ours, theirs = self.ours.median, self.fastest_peer and self.fastest_peer.median
        if not ours or not theirs:
            return False
        return ours - theirs > max(_BEHIND_SHARE * theirs, _BEHIND_SECONDS)

    def verdict(self, target: Target) -> str:
        ratio = self.ratio(target.peer, target.of)
        if ratio is None:
            return "not measured"
        return "reached" if ratio >= target.ratio else "missed"
