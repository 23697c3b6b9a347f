"""Quantised KV caches on each back end, against float64 with NumPy's own quantiser."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.formats.kernels.batch import NO_TOKEN, Mode
from strata_compile.runtime.model.steps import Draw, Feed
from support.feeding import EXACT, every_regime, read, require_close, skip
from support.graphs import RandomModel, apart

# One layer: in a second one, the first one's small errors would tip many codes.
PLAIN = RandomModel(windows=(None,))
SHAPES = {
    "plain": PLAIN,
    "sliding": replace(
        PLAIN, heads=12, kv_heads=1, head_dim=24, windows=(21,), head_norms=False, biases=True, adjacent=True
    ),
    "usual": replace(PLAIN, heads=2, kv_heads=1, head_dim=128),
    "three runs": replace(PLAIN, heads=2, kv_heads=1, head_dim=192, turning=0.5),
    "wide": replace(PLAIN, heads=3, kv_heads=1, head_dim=256, turning=0.25, gated=True),
    "widest": replace(PLAIN, heads=2, kv_heads=1, head_dim=512, turning=0.25),
    "latent": replace(PLAIN, latent=True, heads=2, head_dim=512),
    "chosen": replace(PLAIN, head_dim=128, turning=0.25, index=(4, 32, 4, 6)),
}
EXHAUSTIVE = pytest.mark.exhaustive
both_types = pytest.mark.parametrize("kv_type", ["q8_0", pytest.param("q4_0", marks=EXHAUSTIVE)])


def require_the_graphs_logits(backend, shape, length, **options):
    tokens = shape.tokens(length)
    with shape.load(backend, context=length, **options) as model:
        logits = every_regime(model, tokens)
    rounded, exact = (each.logits(tokens)[-16:] for each in (shape, replace(shape, kv_type="f16")))
    require_close(logits, rounded, EXACT)
    assert np.median(apart(logits, rounded)) < np.median(apart(logits, exact)) / 2


@both_types
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.stand_in_sweep(name=["plain"])
def test_every_regime_gives_the_graphs_logits(backend, name, kv_type):
    require_the_graphs_logits(backend, replace(SHAPES[name], kv_type=kv_type), 140)


@EXHAUSTIVE
def test_a_warp_takes_several_tiles_in_turn(backend):
    """So many KV heads have one slice each, so some warps get three tiles, and some four."""
    require_the_graphs_logits(
        backend, replace(PLAIN, heads=65, kv_heads=65, head_dim=32, kv_type="q8_0"), 420
    )


@EXHAUSTIVE
@pytest.mark.parametrize(("path", "kv_type"), [("sm_61", "q4_0"), ("sm_75", "q8_0")])
def test_the_code_for_older_cards_gives_the_graphs_logits(backend, path, kv_type):
    if backend == "cpu":
        pytest.skip("it has one path")
    require_the_graphs_logits(backend, replace(PLAIN, kv_type=kv_type), 70, path=path)


@both_types
def test_a_rows_bits_depend_on_neither_its_window_nor_the_prompts_chunks(backend, kv_type):
    shape = replace(PLAIN, windows=(None, None), kv_type=kv_type)
    tokens = shape.tokens(68)
    with shape.load(backend, sequences=2) as model:
        whole, cut = model.new_sequence(), model.new_sequence()
        skip(model, whole, tokens[:60])
        for part in (tokens[:1], tokens[1:35], tokens[35:60]):
            skip(model, cut, part)
        alone = read(model, whole, tokens[60:], [1], Mode.DECODE)
        np.testing.assert_array_equal(read(model, cut, tokens[60:], [8], Mode.VERIFY), alone)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.stand_in_sweep(kv_type=["q8_0"])
def test_a_windows_rows_see_each_other_across_slices(backend, kv_type):
    """With heads this wide a slice starts every 64 tokens, and a warp makes several rows' keys."""
    shape = replace(SHAPES["wide"], kv_type=kv_type)
    tokens = shape.tokens(69)
    with shape.load(backend, sequences=2) as model:
        skip(model, alone := model.new_sequence(), tokens[:59])
        together = read(model, model.fork(alone), tokens[59:], [7, 3], Mode.VERIFY)
        np.testing.assert_array_equal(together, read(model, alone, tokens[59:], [1], Mode.DECODE))
    require_close(together, shape.logits(tokens)[59:], EXACT)


class _Keys(RandomModel):
    factors = 1

    def vector(self, weight):
        return super().vector(weight) * (self.factors if "k.norm" in weight.name else 1)


@pytest.mark.parametrize("factor", [0, np.nan])
def test_keys_of_zeros_are_cached_and_those_that_are_not_numbers_show(backend, factor):
    shape = type("Keys", (_Keys,), {"factors": np.float32(factor)})(windows=(None,), kv_type="q8_0")
    tokens = shape.tokens(5)
    with shape.load(backend) as model:
        chosen = model.sample([Feed(model.new_sequence(), tokens)], Mode.PROMPT, [Draw()])
    assert chosen == [NO_TOKEN if np.isnan(factor) else shape.logits(tokens)[-1].argmax()]
