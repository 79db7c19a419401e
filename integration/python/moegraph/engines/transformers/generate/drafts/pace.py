"""How many drafts a step takes. That follows from the tokens alone, so a call can be repeated."""

from moegraph.engines.transformers.generate.drafts.drafter import Drafter

_PRIOR_GUESSES = 4  # as many as the drafter's prior counts for
_MEMORY = 0.98  # from one token to the next, so that a drafter that has failed is tried again


class Pace:
    """Estimates a guess's chance by how many before it were right: a quotation tends to go on."""

    def __init__(self, drafter: Drafter, most: int) -> None:
        self._drafter, self._most = drafter, most
        self._streak = 0
        self._right = [0.0] * len(drafter.prior)
        self._judged = [0.0] * len(drafter.prior)

    def count(self, room: int) -> int:
        """As many drafts as are likely enough to be accepted, and no more than `room`."""
        count, chance = 0, 1.0
        while count < min(room, self._most):
            chance *= self._chance(self._streak + count)
            if chance < self._drafter.least_chance:
                break
            count += 1
        # Each count takes its own graph. 1, 3, 7 and so on fill a bucket, with the newest token.
        return count if count == self._most else (1 << (count + 1).bit_length() - 1) - 1

    def note(self, was_right: bool | None) -> None:
        """For each token: whether it was guessed in every row, or None without a guess."""
        self._right = [each * _MEMORY for each in self._right]
        self._judged = [each * _MEMORY for each in self._judged]
        if was_right is not None:
            level = self._level(self._streak)
            self._right[level] += was_right
            self._judged[level] += 1
            self._streak = self._streak + 1 if was_right else 0

    def _level(self, streak: int) -> int:
        return min(streak.bit_length(), len(self._judged) - 1)

    def _chance(self, streak: int) -> float:
        level = self._level(streak)
        right = self._right[level] + _PRIOR_GUESSES * self._drafter.prior[level]
        return right / (self._judged[level] + _PRIOR_GUESSES)
