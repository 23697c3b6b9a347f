"""What is drafted, and how much, with no model: a pass's time is a formula."""

from random import Random

import pytest

from strata_compile.engine.drafts.drafter import Drafter
from strata_compile.engine.drafts.lookup import PromptLookup


def drafts_after(prompt, answer=()):
    lookup = PromptLookup(tokens := list(prompt))
    for token in answer:
        tokens.append(token)
        lookup.advance()
    return lookup.drafts(4)


@pytest.mark.parametrize("known", [1, 9, 99])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([7], []),
        ([1, 2, 3, 4, 5, 6, 9, 3], []),
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [3, 4, 5, 6]),
        (
            [1, 2, 3, 4, 5, 6, 7, 0, 4, 5, 8, 9, 1, 2, 3, 4, 5],
            [6, 7, 0, 4],
        ),  # the longer match, not the later
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([0, 0, 0], [0, 0, 0, 0]),
    ],
)
def test_look_up_is_the_same_in_the_prompt_and_in_the_answer(text, expected, known):
    assert drafts_after(text[:known], text[known:]) == expected


def test_an_edit_is_followed_past_its_change():
    code = Random(0).sample(range(150_000), 5000)
    assert drafts_after(code, [*code[100:200], 150_001, *code[201:203]]) == code[203:207]


def speed_up(acceptance, row_cost, tokens=3000):
    """Over plain passes, and the most that one fixed length gives. Passes vary by a fifth, and slow down."""
    random, drafter, text, seconds, plain = Random(0), Drafter("mtp", has_layer=True), [0], 0.0, 0.0
    guesses = drafter.guesses(text)
    while len(text) < tokens:
        (drafts,), ahead = drafter.choose([guesses], [tokens])
        unit = 1 + len(text) / tokens
        taken = unit * (1 + row_cost * len(drafts) + 0.06 * ahead) * random.uniform(0.8, 1.2)
        drafter.paces[1].note(len(drafts), ahead, taken)
        seconds += taken
        for draft in [*drafts, None]:
            text.append(0)
            guesses.advance()
            plain += unit
            if draft != 0:
                break
        guesses.take_from_layer([int(random.random() >= acceptance) for _ in range(ahead)])
    fixed = [sum(acceptance**n for n in range(k + 1)) / (1 + (row_cost + 0.06) * k) for k in range(8)]
    return plain / seconds, max(fixed)


@pytest.mark.parametrize("row_cost", [0.05, 0.2, 0.45, 0.9])
@pytest.mark.parametrize("acceptance", [0.05, 0.2, 0.62, 0.78, 0.95])
def test_the_window_finds_the_length_that_pays_down_to_none(acceptance, row_cost):
    found, best = speed_up(acceptance, row_cost)
    assert found > 0.9 * best


@pytest.mark.parametrize(("draft", "least", "most"), [(0, 0.9, 1), (1, 0, 0.1)])
def test_an_answer_starts_from_how_good_the_draft_layer_was_before(draft, least, most):
    drafter = Drafter("mtp", has_layer=True)
    earlier = drafter.guesses(text := [0])
    for _ in range(100):
        earlier.take_from_layer([draft])
        text.append(0)
        earlier.advance()
    assert least < drafter.guesses([0]).layer_chances()[0] < most
