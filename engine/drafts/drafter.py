"""Chooses each pass's drafts."""

from collections.abc import Sequence
from operator import attrgetter

from strata_compile.engine.drafts.guesses import Acceptance, Guesses
from strata_compile.engine.drafts.pace import Pace
from strata_compile.formats.errors import InputError
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.plans.draft_sources import DraftSource

_MATCHED = attrgetter("matched")


class Drafter:
    def __init__(self, source: DraftSource, *, has_layer: bool) -> None:
        if source == "mtp" and not has_layer:
            raise InputError(
                "This model was planned without an MTP layer, so it cannot draft with one.\n"
                "Build it again with --draft mtp, or draft by look-up."
            )
        self.looks_up, self._uses_layer = (
            source in ("auto", "lookup"),
            has_layer and source in ("auto", "mtp"),
        )
        self.is_on = self.looks_up or self._uses_layer
        self.paces = {count: Pace(count) for count in range(1, WINDOW_TOKENS + 1)}  # by sequences
        self._of_layer = Acceptance()

    def guesses(self) -> Guesses:
        return Guesses(self._of_layer)

    def may_draft(self, answers: Sequence[Guesses]) -> bool:
        return self._uses_layer or any(map(_MATCHED, answers))

    def choose(self, answers: Sequence[Guesses], wanted: Sequence[int]) -> tuple[list[list[int]], int]:
        """Each answer's drafts, and how many more the draft layer is to make for each. `wanted` is how
        many tokens an answer may still have. The likeliest drafts share the window, whoever's they are."""
        pace, room, ahead = self.paces[len(answers)], WINDOW_TOKENS - len(answers), 0
        if self._uses_layer and not all(each.will_look_up() for each in answers):
            ahead = pace.ahead([each.layer_chances() for each in answers])
        if len(answers) == 1:  # there is nothing to rank, and the card is waiting
            tokens, chances = answers[0].best(min(room, wanted[0] - 1))
            return [tokens and tokens[: pace.window(chances, ahead)]], ahead
        offers = [each.best(min(room, left - 1)) for each, left in zip(answers, wanted, strict=True)]
        counts = [0] * len(answers)
        if ranked := [(chance, n) for n, (_, chances) in enumerate(offers) for chance in chances]:
            ranked.sort(reverse=True)
            for _, n in ranked[: pace.window([chance for chance, _ in ranked[:room]], ahead)]:
                counts[n] += 1
        return [tokens[:count] for (tokens, _), count in zip(offers, counts, strict=True)], ahead
