"""Hyper-connections, chosen blocks and the n-gram table on each back end, against float64."""

import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from strata_compile.formats.graph.checks import graph_fault
from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.model.steps import Feed
from support.feeding import EXACT, ROUNDED, every_regime, read, require_close, skip
from support.graphs import BOUNDARY, DELTA, RandomModel, apart

ALL = RandomModel(
    windows=(None, DELTA), gated=True, shared_expert=True, turning=0.25, gating="sigmoid",
    streams=4, index=(4, 32, 4, 6), ngrams=("F16", 8),
)  # fmt: skip
SHAPES = {
    "all": ALL,
    "odd": RandomModel(
        hidden=96, heads=20, kv_heads=1, head_dim=40, windows=(None,), turning=0.4, taps=2, biases=True,
        streams=3, mix=(96, "F32", "BF16"), index=(3, 24, 1, 21), ngrams=("F32", 24),
    ),
    "quantised": replace(
        ALL, hidden=256, heads=12, kv_heads=1, head_dim=256, top_k=6, windows=(None,),
        mix=(64, "Q6_K", "Q8_0"), index=(4, 128, 8, 40), ngrams=("IQ4_NL", 160),
    ),
}  # fmt: skip


def tokens_of(shape, count, seed=0):
    """With boundaries alone, side by side and two apart."""
    tokens = shape.tokens(count, seed)
    return [BOUNDARY if n % 13 in (3, 4, 9, 11) else token for n, token in enumerate(tokens)]


@pytest.mark.parametrize(("name", "length"), [("all", 17), ("all", 90), ("odd", 70), ("quantised", 40)])
@pytest.mark.stand_in_sweep(name=["all"], length=[90])
def test_every_regime_gives_the_graphs_logits(backend, name, length):
    shape = SHAPES[name]
    tokens = tokens_of(shape, length)
    assert graph_fault(shape.graph) is None
    with shape.load(backend) as model:
        bound = ROUNDED if name == "quantised" else EXACT
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], bound)


@pytest.mark.parametrize("path", ["sm_61", "sm_75"])
@pytest.mark.stand_in_sweep(path=[])
def test_so_does_an_older_cards_code(backend, path):
    if backend == "cpu":
        pytest.skip("it is about a card's code")
    tokens = tokens_of(ALL, 40)
    with ALL.load(backend, path=path) as model:
        require_close(every_regime(model, tokens), ALL.logits(tokens)[-16:], EXACT)


@pytest.mark.stand_in_sweep(backend=[])
def test_a_long_context_is_sliced_and_pruned(backend):
    """More tiles are chosen than there are slices."""
    shape = RandomModel(windows=(None,), heads=2, kv_heads=1, index=(4, 32, 8, 132), top_k=6, turning=0.25)
    tokens = shape.tokens(1150)
    with shape.load(backend, context=1200, chunk_tokens=600) as model:
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], EXACT)


def test_the_choice_of_blocks_shows_in_the_logits():
    tokens, roomy = tokens_of(ALL, 90), replace(ALL, index=(4, 32, 4, 100))
    assert apart(ALL.logits(tokens), roomy.logits(tokens))[-16:].min() > 10 * EXACT


def test_a_prompt_may_be_cut_anywhere_and_share_its_steps(backend):
    tokens, other = tokens_of(ALL, 58), tokens_of(ALL, 43, seed=1)
    with ALL.load(backend, sequences=2) as model:
        sequence, stranger = model.new_sequence(), model.new_sequence()
        model.expect(sequence, tokens)
        for own, theirs in zip(
            np.split(tokens[:50], [1, 3, 30]), np.split(other[:39], [5, 6, 9]), strict=True
        ):
            model.logits([Feed(stranger, theirs.tolist(), 0), Feed(sequence, own.tolist(), 0)], Mode.PROMPT)
        logits = model.logits([Feed(sequence, tokens[50:], 8), Feed(stranger, other[39:], 4)], Mode.PROMPT)
    require_close(logits, [*ALL.logits(tokens)[50:], *ALL.logits(other)[39:]], EXACT)


def test_a_row_has_the_same_bits_alone_in_a_window_and_after_rejected_rows(backend):
    tokens, drafts = tokens_of(ALL, 45), ALL.tokens(8, seed=1)
    with ALL.load(backend, sequences=2) as model:
        alone, logits = model.new_sequence(), []
        skip(model, alone, tokens[:30])
        twin = model.fork(alone)
        for accepted in (3, 0, 7, 1):
            length = model.length(twin)
            window = tokens[length:][:accepted] + drafts[accepted:]
            logits += [*read(model, twin, window, [8], Mode.VERIFY)[:accepted]]
            assert model.commit(twin, length + accepted) == length + accepted
        expected = read(model, alone, tokens[30:41], [1], Mode.DECODE)
        both = model.logits([Feed(alone, tokens[41:], 4), Feed(twin, tokens[41:], 4)], Mode.VERIFY)
    np.testing.assert_array_equal(logits, expected)
    np.testing.assert_array_equal(both[:4], both[4:])
    require_close(np.vstack([expected, both[:4]]), ALL.logits(tokens)[30:], EXACT)


@pytest.mark.parametrize("name", ["odd", "quantised"])
@pytest.mark.stand_in_sweep(name=[])
def test_a_window_of_any_length_has_its_rows_bits(backend, monkeypatch, name):
    monkeypatch.setattr("strata_compile.codegen.dense.linear._MOST_REREAD_WEIGHTS", 0)
    shape = SHAPES[name]
    tokens = tokens_of(shape, 16)
    with shape.load(backend, sequences=2) as model:
        alone = read(model, model.new_sequence(), tokens, [1], Mode.DECODE)
        together = read(model, model.new_sequence(), tokens, [2, 3, 5, 6], Mode.VERIFY)
    np.testing.assert_array_equal(together, alone)


def test_a_step_whose_ngram_rows_cannot_be_read_can_be_repeated(backend, monkeypatch):
    """A card has by then run the layer before the table's, which has a state."""
    shape = replace(ALL, windows=(DELTA, None))
    tokens = tokens_of(shape, 24)
    with shape.load(backend) as model:
        sequence, table = model.new_sequence(), model._ngrams._table
        skip(model, sequence, tokens[:18])
        read(model, sequence, tokens[18:20], [2], Mode.VERIFY)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk"):
            patch.setattr(table, "read", Mock(side_effect=OSError("the disk")))
            read(model, sequence, shape.tokens(3, seed=1), [3], Mode.VERIFY)
        logits = read(model, sequence, tokens[20:], [1, 3], Mode.VERIFY)
    require_close(logits, shape.logits(tokens)[20:], EXACT)


def test_rows_are_read_ahead_for_each_sequence_until_it_is_freed(monkeypatch):
    disk, rows_read, others = threading.Event(), [], set(threading.enumerate())
    slow = SimpleNamespace(gather=lambda numbers: disk.wait() and rows_read.append(len(numbers)))
    monkeypatch.setattr(RandomModel, "table", lambda *_: slow)
    monkeypatch.setattr("strata_compile.runtime.model.ngrams._THREADS", 1)
    with ALL.load("cpu", sequences=3) as model:
        try:
            for length in (600, 300, 5):
                model.expect(model.new_sequence(), ALL.tokens(length))
            model.free(1)
        finally:
            disk.set()
        model._ngrams._threads.submit(int).result()
    assert sum(rows_read) == 600 + 5
    assert not [each for each in set(threading.enumerate()) - others if "ngrams" in each.name]
