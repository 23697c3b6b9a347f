"""A prompt's chunks in the stages of a split at once. On a GPU the cards are shares of it."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from strata_compile.engine.decoder import Request
from strata_compile.formats.errors import StrataError
from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.cuda.executor import CudaExecutor
from strata_compile.runtime.cuda.vram import loan_terms
from strata_compile.runtime.model.chunks import RowCost, flowing_chunks
from strata_compile.runtime.model.steps import Draw, Feed
from support.graphs import DELTA, RandomModel
from support.scheduling import answer, logged_steps, scheduler_of
from support.stand_in.machines import devices_like_the_card_at_hand, use_several_cards

SHAPE = RandomModel(windows=(None,) * 3)
SLIDING = replace(SHAPE, windows=(None, 8, 8))
FLASH_NEXT = RandomModel(
    windows=(DELTA, None, DELTA), gated=True, shared_expert=True, turning=0.25, streams=4,
    index=(4, 32, 4, 3), ngrams=("F16", 8),
)  # fmt: skip
TOKENS = SHAPE.tokens(700)
# Slot limits by card, for 3 layers of 6 experts, and the first layer of each later card.
TWO, THREE = ((6, 3), (2,)), ((3, 6, 3), (1, 2))


@pytest.fixture(
    params=[
        pytest.param((None, "0"), id="stand-in, host"),
        pytest.param((None, "1"), id="stand-in, peer access", marks=pytest.mark.exhaustive),
        pytest.param(("8,4,4", "0"), id="green, host", marks=pytest.mark.gpu),
        pytest.param(("8,4,4", "1"), id="green, peer access", marks=pytest.mark.gpu),
    ]
)
def _cards(request, stand_in, monkeypatch):
    use_several_cards(*request.param, stand_in, monkeypatch)


@pytest.fixture
def driver(stand_in):
    return stand_in(devices_like_the_card_at_hand(3))


def split(shape, layout=TWO, **options):
    return shape.load("cuda", *layout[0], layout="split", layer_split=layout[1], **options)


def read(model, cuts, *, goes_on=True, between=lambda: None):
    """The logits after the prompt, and those of a token that follows it."""
    sequence = model.new_sequence()
    for start, end in pairwise(cuts[:-1]):
        model.logits([Feed(sequence, TOKENS[start:end], 0)], Mode.PROMPT, goes_on=goes_on)
        between()
    last = model.logits([Feed(sequence, TOKENS[cuts[-2] : cuts[-1]], 2)], Mode.PROMPT)
    logits = np.vstack([last, model.logits([Feed(sequence, [1])], Mode.DECODE)])
    model.free(sequence)
    assert np.isfinite(logits).all()
    return logits


@pytest.mark.usefixtures("_cards")
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        pytest.param(SLIDING, THREE, id="sliding windows"),
        pytest.param(FLASH_NEXT, TWO, id="states and n-grams", marks=pytest.mark.exhaustive),
    ],
)
def test_overlapping_chunks_give_one_cards_bits(shape, layout):
    cuts = [0, 32, 128, 160, 256, 270]
    with shape.load("cuda") as one:
        expected = read(one, cuts, goes_on=False)
    with split(shape, layout) as model:
        np.testing.assert_array_equal(read(model, cuts), expected)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("_cards")
@pytest.mark.parametrize("looks", [False, True])
def test_chunks_overlap_in_borrowed_slots_which_a_look_at_the_counts_takes_back(looks, monkeypatch):
    monkeypatch.setattr(loan_terms, "LEAST_STAGING_PAIRS", 4)
    monkeypatch.setattr(loan_terms, "RING_SHARE", 1)
    shape, cuts = replace(SHAPE, windows=(None,) * 2, ffn=1024, experts=8), [0, 24, 32, 72, 100]
    with shape.load("cuda") as one:
        expected = read(one, cuts, goes_on=False)
    with split(shape, ((6, 6), (1,)), chunk_tokens=8) as model:
        assert model.most_rows >= 40
        found = read(model, cuts, between=model.experts.usage if looks else lambda: None)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("_cards")
def test_pages_may_take_slots_while_chunks_are_under_way():
    shape, cuts = replace(SHAPE, windows=(None,) * 2, ffn=1024, experts=8), [0, 50, 100, 150, 200]
    with shape.load("cuda") as one:
        expected = read(one, cuts, goes_on=False)
    with split(shape, ((6, 6), (1,)), context=64, trained=512, unused_bytes=0) as model:
        np.testing.assert_array_equal(read(model, cuts), expected)
        assert model.displaces_experts


def test_a_later_stage_keeps_its_table_until_its_chunks_are_through(driver):
    """Pages are published by place, for all sequences, and the first one's window has left its first page."""

    def logits(model, goes_on):
        first, second = model.new_sequence(), model.new_sequence()
        for sequence, count in (first, 60), (first, 40), (second, 5):
            model.logits([Feed(sequence, TOKENS[:count], 0)], Mode.PROMPT, goes_on=goes_on)
        return [model.logits([Feed(sequence, [1])], Mode.DECODE) for sequence in (first, second)]

    shape = replace(SHAPE, windows=(None, 8, None))
    with split(shape, THREE, sequences=2) as one, split(shape, THREE, sequences=2) as other:
        np.testing.assert_array_equal(logits(one, True), logits(other, False))


@pytest.mark.parametrize("goes_on", [False, True])
def test_both_cards_multiply_and_stream_with_no_order_between_them(goes_on, driver):
    ran = []
    with split(SHAPE) as model:
        driver.before_kernel = lambda launch: ran.append((launch.kernel.name, driver.work.running))
        read(model, [0, 16, 32, 48], goes_on=goes_on)

    def unordered(word):
        first, second = (
            [task for name, task in ran if word in name and task.device is device]
            for device in driver.devices[:2]
        )
        assert first and second
        return any(
            not (a.history >> b.number & 1 or b.history >> a.number & 1) for a in first for b in second
        )

    assert [unordered("fill"), unordered("gate_up")] == [goes_on] * 2


def test_launches_alternate_between_the_cards(driver, monkeypatch):
    """A card's queue is finite, so all of one's and then all of the other's would not overlap."""
    with split(replace(SHAPE, windows=(None,) * 4), ((6, 6), (2,))) as model:
        backend, layers, sequence = model.experts.session.backend, [], model.new_sequence()
        launch = backend.launch
        monkeypatch.setattr(backend, "launch", lambda call: (layers.append(call.layer.index), launch(call)))
        for outputs in (0, 1):
            model.logits([Feed(sequence, TOKENS[:9], outputs)], Mode.PROMPT, goes_on=True)
    assert layers in ([0, 1, 2, 0, 3, 1, 2, 3], [0, 1, 0, 2, 1, 3, 2, 3])


def test_what_is_kept_or_run_between_two_chunks_has_been_through_all_stages(driver):
    def between_chunks(model, goes_on):
        sequence, other, kept = model.new_sequence(), model.new_sequence(), []
        for n, look in enumerate(
            [
                lambda: model.logits([Feed(other, [3])], Mode.DECODE),
                lambda: model.logits([Feed(model.fork(sequence), [3])], Mode.DECODE),
                lambda: model.save_pages(model.hold(sequence, 0, 1))[0],
                lambda: model.sample([Feed(sequence, [3])], Mode.PROMPT, [Draw(temperature=1, uniform=0.5)]),
            ]
        ):
            model.logits([Feed(sequence, TOKENS[22 * n :][:22], 0)], Mode.PROMPT, goes_on=goes_on)
            kept.append(look())
        return kept

    with split(SHAPE, THREE, sequences=3) as model:
        expected = between_chunks(model, False)
    with split(SHAPE, THREE, sequences=3) as model:
        for found, each in zip(between_chunks(model, True), expected, strict=True):
            np.testing.assert_array_equal(found, each)


@pytest.mark.parametrize("in_a_look", [False, True])
def test_a_failure_takes_back_the_chunks_that_were_under_way(in_a_look, driver, monkeypatch):
    def fail(_call):
        raise StrataError("refused")

    with split(SHAPE) as model:
        expected, sequence = read(model, [0, 60, 70, 80]), model.new_sequence()
        for start, end in (0, 60), (60, 70):
            model.logits([Feed(sequence, TOKENS[start:end], 0)], Mode.PROMPT, goes_on=True)
        feeds = [Feed(sequence, TOKENS[70:80], 0)]
        with monkeypatch.context() as patch, pytest.raises(StrataError, match="refused"):
            patch.setattr(model.experts.session.backend, "launch", fail)
            model.experts.usage() if in_a_look else model.logits(feeds, Mode.PROMPT, goes_on=True)
        if in_a_look:
            with pytest.raises(StrataError, match="An earlier chunk of the prompt has failed: refused"):
                model.logits(feeds, Mode.PROMPT, goes_on=True)
        assert model.length(sequence) == 60
        np.testing.assert_array_equal(
            model.logits([Feed(sequence, TOKENS[60:80], 2)], Mode.PROMPT), expected[:2]
        )


def test_the_scheduler_lets_a_lone_prompt_flow(driver, monkeypatch):
    monkeypatch.setattr(CudaExecutor, "least_rows", 16)
    with SHAPE.load("cuda") as one:
        steps, (_, expected) = logged_steps(one), answer(scheduler_of(one), TOKENS[:65], 3)
        assert steps[0] == (Mode.PROMPT, [64])
    with split(SHAPE) as model:
        steps, under_way = logged_steps(model), []
        take_in = model._executor._flow._take_in
        model._executor._flow._take_in = lambda chunk: (under_way.append(len(chunk.rows)), take_in(chunk))[1]
        assert answer(scheduler_of(model), TOKENS[:65], 3)[1] == expected
    assert steps[:4] == [(Mode.PROMPT, [16])] * 4
    assert under_way == [0, 1, 0, 1, 0, 1, 0, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [SHAPE, SLIDING], ids=["full attention", "sliding windows"])
def test_a_flowing_prompt_may_be_given_up_or_joined_by_another(shape, driver, monkeypatch):
    monkeypatch.setattr(CudaExecutor, "least_rows", 16)
    monkeypatch.setattr("strata_compile.engine.scheduler._PROMPT_SPACING", 32)

    def answers(model):
        scheduler, tokens = scheduler_of(model), defaultdict(list)
        scheduler.add(given_up := Request(TOKENS[:100], 3))
        assert [scheduler.step() for _ in range(2)] == [[], []]
        scheduler.end(given_up)
        scheduler.add(again := Request(TOKENS[:150], 3))
        scheduler.step()
        scheduler.add(other := Request(TOKENS[200:240], 3))
        while scheduler.is_busy:
            for request, token in scheduler.step():
                tokens[request].append(token)
        assert again.reused_tokens > 0
        return tokens[again], tokens[other]

    with shape.load("cuda", sequences=2, chunk_tokens=32) as one:
        expected = answers(one)
        assert one.overlapping_tokens == 0
    with split(shape, sequences=2, chunk_tokens=32) as model:
        assert answers(model) == expected
        stretches = scheduler_of(model)._stretches(TOKENS[:129], 0)
    assert [each.end for each in stretches] == ([64, 128] if shape is SLIDING else [128])


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("unit", [1, 32])
def test_chunks_take_equal_times_within_their_bounds_however_often_they_are_asked_for(stages, unit):
    cost, sizes = RowCost(15_000, 1), range(512, 4097, unit)
    for prompt in (range(1), range(1100), range(4200), range(16_384), range(9000, 30_001), range(131_072)):
        chunks = flowing_chunks(cost, prompt, prompt.start, stages, sizes)
        rows = [end - start for start, end in chunks]
        assert sum(rows) == len(prompt) and max(rows) <= 4096 and min(rows) >= min(512, len(prompt))
        assert not any(count % unit for count in rows[:-1])
        assert all(
            flowing_chunks(cost, prompt, a, stages, sizes) == chunks[n:] for n, (a, _) in enumerate(chunks)
        )
    times = [cost.between(*each) for each in flowing_chunks(cost, range(16_384), 0, stages, sizes)]
    assert stages * sum(times) / (sum(times) + (stages - 1) * max(times)) > 0.87 * stages
