"""What is drafted, and how much, with no model: a pass's time is a formula."""

from random import Random

import pytest

from strata_compile.engine.drafts.drafter import Drafter
from strata_compile.engine.drafts.pace import Pace
from strata_compile.runtime.model.steps import Verdict, accepted

FOLLOWING = list(range(7))


def chances_after(*passes):
    """Of a match of two tokens, after passes that each follow one and give these tokens."""
    guesses = Drafter("lookup", has_layer=False).guesses()
    for tokens in ([9], *passes):
        guesses.take(Verdict(tokens, [], 2, FOLLOWING))
    drafts, chances = guesses.best(3)
    assert drafts == FOLLOWING[:3]
    return [chances[0], chances[1] / chances[0], chances[2] / chances[1]]


def test_a_match_is_judged_by_each_token_up_to_the_first_that_differs():
    first, second, third = chances_after()
    later = chances_after([0, 9, 2])
    assert later[0] > first
    assert later[1] < second
    assert later[2] == pytest.approx(third)


@pytest.mark.parametrize(("matched", "expected"), [(0, [5, 6]), (2, [5, 6]), (32, [0, 1])])
def test_the_likelier_source_is_offered(matched, expected):
    guesses = Drafter("auto", has_layer=True).guesses()
    guesses.take(Verdict([9], [5, 6], matched, FOLLOWING if matched else []))
    assert guesses.best(2)[0] == expected


def speed_up(acceptance, row_cost, tokens=3000):
    """Over plain passes, and the most that one fixed length gives. Passes vary by a fifth, and slow down."""
    random, drafter, text, seconds, plain = Random(0), Drafter("mtp", has_layer=True), [0], 0.0, 0.0
    guesses = drafter.guesses()
    while len(text) < tokens:
        (drafts,), ahead = drafter.choose([guesses], [tokens])
        unit = 1 + len(text) / tokens
        taken = unit * (1 + row_cost * len(drafts) + 0.06 * ahead) * random.uniform(0.8, 1.2)
        drafter.paces[1].note(len(drafts), ahead, taken)
        seconds += taken
        given = [0] * accepted([0, *drafts], [0] * len(drafts))
        text += given
        plain += unit * len(given)
        guesses.take(Verdict(given, [int(random.random() >= acceptance) for _ in range(ahead)], 0, []))
    fixed = [sum(acceptance**n for n in range(k + 1)) / (1 + (row_cost + 0.06) * k) for k in range(8)]
    return plain / seconds, max(fixed)


@pytest.mark.parametrize("row_cost", [0.05, 0.2, 0.45, 0.9])
@pytest.mark.parametrize("acceptance", [0.05, 0.2, 0.62, 0.78, 0.95])
def test_the_window_finds_the_length_that_pays_down_to_none(acceptance, row_cost):
    found, best = speed_up(acceptance, row_cost)
    assert found > 0.9 * best


@pytest.mark.parametrize(("chance", "trials"), [(0.2, 4), (0.55, 16)])
def test_a_draft_that_is_far_from_paying_is_tried_seldom(chance, trials):
    pace, tried = Pace(1), 0
    pace._costs, pace._draft_cost = [1 + 0.5 * n for n in range(8)], 0.1
    for n in range(5 + 256):
        tried += pace.ahead([[chance**depth for depth in range(1, 8)]]) * (n >= 5)
        pace.note(0, 0, 1.0)
    assert tried == trials


@pytest.mark.parametrize(("seconds", "counted"), [(0.01, 0.5), (1.4, 1.4), (50, 2)])
def test_one_plain_pass_moves_the_usual_time_only_so_far(seconds, counted):
    pace = Pace(1)
    for each in [*[1.0] * 8, seconds]:
        pace.note(0, 0, each)
    assert pace._seconds == pytest.approx(1 + (counted - 1) / 8)


@pytest.mark.parametrize(("draft", "least", "most"), [(0, 0.9, 1), (1, 0, 0.1)])
def test_an_answer_starts_from_how_good_the_draft_layer_was_before(draft, least, most):
    drafter = Drafter("mtp", has_layer=True)
    earlier = drafter.guesses()
    for _ in range(100):
        earlier.take(Verdict([0], [draft], 0, []))
    assert least < drafter.guesses().layer_chances()[0] < most
