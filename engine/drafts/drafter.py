"""Chooses each pass's drafts."""

from collections.abc import Sequence

from strata_compile.engine.drafts.guesses import Acceptance, Guesses
from strata_compile.engine.drafts.pace import Pace
from strata_compile.formats.errors import InputError
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.plans.draft_sources import DraftSource


class Drafter:
    def __init__(self, source: DraftSource, *, has_layer: bool) -> None:
        if source == "mtp" and not has_layer:
            raise InputError(
                "This model was planned without an MTP layer, so it cannot draft with one.\n"
                "Build it again with --draft mtp, or draft by look-up."
            )
        self._looks_up, self._uses_layer = (
            source in ("auto", "lookup"),
            has_layer and source in ("auto", "mtp"),
        )
        self.is_on = self._looks_up or self._uses_layer
        self.paces = {count: Pace(count) for count in range(1, WINDOW_TOKENS + 1)}  # by sequences
        self._of_layer = Acceptance()

    def guesses(self, tokens: list[int]) -> Guesses | None:
        return Guesses(tokens, self._of_layer, looks_up=self._looks_up) if self.is_on else None

    def choose(self, answers: Sequence[Guesses], wanted: Sequence[int]) -> tuple[list[list[int]], int]:
        """Each answer's drafts, and how many more the draft layer is to make for each. `wanted` is how
        many tokens an answer may still have. The likeliest drafts share the window, whoever's they are."""
        if not (self._uses_layer or any(each.has_match for each in answers)):
            return [[] for _ in answers], 0
        pace, room, ahead = self.paces[len(answers)], WINDOW_TOKENS - len(answers), 0
        if self._uses_layer and not all(each.will_look_up() for each in answers):
            ahead = pace.ahead([each.layer_chances() for each in answers])
        offers = [each.best(min(room, left - 1)) for each, left in zip(answers, wanted, strict=True)]
        counts = [0] * len(answers)
        if ranked := [(chance, n) for n, (_, chances) in enumerate(offers) for chance in chances]:
            ranked.sort(reverse=True)
            for _, n in ranked[: pace.window([chance for chance, _ in ranked[:room]], ahead)]:
                counts[n] += 1
        return [tokens[:count] for (tokens, _), count in zip(offers, counts, strict=True)], ahead
