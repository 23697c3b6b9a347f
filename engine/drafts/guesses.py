"""One answer's drafts, each with its chance of being accepted, which is learnt from that answer."""

from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import mul

from strata_compile.engine.drafts.lookup import PromptLookup
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS

MOST_DRAFTS = WINDOW_TOKENS - 1
# By the tokens that match: a class, whose chance starts from a guess.
_CLASSES = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 3, 3, 4)
_LOOKUP_CHANCES = (0.3, 0.45, 0.55, 0.65, 0.9)  # between those of Granite's prose and of its code
_LAYER_CHANCE = 0.7
_GUESSED_TRIES, _REMEMBERED_TRIES = 4, 32


class Acceptance:
    """How often some kind of draft has lately been right."""

    def __init__(self) -> None:
        self._right = self._tries = 0.0

    def note(self, is_right: bool) -> None:
        kept = 1 - 1 / _REMEMBERED_TRIES
        self._right, self._tries = self._right * kept + is_right, self._tries * kept + 1

    def chance(self, guess: float) -> float:
        return (self._right + guess * _GUESSED_TRIES) / (self._tries + _GUESSED_TRIES)


class Guesses:
    """Both sources learn from every token, also from one that no pass has tried their draft for."""

    def __init__(self, tokens: list[int], of_layer: Acceptance, *, looks_up: bool) -> None:
        """`tokens` is the prompt, and grows with the answer. `of_layer` is shared by all answers, so that
        each starts from how good the draft layer has been."""
        self._of_layer, self._layer_guess = of_layer, of_layer.chance(_LAYER_CHANCE)
        self._tokens, self._lookup = tokens, PromptLookup(tokens) if looks_up else None
        self._by_match = [Acceptance() for _ in _LOOKUP_CHANCES]
        self._match_chances = list(_LOOKUP_CHANCES)
        self._by_depth = [Acceptance() for _ in range(MOST_DRAFTS)]
        self._layer_drafts, self._depth = list[int](), 0

    @property
    def has_match(self) -> bool:
        return bool(self._lookup and self._lookup.matched)

    def advance(self) -> None:
        """After each new token."""
        token, lookup = self._tokens[-1], self._lookup
        if self._layer_drafts:
            is_right = self._layer_drafts.pop(0) == token
            self._by_depth[self._depth].note(is_right)
            if not self._depth:
                self._of_layer.note(is_right)
            self._depth += 1
            if not is_right:
                self._layer_drafts.clear()
        if lookup:
            if lookup.matched:
                record = self._by_match[kind := _class_of(lookup.matched)]
                record.note(self._tokens[lookup.source] == token)
                self._match_chances[kind] = record.chance(_LOOKUP_CHANCES[kind])
            lookup.advance()

    def take_from_layer(self, drafts: Sequence[int]) -> None:
        """The draft layer's, for what follows the latest token."""
        self._layer_drafts, self._depth = list(drafts), 0

    def best(self, most: int) -> tuple[list[int], list[float]]:
        """Up to so many drafts, and for each the chance that it and all before it are right."""
        lookup, drafts = self._lookup, self._layer_drafts[:most]
        chances = self.layer_chances()[: len(drafts)] if drafts else []
        if lookup and lookup.matched and most:
            its = self._lookup_chances(lookup.matched, most)
            if not chances or its[0] > chances[0]:
                return lookup.drafts(most), its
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
        lookup = self._lookup
        return bool(lookup and self._lookup_chances(lookup.matched, WINDOW_TOKENS)[-1] > 0.5)

    def _lookup_chances(self, matched: int, count: int) -> list[float]:
        kinds = [*_CLASSES[matched : matched + count], *repeat(_CLASSES[-1], count)][:count]
        return list(accumulate(map(self._match_chances.__getitem__, kinds), mul))


def _class_of(matched: int) -> int:
    return _CLASSES[min(matched, len(_CLASSES) - 1)]
