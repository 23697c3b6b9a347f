"""Graphs with Gated DeltaNet, Mamba2 and gates on each back end, against float64, and their state."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.formats.graph.memory import DELTA_TILE_TOKENS
from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.cpu.store import HostStore
from strata_compile.runtime.model.steps import Feed
from support.feeding import EXACT, ROUNDED, every_regime, read, require_close, skip
from support.graphs import DELTA, SCAN, RandomModel

HYBRID = RandomModel(windows=(DELTA, None), gated=True, shared_expert=True, turning=0.25)
MAMBA = RandomModel(windows=(SCAN, None))
SHAPES = {
    "mamba": MAMBA,
    "wide mamba": RandomModel(windows=(SCAN,), delta_heads=(2, 6, 64), state_dim=128, taps=3),
    "hybrid": HYBRID,
    "in runs": RandomModel(windows=(DELTA,), delta_heads=(2, 6, 64), tiled=False, taps=2),
    "full size": replace(
        HYBRID, hidden=256, ffn=256, top_k=6, windows=(DELTA,), delta_heads=(1, 2, 128),
        types=("Q4_K", "Q4_K", "Q6_K", "Q8_0", "Q4_K", "Q6_K"),
    ),
}  # fmt: skip
both_kinds = pytest.mark.parametrize("shape", [HYBRID, MAMBA], ids=["delta", "mamba"])


@pytest.mark.parametrize(
    ("name", "length"),
    [("hybrid", 17), ("hybrid", 150), ("in runs", 60), ("full size", 40), ("mamba", 17), ("wide mamba", 150)],
)
@pytest.mark.stand_in_sweep(name=["hybrid", "mamba"])
def test_every_regime_gives_the_graphs_logits(backend, name, length):
    shape = SHAPES[name]
    tokens = shape.tokens(length)
    with shape.load(backend) as model:
        bound = ROUNDED if name == "full size" else EXACT
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], bound)


@both_kinds
def test_a_prompt_keeps_its_bits_if_cut_between_tiles_and_its_accuracy_if_cut_anywhere(backend, shape):
    """Nor does it matter what the sequence held before. The CPU has no tiles."""
    tokens, results = shape.tokens(80), []
    with shape.load(backend) as model:
        sequence = model.new_sequence()
        for sizes in ([72], [DELTA_TILE_TOKENS, 40], [1, 2, 33, 1, 35]):
            assert model.commit(sequence, 0) == 0
            for part in np.split(tokens[:-8], np.cumsum(sizes)[:-1]):
                skip(model, sequence, part.tolist())
            results.append(read(model, sequence, tokens[-8:], [8]))
            read(model, sequence, tokens[:3], [3], Mode.VERIFY)
    for same in results[1 : None if backend == "cpu" else 2]:
        np.testing.assert_array_equal(same, results[0])
    require_close(results[2], shape.logits(tokens)[-8:], EXACT)


@both_kinds
def test_a_row_has_the_same_bits_alone_in_a_window_and_beside_other_sequences(backend, shape):
    tokens, other = shape.tokens(45), shape.tokens(32, seed=1)
    with shape.load(backend, sequences=4) as model:
        alone, stranger = model.new_sequence(), model.new_sequence()
        model.logits([Feed(stranger, other[:12], 0), Feed(alone, tokens[:20], 0)], Mode.PROMPT)
        read(model, alone, tokens[20:22], [2], Mode.VERIFY)
        in_window, in_company = model.fork(alone), model.fork(alone)
        expected = read(model, alone, tokens[22:], [1], Mode.DECODE)
        np.testing.assert_array_equal(read(model, in_window, tokens[22:], [8, 8, 7], Mode.VERIFY), expected)
        for n in range(0, 12, 3):
            feeds = [Feed(stranger, other[12 + n :][:3]), Feed(in_company, tokens[22 + n :][:3], 3)]
            both = model.logits(feeds, Mode.VERIFY)
            np.testing.assert_array_equal(both[1:], expected[n : n + 3])
    require_close(
        np.vstack([expected, both[:1]]), [*shape.logits(tokens)[22:], shape.logits(other)[23]], EXACT
    )


@pytest.mark.parametrize("then", [Mode.VERIFY, Mode.PROMPT])
@both_kinds
def test_rejected_rows_leave_no_trace(backend, shape, then):
    tokens, drafts = shape.tokens(60), shape.tokens(8, seed=1)
    with shape.load(backend) as model:
        sequence, length, logits = model.new_sequence(), 0, []
        for accepted in (3, 0, 8, 8, 1, 0, 0, 7, 5):
            window = tokens[length:][:accepted] + drafts[accepted:]
            logits += [*read(model, sequence, window, [8], Mode.VERIFY)[:accepted]]
            length += accepted
            assert model.commit(sequence, length) == length
        logits += [*read(model, sequence, tokens[length:][:6], [6], then)]
    require_close(np.array(logits), shape.logits(tokens[: length + 6]), EXACT)


def test_what_the_state_has_taken_in_cannot_be_taken_back():
    tokens = HYBRID.tokens(20)
    with HYBRID.load("cpu") as model:
        sequence = model.new_sequence()
        skip(model, sequence, tokens)
        assert model.commit(sequence, 19) == 0
        read(model, sequence, tokens[:2], [1], Mode.DECODE)
        assert model.commit(sequence, 1) == 1
        read(model, sequence, tokens[1:3], [1], Mode.DECODE)
        assert model.commit(sequence, 1) == 0


def test_a_fork_that_fails_takes_no_sequence(monkeypatch):
    with HYBRID.load("cpu", sequences=2) as model:
        sequence = model.new_sequence()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(HostStore, "copy", lambda *_: 1 / 0)
            model.fork(sequence)
        assert model.held_blocks == 1
        assert model.fork(sequence) == 1


@pytest.mark.parametrize(("mode", "kept"), [(Mode.VERIFY, 12), (Mode.PROMPT, 0)])
def test_a_step_that_fails_between_layers_leaves_a_sound_state(backend, mode, kept):
    shape = replace(HYBRID, windows=(DELTA, DELTA))
    tokens = shape.tokens(16)

    def fail(_layer, _ids):
        raise ZeroDivisionError

    with shape.load(backend) as model:
        sequence = model.new_sequence()
        read(model, sequence, tokens[:12], [6], Mode.VERIFY)
        with pytest.raises(ZeroDivisionError):
            model.logits([Feed(sequence, [1, 2, 3])], mode, fail)
        assert model.length(sequence) == kept
        require_close(
            read(model, sequence, tokens[kept:], [4], Mode.VERIFY), shape.logits(tokens)[kept:], EXACT
        )
