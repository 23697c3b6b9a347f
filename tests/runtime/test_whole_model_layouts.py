"""A whole model on several cards. On a GPU they are shares of it."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.model.steps import Bias, Draw, Feed
from support.feeding import EXACT, skip
from support.graphs import DELTA, RandomModel, apart
from support.stand_in.machines import use_several_cards

SHAPE = RandomModel(windows=(None,) * 3)
HYBRID = RandomModel(windows=(DELTA, None, DELTA), gated=True, shared_expert=True, turning=0.25)
FLASH_NEXT = replace(HYBRID, streams=4, index=(4, 32, 4, 3), ngrams=("F16", 8))
SUMMARIES = RandomModel(
    windows=(8, DELTA, 8), blocks=(4, 0, 16), index=(20, 32, 4, 3), head_dim=128, streams=4, sinkhorn=True,
    by_channel=True, delta_heads=(2, 2, 32), hashed_layers=3,
)  # fmt: skip
PLAIN_FIRST = replace(SHAPE, plain_layers=1, router=(1, 1))
# Slot limits by card, for 3 layers of 6 experts, and the plan's options.
LAYOUTS = {
    "peers": ((9, 9), {"policy": "capacity-aware"}),
    "peers with misses": ((4, 4, 4), {"layout": "peer", "cards": {"miss_us": 500}}),  # so that all three pay
    "split": ((12, 6), {"layout": "split", "layer_split": (2,)}),
    "three stages with misses": ((6, 3, 6), {"layout": "split", "layer_split": (1, 2)}),
}


@pytest.fixture(
    params=[
        pytest.param((None, "0"), id="stand-in, host"),
        pytest.param((None, "1"), id="stand-in, peer access"),
        pytest.param(("8,4,4", "0"), id="green, host", marks=pytest.mark.gpu),
        pytest.param(("8,4,4", "1"), id="green, peer access", marks=pytest.mark.gpu),
        pytest.param(("all,all,all", "0"), id="separate contexts", marks=pytest.mark.gpu),
    ]
)
def _cards(request, stand_in, monkeypatch):
    use_several_cards(*request.param, stand_in, monkeypatch)


def _answers(model):
    sequence, tokens = model.new_sequence(), SHAPE.tokens(30)
    steps = [(20, Mode.PROMPT), (3, Mode.PROMPT), (1, Mode.DECODE), (1, Mode.DECODE), (4, Mode.VERIFY)]
    logits = []
    for count, mode in steps:
        logits += [*model.logits([Feed(sequence, tokens[model.length(sequence) :][:count])], mode)]
    every_eighth = Draw(allowed=lambda: np.full(SHAPE.vocabulary // 8, 1, np.uint8))
    feeds = [Feed(sequence, tokens[-1:])]
    return np.array(logits), [model.sample(feeds, Mode.DECODE, [draw]) for draw in (Draw(), every_eighth)]


@pytest.mark.usefixtures("_cards")
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *(pytest.param(SHAPE, layout, id=layout) for layout in LAYOUTS),
        pytest.param(HYBRID, "three stages with misses", id="stages without attention"),
        *(pytest.param(PLAIN_FIRST, layout, id=f"plain first, {layout}") for layout in list(LAYOUTS)[1:]),
        *(pytest.param(FLASH_NEXT, layout, id=f"streams, {layout}") for layout in list(LAYOUTS)[1::2]),
        pytest.param(SUMMARIES, "three stages with misses", id="summaries and hashed routers"),
    ],
)
@pytest.mark.stand_in_sweep(layout=["peers with misses", "three stages with misses"], shape=[SHAPE, HYBRID])
def test_every_layout_gives_one_cards_bits(shape, layout):
    slot_limits, options = LAYOUTS[layout]
    with shape.load("cuda") as one:
        logits, tokens = _answers(one)
    with shape.load("cuda", *slot_limits, **options) as several:
        assert len(several.experts.residency) == len(slot_limits)
        theirs = _answers(several)
    assert np.isfinite(logits).all()
    np.testing.assert_array_equal(theirs[0], logits)
    assert theirs[1] == tokens


@pytest.mark.usefixtures("_cards")
@pytest.mark.parametrize("layout", ["peers with misses", "split", "three stages with misses"])
def test_several_cards_draft_as_one_does(layout):
    """In a split, the draft layer has a card to itself."""
    shape, (slot_limits, options) = replace(HYBRID, windows=(DELTA, None), draft=True), LAYOUTS[layout]
    tokens = [*shape.tokens(15), 8, 8, 5, 6, 8]
    eight = Draw(bias=Bias(np.array([8]), np.float32([99])))
    with shape.load("cuda", *slot_limits, **options) as model:
        skip(model, sequence := model.new_sequence(), tokens[:-1])
        model.write_history(sequence, tokens)
        (verdict,) = model.verify([Feed(sequence, tokens[-1:])], [eight], looks_up=True)
        assert (verdict.matched, verdict.following[:2]) == (2, [5, 6])
        tokens += verdict.tokens
        for draw in (Draw(), Draw(allowed=lambda: np.full(shape.vocabulary // 8, 1, np.uint8))):
            (verdict,) = model.verify([Feed(sequence, [tokens[-1], 1], 2)], [draw] * 2, 2)
            tokens += verdict.tokens
            assert apart(model.draft_logits(1), shape.draft_logits(tokens, verdict.drafts[:1])[None]) < EXACT


@pytest.mark.usefixtures("_cards")
@pytest.mark.parametrize("layout", ["peers with misses", "three stages with misses"])
@pytest.mark.stand_in_sweep(layout=["peers with misses"])
def test_cards_that_balance_their_misses_give_one_cards_logits(layout):
    slot_limits, options = LAYOUTS[layout]
    with HYBRID.load("cuda") as one:
        logits, _ = _answers(one)
    with HYBRID.load("cuda", *slot_limits, cpu_share=0.5, balances=True, **options) as several:
        assert apart(_answers(several)[0], logits).max() < 0.02
        assert any(use.cpu_misses for use in several.experts.usage())
