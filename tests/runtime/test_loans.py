"""Prompts that borrow expert slots, against the same model with every expert resident."""

import signal
from contextlib import suppress
from dataclasses import replace
from itertools import count, pairwise

import numpy as np
import pytest
from cuda.bindings import driver as cu

from strata_compile.formats.errors import InputError
from strata_compile.formats.kernels.batch import MOST_ROWS, Mode
from strata_compile.formats.models.generated.synthetic import geometry
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.runtime.cuda.transfers import host_memory
from strata_compile.runtime.cuda.vram import loan_terms
from strata_compile.runtime.cuda.vram.loan_terms import LoanTerms, Stock, loan_bytes, most_rows
from strata_compile.runtime.diagnostics.verify import random_tokens
from strata_compile.runtime.model.steps import Feed
from support.artifacts import machine_for
from support.graphs import RandomModel, apart
from support.stand_in.machines import devices_like_the_card_at_hand

pytestmark = pytest.mark.filterwarnings("ignore:Experts are copied")

SHAPE = RandomModel(windows=(None,) * 5, experts=12, top_k=3)
SLOT_BYTES = SHAPE.model.largest_slot_bytes
CHUNK, CONTEXT, HALF = 16, 64, 30
TOKENS = SHAPE.tokens(CONTEXT)
# Each list is a sequence. The loan grows, shrinks, goes back for a short prompt, and goes back for decoding.
STEPS = [[20, 40, 1], [40, 17, 3, 1], [16, 1]]


@pytest.fixture(autouse=True)
def _staging_for_few_rows(monkeypatch):
    monkeypatch.setattr(loan_terms, "LEAST_STAGING_PAIRS", 4)
    monkeypatch.setattr(loan_terms, "RING_SHARE", 1)


@pytest.fixture
def driver(stand_in):
    return stand_in(devices_like_the_card_at_hand(1))


def _load(*slot_limits, chunk_tokens=CHUNK, **options):
    return SHAPE.load("cuda", *slot_limits, context=CONTEXT, chunk_tokens=chunk_tokens, **options)


def _answers(model, steps=STEPS):
    logits = []
    for sizes in steps:
        sequence = model.new_sequence()
        try:
            for size in sizes:
                feed = Feed(sequence, TOKENS[model.length(sequence) :][:size], min(size, 9))
                logits += [*model.logits([feed], Mode.PROMPT if size > 1 else Mode.DECODE)]
        finally:
            model.free(sequence)
    return np.array(logits)


_all_resident = {}


def _expected(steps=STEPS):
    """A GPU's bits are not the emulator's."""
    key = cu.cuDriverGetVersion()[1], str(steps)
    if key not in _all_resident:
        with _load(chunk_tokens=CONTEXT) as model:
            _all_resident[key] = _answers(model, steps)
        assert np.isfinite(_all_resident[key]).all()
    return _all_resident[key]


def _slots(model):
    with model.experts.session.open() as backend:
        return {
            (layer.index, slot.expert): (slot.memory.view.address, slot.memory.read().tobytes())
            for layer in SHAPE.model.layers
            for slot in backend.slots(layer)
        }


def _totals(model):
    uses = model.experts.usage()
    return np.array([[use.hits, use.misses, use.fetched_bytes // SLOT_BYTES] for use in uses]).sum(axis=0)


@pytest.mark.parametrize(
    ("slots", "options"),
    [(HALF, {}), (HALF, {"static": True}), (22, {}), (HALF, {"chunk_tokens": CONTEXT})],
    ids=["swapping", "static", "nearly all lent", "staged alone"],
)
@pytest.mark.stand_in_sweep(slots=[22])
def test_a_borrowing_prompt_has_the_bits_of_one_that_fits(card, slots, options):
    expected = _expected()
    with _load(slots, **options) as model:
        assert model.most_rows == CONTEXT
        np.testing.assert_array_equal(_answers(model), expected)


def test_a_step_too_short_to_stage_still_borrows_its_pool(card, monkeypatch):
    monkeypatch.setattr(loan_terms, "LEAST_STAGING_PAIRS", 1000)
    expected = _expected([[40, 1]])
    with _load(HALF) as model:
        np.testing.assert_array_equal(_answers(model, [[40, 1]]), expected)


@pytest.mark.parametrize(
    ("shares", "peer_access"),
    [(None, "0"), (None, "1"), pytest.param("8,4", "1", marks=pytest.mark.gpu)],
)
@pytest.mark.sweep(peer_access=["1"])
def test_a_stage_that_holds_all_its_experts_lends_too(stand_in, monkeypatch, shares, peer_access):
    """It has no spare slots, pins nothing for decoding, and its kernels take an expert's id for its slot."""
    if shares:
        monkeypatch.setenv("STRATA_SHARE_CARD", shares)
    else:
        stand_in(devices_like_the_card_at_hand(2), peer_access=peer_access == "1")
    monkeypatch.setenv("STRATA_SPLIT_P2P", peer_access)
    expected = _expected([[40, 17, 1]])
    with _load(24, 13, layout="split", layer_split=(2,), chunk_tokens=8) as model:
        assert model.most_rows == 40  # all that 13 slots hold
        np.testing.assert_array_equal(_answers(model, [[40, 17, 1]]), expected)


@pytest.mark.stand_in_sweep(card=[])
def test_what_decoding_has_cached_survives(card):
    """The twin reads the same prompt in steps that borrow nothing, and must then swap just the same."""
    results = []
    for sizes in ([48], [8] * 6):
        with _load(HALF) as model:
            at_first = _slots(model)
            _answers(model, [[1] * 4])
            cached = _slots(model)
            assert cached.keys() != at_first.keys()
            _answers(model, [sizes])
            assert _slots(model) == cached
            _answers(model, [[2, 1, 1, 1]])
            results.append({key: contents for key, (_, contents) in _slots(model).items()})
    assert results[0] == results[1]


def test_a_static_plans_residents_stay_though_they_are_pinned_for_lending(card):
    with _load(HALF, static=True) as model:
        before = _slots(model)
        _answers(model, [[40, 1, 1, 1]])
        assert _slots(model) == before


def test_staged_and_lent_experts_count_as_misses(card):
    with _load(HALF) as model:
        before, sequence = _slots(model), model.new_sequence()
        routes = model.routes([Feed(sequence, TOKENS[:56], 0)], Mode.PROMPT)
        lent = model.experts.session.backend.loans._loans[0]._terms.lay_out(56).lent
        gone = {key for key, (address, _) in before.items() if lent.start - SLOT_BYTES < address < lent.stop}
        pairs = [(layer, int(expert)) for layer, ids in enumerate(routes) for expert in ids.ravel()]
        missed = [key for key in pairs if key in gone or key not in before]
        hits, misses, fetches = _totals(model)
    assert (hits, misses) == (len(pairs) - len(missed), len(missed))
    assert len(set(missed)) + len(gone) <= fetches <= HALF + 2 * len(gone)  # a staged one may go unused
    assert len(gone) > 56 * 3000 / SLOT_BYTES


def test_a_long_prompt_gives_back_once_and_a_short_one_borrows_nothing(card):
    def fetches(*steps):
        with _load(HALF) as model:
            for size in steps:
                _answers(model, [[size]])
            return _totals(model)[2]

    with _load(HALF) as model:
        resident = _slots(model).keys()
        routes = model.routes([Feed(model.new_sequence(), TOKENS[:12], 0)], Mode.PROMPT)
        used = {(layer, int(expert)) for layer, ids in enumerate(routes) for expert in ids.ravel()}
        assert _totals(model)[2] == len(used - resident)
    assert 2 * fetches(40) - fetches(40, 40) >= 40 * 3000 / SLOT_BYTES


def test_the_experts_serve_other_callers_between_steps(card):
    arguments = random_tokens(SHAPE.model, 9, np.arange(SHAPE.experts), np.random.default_rng(0))
    with _load(HALF) as model:
        experts, last = model.experts, SHAPE.model.layers[-1].index
        expected = experts.forward(last, *arguments)
        buffers = [experts.buffer(each) for each in (*arguments, np.zeros_like(expected))]
        _answers(model, [[40]])
        with experts.capture() as graph:
            experts.forward(last, *buffers[:3], out=buffers[3])
        _answers(model, [[40]])
        graph.replay()
        experts.check()
        np.testing.assert_array_equal(buffers[3].read(), expected)
        _answers(model, [[40]])
        np.testing.assert_array_equal(experts.forward(last, *arguments), expected)

        stream = experts.session.backend.runners[0].stream
        with pytest.raises(InputError, match="replay of your own graph"):
            stream.capture(lambda: experts.forward(last, *buffers[:3], out=buffers[3], stream=stream.handle))


def _launches(driver, model, rows):
    """A step's kernels as they were launched: each one's name, and its task."""
    ran = []
    driver.before_kernel = lambda launch: ran.append((launch.kernel.name, driver.work.running))
    _answers(model, [[rows]])
    return sorted(ran, key=lambda each: each[1].number)


def test_a_layers_misses_do_not_wait_for_the_layer_before_it(driver):
    with _load(HALF, chunk_tokens=CONTEXT) as model:
        launches = _launches(driver, model, CONTEXT)
    groups = [task for name, task in launches if name == "group"]
    fills = [task for name, task in launches if name.startswith("fill")]
    staged = [fill for fill in fills if fill.stream is fills[0].stream]
    assert len(staged) == len(groups) == 5
    for group, fill in zip(groups, staged[1:], strict=False):
        assert not fill.history >> group.number & 1


def test_an_expert_that_is_never_chosen_is_no_longer_fetched_ahead(card):
    """One token over and over takes the same few experts."""
    with _load(HALF, chunk_tokens=CONTEXT) as model:
        sequence, fetches = model.new_sequence(), [0]
        for _ in range(3):
            routes = model.routes([Feed(sequence, [7] * 24, 0)], Mode.PROMPT)
            model.commit(sequence, 0)
            fetches.append(_totals(model)[2])
        used = {(layer, int(expert)) for layer, ids in enumerate(routes) for expert in ids.ravel()}
        assert fetches[3] - fetches[2] == len(used - _slots(model).keys()) < fetches[1]


class _CutShortError(Exception):
    pass


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_step_that_is_cut_short_leaves_a_debt_that_is_paid(driver, stride):
    """At the copies of a loan that is made, shrunk and returned."""
    expected, steps = _expected([[17, 1]]), [[24, 17, 1]]
    with _load(HALF) as model:
        for number in count(1, stride):
            calls = count()

            def cut(name, number=number, calls=calls):
                if name in ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync") and next(calls) == number:
                    raise _CutShortError

            driver.before_call = cut
            with suppress(_CutShortError):
                _answers(model, steps)
                break
            driver.before_call = lambda _name: None
            np.testing.assert_array_equal(_answers(model, [[17, 1]]), expected)
        assert number > 8


def test_fills_that_are_under_way_end_before_the_slots_go_back(driver):
    with _load(HALF) as model:
        before, downloads = _slots(model), count()

        def cut(name):  # the tables are read first, and then each layer's routes
            if name == "cuMemcpyDtoHAsync" and next(downloads) == 1:
                raise _CutShortError

        driver.before_call = cut
        with pytest.raises(_CutShortError):
            model.routes([Feed(model.new_sequence(), TOKENS[:40], 0)], Mode.PROMPT)
        assert _slots(model) == before


def test_ctrl_c_in_a_borrowing_step(driver):
    expected, handler = _expected([[17, 1]]), signal.signal(signal.SIGINT, signal.default_int_handler)
    with _load(HALF) as model:
        launches = count()
        driver.before_call = lambda name: (
            name == "cuLaunchKernelEx" and next(launches) == 30 and signal.raise_signal(signal.SIGINT)
        )
        try:
            with pytest.raises(KeyboardInterrupt):
                model.logits([Feed(sequence := model.new_sequence(), TOKENS[:40])], Mode.PROMPT)
        finally:
            signal.signal(signal.SIGINT, handler)
        model.free(sequence)
        np.testing.assert_array_equal(_answers(model, [[17, 1]]), expected)


def test_a_loan_takes_no_memory(driver):
    with _load(HALF) as model:
        allocations = driver.allocations
        _answers(model, [[CONTEXT]])
        assert driver.allocations == allocations


def test_only_pinned_experts_are_lent(card, monkeypatch):
    expected = _expected([[32, 1]])
    monkeypatch.setattr(host_memory, "pinnable_bytes", lambda *_: (HALF + 13) * SLOT_BYTES)
    with pytest.warns(UserWarning, match="prompts can borrow"):
        model = _load(HALF, static=True)
    with model:
        assert model.most_rows == 40
        np.testing.assert_array_equal(_answers(model, [[32, 1]]), expected)


def test_the_cpu_computes_what_is_not_pinned_beside_staged_experts(card, monkeypatch):
    expected = _expected([[32, 1]])
    monkeypatch.setattr(host_memory, "pinnable_bytes", lambda *_: 20 * SLOT_BYTES)
    with pytest.warns(UserWarning, match="The CPU will compute 10"):
        model = _load(HALF, chunk_tokens=CONTEXT)
    with model:
        assert apart(_answers(model, [[32, 1]]), expected).max() < 0.005
        assert sum(use.cpu_misses for use in model.experts.usage())


@pytest.mark.parametrize(
    ("slots", "options"),
    [((None,), {}), ((57,), {}), ((HALF,), {"cpu_share": 1}), ((15, 15), {"layout": "peer"})],
    ids=["all resident", "few misses", "nothing streams", "peers"],
)
def test_steps_stay_as_planned_where_a_loan_would_not_pay(stand_in, slots, options):
    stand_in(devices_like_the_card_at_hand(len(slots)))
    with _load(*slots, **options) as model:
        assert model.most_rows == CHUNK


@pytest.mark.parametrize("seed", range(20))
def test_buffers_lie_apart_in_the_own_pool_or_in_the_run_that_can_be_lent(seed):
    rng = np.random.default_rng(seed)
    types = [(name,) * 3 for name in rng.choice(["Q4_0", "Q8_0", "F16"], 6)]
    model = geometry(256, 64, 2, types, experts=16)
    options = PlanOptions(cpu_share=0, static=bool(seed % 2))
    manifest = plan(model, machine_for(int(rng.integers(8, 90))), options=options)
    manifest = replace(manifest, settings=replace(manifest.settings, chunk_tokens=32))
    row_bytes, arena, (card,) = 32 * int(rng.integers(50, 400)), 1 << 40, manifest.cards
    own = range(1 << 30, (1 << 30) + 32 * row_bytes)
    misses = np.array([len(held.on_host) for held in card.layers])
    run = range(arena + 256 * int(rng.integers(card.arena_bytes // 512)), arena + card.arena_bytes)
    stock = Stock(run, misses, np.array([layer.slot_bytes for layer in model.layers]), card.spare_slots > 0)
    terms = LoanTerms(model, row_bytes, own, stock)

    most = most_rows(manifest, [terms])
    assert 32 <= most <= MOST_ROWS
    for rows in {*range(1, most, 7), most}:
        if not (layout := terms.lay_out(rows)):
            assert rows <= 32
            continue
        spans = [range(layout.pool, layout.pool + -(-rows // 8) * 8 * row_bytes), layout.jobs, layout.spares]
        spans += [range(slot, slot + model.largest_slot_bytes) for slot in layout.ring]
        for span in filter(None, spans):
            assert span.start % 256 == 0
            assert any(span.start in home and span.stop - 1 in home for home in (own, layout.lent))
        assert run.start <= layout.lent.start and layout.lent.stop == run.stop
        assert rows < most or len(layout.lent) <= loan_bytes(manifest, [terms])[0]
        ordered = sorted(filter(None, spans), key=lambda span: span.start)
        assert all(low.stop <= high.start for low, high in pairwise(ordered))


def test_a_short_prompt_streams_through_the_room_that_it_leaves_in_the_pool(card, monkeypatch):
    monkeypatch.setattr(loan_terms, "_STREAMING_ROUNDS", 2)
    steps, used = [[9, 1, 12, 1]], []
    with _load(10, chunk_tokens=CONTEXT) as model:
        (runner,) = model.experts.session.backend.runners.values()
        write_rows = runner.write_rows

        def watched(arguments, stream, *, early):
            used.append((arguments.first_spare, arguments.spares))
            write_rows(arguments, stream, early=early)

        monkeypatch.setattr(runner, "write_rows", watched)
        answers, (first, count) = _answers(model, steps), used[0]
        assert count > len(runner.spares)
        assert runner.pool < first < first + count * SLOT_BYTES <= runner.pool + runner.pool_bytes
    np.testing.assert_array_equal(answers, _expected(steps))
