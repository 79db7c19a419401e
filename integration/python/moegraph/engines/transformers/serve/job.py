"""What passes between the server's process and the model's."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The first thing that comes back for a job, unless it is refused.
ADMITTED = "admitted"


@dataclass(frozen=True)
class Job:
    """How to answer one prompt once. Its values have been checked."""

    config: Any  # a GenerationConfig: the model's, with the request's settings
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None asks for no logprobs at all
    grammar: str | None = None  # compiled, in xgrammar's JSON

    @property
    def adjusts_logits(self) -> bool:
        """In ways that only our sampler has."""
        penalizes = self.frequency_penalty or self.presence_penalty
        return bool(self.grammar or self.logit_bias or penalizes)

    @property
    def ends(self) -> list[int]:
        """The tokens that end an answer."""
        ids = self.config.eos_token_id
        tokens = ids if isinstance(ids, list) else [] if ids is None else [ids]
        return [token for token in tokens if token >= 0]


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the best ids, with their logprobs
