"""One answer's drafts, each with its chance of being accepted, which is learnt from that answer."""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from strata_compile.formats.kernels.matches import MOST_MATCHED
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.runtime.model.steps import Verdict

MOST_DRAFTS = WINDOW_TOKENS - 1
# A class of matches has at least so many tokens. Its chance starts between those of Granite's prose and code.
_LEAST_LENGTHS, _MATCH_CHANCES = (2, 3, 4, 6, 12, MOST_MATCHED), (0.25, 0.45, 0.55, 0.75, 0.9, 0.95)
_CLASSES = [bisect(_LEAST_LENGTHS, length) - 1 for length in range(MOST_MATCHED + WINDOW_TOKENS)]
_LAYER_CHANCE = 0.7
_GUESSED_TRIES, _REMEMBERED_TRIES = 4, 32
_KEPT = 1 - 1 / _REMEMBERED_TRIES


class Acceptance:
    """How often some kind of draft has lately been right."""

    def __init__(self) -> None:
        self._right = self._tries = 0.0

    def note(self, is_right: bool) -> None:
        self._right, self._tries = self._right * _KEPT + is_right, self._tries * _KEPT + 1

    def chance(self, guess: float) -> float:
        return (self._right + guess * _GUESSED_TRIES) / (self._tries + _GUESSED_TRIES)


class Guesses:
    """Both sources learn from every pass's tokens, also from those that it has not tried their drafts for."""

    def __init__(self, of_layer: Acceptance) -> None:
        """`of_layer` is shared by all answers, so that each starts from how good the draft layer has been."""
        self._of_layer, self._layer_guess = of_layer, of_layer.chance(_LAYER_CHANCE)
        self._by_depth = [Acceptance() for _ in range(MOST_DRAFTS)]
        self._by_match = [Acceptance() for _ in _MATCH_CHANCES]
        self._match_chances = list(_MATCH_CHANCES)
        self._layer_drafts, self._following, self.matched = list[int](), list[int](), 0

    def take(self, verdict: Verdict) -> None:
        """Its tokens judge the drafts that the pass before has left, and its own replace those."""
        tokens = verdict.tokens
        if self._layer_drafts:
            self._of_layer.note(self._layer_drafts[0] == tokens[0])
            _judge(self._layer_drafts, tokens, self._by_depth)
        if matched := self.matched:
            kinds = _CLASSES[matched : matched + len(tokens)]
            _judge(self._following, tokens, [self._by_match[kind] for kind in kinds])
            for kind in range(kinds[0], kinds[-1] + 1):
                self._match_chances[kind] = self._by_match[kind].chance(_MATCH_CHANCES[kind])
        _, self._layer_drafts, self.matched, self._following = verdict

    def best(self, most: int) -> tuple[list[int], list[float]]:
        """Up to so many drafts, and for each the chance that it and all before it are right."""
        drafts = self._layer_drafts[:most]
        chances = self.layer_chances()[: len(drafts)] if drafts else []
        if self.matched and most:
            its = self._following_chances(most)
            if not chances or its[0] > chances[0]:
                return self._following[:most], its
        return drafts, chances

    def layer_chances(self) -> list[float]:
        """Each depth starts from the chance of the one before."""
        each = accumulate(
            self._by_depth, lambda guess, record: record.chance(guess), initial=self._layer_guess
        )
        next(each)
        return list(accumulate(each, mul))

    def will_look_up(self) -> bool:
        """Whether a match will probably outlast the next pass, and make the draft layer's work needless."""
        return bool(self.matched) and self._following_chances(WINDOW_TOKENS)[-1] > 0.5

    def _following_chances(self, count: int) -> list[float]:
        kinds = _CLASSES[self.matched : self.matched + count]
        return list(accumulate(map(self._match_chances.__getitem__, kinds), mul))


def _judge(drafts: Sequence[int], tokens: Sequence[int], records: Sequence[Acceptance]) -> None:
    """Up to the first that is wrong, since the later ones were for another text."""
    for draft, token, record in zip(drafts, tokens, records, strict=False):
        record.note(draft == token)
        if draft != token:
            return
