"""How many drafts pay, by what passes have lately taken. That counts their misses, whatever serves those."""

from collections.abc import Sequence
from itertools import accumulate

from strata_compile.formats.kernels.scratch import WINDOW_TOKENS

# Guesses, in plain passes. They are low, so that a longer window gets its try.
_ROW_COST, _DRAFT_COST = 0.1, 0.05
_LEAST_DRAFT_COST = 0.005
_PLAIN_PASSES, _REMEMBERED_PASSES = 4, 8
# One in so many is not the one that seems best. One more draft is tried seldom if it seems far slower.
_TRIAL_PASSES, _RARE_TRIAL_PASSES, _NEAR = 16, 64, 0.92


class Pace:
    """For one number of sequences. A pass takes `seconds` × (the cost of its window + those of new drafts).

    Seconds drift with the context and the hit rate. So they are timed first on plain passes, and a cost is
    learnt only from a pass that differs from the one before it.
    """

    def __init__(self, sequences: int) -> None:
        self._sequences, self._most = sequences, WINDOW_TOKENS - sequences
        self._costs = [1 + _ROW_COST * n for n in range(self._most + 1)]  # by the drafts in the window
        self._changes = [0] * (self._most + 1)  # how often each has been learnt from
        self._draft_cost, self._seconds, self._passes, self._choices = _DRAFT_COST, 0.0, 0, 0
        self._met, self._latest = set[tuple[int, int]](), (0, 0)

    def ahead(self, chances: Sequence[Sequence[float]]) -> int:
        """How many drafts the draft layer is to make for each sequence, given each one's chances."""
        if self._passes < _PLAIN_PASSES:
            return 0
        most, count = self._most // self._sequences, self._sequences
        tokens = accumulate(map(sum, zip(*chances, strict=True)), initial=float(count))
        speeds = [
            each / (self._costs[n * count] + self._draft_cost * n)
            for n, each in zip(range(most + 1), tokens, strict=False)
        ]
        best = speeds.index(max(speeds))
        if self._passes % _TRIAL_PASSES or best == most:
            return best
        return best + (speeds[best + 1] > _NEAR * speeds[best] or not self._passes % _RARE_TRIAL_PASSES)

    def window(self, chances: Sequence[float], ahead: int) -> int:
        """How many of the drafts with these falling chances are to be verified."""
        if self._passes < _PLAIN_PASSES:
            return 0
        fixed, tokens = self._draft_cost * ahead, float(self._sequences)
        best, best_speed = 0, tokens / (1 + fixed)
        for n, chance in enumerate(chances, 1):
            tokens += chance
            if (speed := tokens / (self._costs[n] + fixed)) > best_speed:
                best, best_speed = n, speed
        self._choices += 1
        trial, rest = divmod(self._choices, _TRIAL_PASSES)
        return best if rest else min((best + 1, max(best - 1, 0), best + 1, 0)[trial % 4], len(chances))

    def note(self, drafts: int, ahead: int, seconds: float) -> None:
        """The first pass of each shape is left out, since it captures a graph."""
        if not (drafts or ahead) and self._latest == (0, 0) and self._passes >= _PLAIN_PASSES:
            usual = self._seconds  # as below, but most passes are of this kind, and the card is waiting
            self._seconds += (min(max(seconds, usual / 2), 2 * usual) - usual) / _REMEMBERED_PASSES
            self._passes += 1
            return
        if (drafts, ahead) not in self._met:
            self._met.add((drafts, ahead))
            return
        (before, ahead_before), cost = self._latest, self._costs[drafts] + self._draft_cost * ahead
        self._passes, self._latest = self._passes + 1, (drafts, ahead)
        if self._passes <= _PLAIN_PASSES:  # any of which may have waited for something else
            self._seconds = min(self._seconds or seconds, seconds)
            return
        excess = min(max(seconds / (self._seconds * cost), 0.5), 2) - 1
        if drafts and drafts != before:
            excess -= self._learn_window(drafts, excess * cost) / cost
        elif before and not drafts:  # seconds have followed that window, so the error is in its cost
            self._seconds /= (
                1 + self._learn_window(before, -excess * self._costs[before] / 2) / self._costs[before]
            )
        elif more := ahead - ahead_before:
            learnt = self._draft_cost + excess * cost / more / _REMEMBERED_PASSES
            self._draft_cost = max(learnt, _LEAST_DRAFT_COST)
        self._seconds *= 1 + excess / _REMEMBERED_PASSES

    def _learn_window(self, drafts: int, excess: float) -> float:
        """It gives the change. Windows that have not been timed yet follow this one."""
        self._changes[drafts] += 1
        before, costs = self._costs[drafts], self._costs
        costs[drafts] = max(before + excess / min(self._changes[drafts], _REMEMBERED_PASSES), 1)
        for n, changes in enumerate(self._changes):
            if n and not changes:
                costs[n] = 1 + (costs[drafts] - 1) * (n / drafts) ** 0.8
        return costs[drafts] - before
