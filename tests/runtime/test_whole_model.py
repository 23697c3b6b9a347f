"""Random graphs on each back end, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.fusion import fuse
from strata_compile.formats.kernels.batch import NO_TOKEN, Mode
from strata_compile.runtime.model.steps import Draw, Feed
from support.feeding import EXACT, ROUNDED, every_regime, read, require_close, skip
from support.graphs import RandomModel, apart

PLAIN = RandomModel()
# Between them, these take every branch of the templates.
SHAPES = {
    "plain": PLAIN,
    "sliding": RandomModel(
        heads=12, kv_heads=1, head_dim=24, hidden=96, windows=(21, None), head_norms=False, biases=True,
        scaled=True, adjacent=True, normalise=False, types=("BF16", "F32", "F16", "F32", "BF16", None),
        experts=37, top_k=3,
    ),
    "wide": RandomModel(heads=3, kv_heads=1, head_dim=256, turning=0.25, windows=(None,), shared_expert=True),
    "grouped": RandomModel(
        router=(5, 2), experts=70, top_k=4, plain_layers=1, windows=(None, 21), more_sliding_heads=2,
        head_gates="softplus", scaled=True,
    ),
    "ungrouped": RandomModel(
        router=(1, 1), normalise=False, windows=(None,), whole_norms=True, head_gates="sigmoid", turning=0.5,
    ),
    "widest": RandomModel(heads=4, kv_heads=1, head_dim=512, turning=0.25, windows=(None,), sandwiched=True),
    "sandwiched": RandomModel(hidden=2080, windows=(21, None), sandwiched=True),
    "wide and odd": RandomModel(heads=20, kv_heads=1, head_dim=328, windows=(21,), gated=True, biases=True),
    "latent": RandomModel(
        latent=True, heads=3, head_dim=128, windows=(None,), router=(3, 2), sigmoid=False, normalise=False,
    ),
    "wide latent": RandomModel(latent=True, heads=20, head_dim=512, adjacent=True, windows=(None,)),
}  # fmt: skip
QUANTISED = RandomModel(
    hidden=256, heads=2, kv_heads=1, head_dim=128, windows=(None,), top_k=6,
    types=("Q4_K", "Q4_K", "Q6_K", "Q8_0", "Q4_K", "Q6_K"),
)  # fmt: skip


def window_kernels_as_for(size, monkeypatch):
    """Only large matrices have a window's own kernel, and only small experts' tokens always go apart."""
    if size == "large":
        monkeypatch.setattr("strata_compile.codegen.dense.linear._MOST_REREAD_WEIGHTS", 0)
        monkeypatch.setattr("strata_compile.runtime.cuda.experts.few_rows._LARGE_EXPERT_BYTES", 0)
    else:
        monkeypatch.setattr("strata_compile.runtime.cuda.experts.few_rows._MOST_SHARED", 100)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("length", [17, 300])
@pytest.mark.stand_in_sweep(name=["plain", "sliding"])
def test_every_regime_gives_the_graphs_logits(backend, name, length):
    shape = SHAPES[name]
    tokens = shape.tokens(length)
    with shape.load(backend) as model:
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], EXACT)


@pytest.mark.stand_in_sweep(backend=[])
def test_matrices_of_mixed_types_stay_within_the_error_of_int8(backend):
    tokens = QUANTISED.tokens(90)
    with QUANTISED.load(backend) as model:
        require_close(every_regime(model, tokens), QUANTISED.logits(tokens)[-16:], ROUNDED)


@pytest.mark.stand_in_sweep(backend=[])
def test_a_latents_quantised_matrices_stay_within_the_error_of_int8(backend):
    shape = replace(
        SHAPES["latent"], head_dim=256, types=("F16", "Q5_0", "Q4_K", "F16", "F16", "F16"), top_k=4
    )
    tokens = shape.tokens(90)
    with shape.load(backend) as model:
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], ROUNDED)


@pytest.mark.exhaustive
@pytest.mark.parametrize("type_name", CODINGS)
def test_any_type_serves_for_any_dense_matrix(backend, monkeypatch, type_name):
    window_kernels_as_for("large", monkeypatch)
    shape = replace(QUANTISED, heads=2, kv_heads=2, vocabulary=256, types=(*[type_name] * 5, None))
    tokens = shape.tokens(24)
    with shape.load(backend) as model:
        bound = ROUNDED if CODINGS[type_name].quantised else EXACT
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], bound)


@pytest.mark.parametrize("name", ["plain", "sliding", "latent"])
def test_a_prompts_bits_do_not_depend_on_its_chunks(backend, name):
    shape = SHAPES[name]
    tokens = shape.tokens(150)
    with shape.load(backend, sequences=2, chunk_tokens=256) as model:
        results = []
        for sizes in ([142], [1, 70, 3, 68]):
            sequence = model.new_sequence()
            for part in np.split(tokens[:-8], np.cumsum(sizes)[:-1]):
                skip(model, sequence, part.tolist())
            results.append(read(model, sequence, tokens[-8:], [8]))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    "shape",
    [
        SHAPES["sliding"],
        QUANTISED,
        replace(QUANTISED, shared_expert=True, types=("Q8_0", *QUANTISED.types[1:])),
    ],
    ids=["floats", "quantised", "shared"],
)
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.stand_in_sweep(size=["large"])
def test_a_row_has_the_same_bits_alone_in_a_window_and_beside_other_sequences(
    backend, monkeypatch, shape, size
):
    window_kernels_as_for(size, monkeypatch)
    tokens, other = shape.tokens(70), shape.tokens(20, seed=1)
    with shape.load(backend, sequences=4) as model:
        alone, stranger = model.new_sequence(), model.new_sequence()
        model.logits([Feed(stranger, other[:12], 0), Feed(alone, tokens[:62], 0)], Mode.PROMPT)
        in_window, in_company = model.fork(alone), model.fork(alone)
        expected = read(model, alone, tokens[62:], [1], Mode.DECODE)
        np.testing.assert_array_equal(read(model, in_window, tokens[62:], [8], Mode.VERIFY), expected)
        for n in range(3):
            feeds = [Feed(stranger, [other[12 + n]]), Feed(in_company, [tokens[62 + n]])]
            both = model.logits(feeds, Mode.DECODE)
            np.testing.assert_array_equal(both[1], expected[n])
    bound = EXACT if shape is SHAPES["sliding"] else ROUNDED
    require_close(expected, shape.logits(tokens)[62:], bound)
    assert apart(both[:1], shape.logits(other[:15])[-1:]) < bound


def test_forks_part_ways_and_rejected_rows_leave_no_trace(backend):
    shape = SHAPES["sliding"]
    stem, ours, theirs = shape.tokens(100), shape.tokens(4, seed=1), shape.tokens(4, seed=2)
    with shape.load(backend, sequences=2) as model:
        first = model.new_sequence()
        skip(model, first, stem)
        second = model.fork(first)
        read(model, first, ours[:1] + theirs, [5], Mode.VERIFY)
        require_close(read(model, second, theirs, [4], Mode.VERIFY), shape.logits(stem + theirs)[-4:], EXACT)
        assert model.commit(first, 101) == 101
        require_close(read(model, first, ours[1:], [3], Mode.VERIFY), shape.logits(stem + ours)[-3:], EXACT)
        assert model.commit(first, 30) == 0  # the window has moved on


def test_greedy_sampling_takes_the_largest_logit(backend):
    shape = replace(PLAIN, vocabulary=9001, windows=(None,))
    tokens = shape.tokens(6)
    with shape.load(backend) as model:
        sequence = model.new_sequence()
        expected = read(model, sequence, tokens, [6], Mode.VERIFY).argmax(axis=1).tolist()
        model.commit(sequence, 0)
        assert model.sample([Feed(sequence, tokens[:5], 5)], Mode.VERIFY, [Draw()] * 5) == expected[:5]
        assert model.sample([Feed(sequence, tokens[5:])], Mode.DECODE, [Draw()]) == expected[5:]


class _Spoilt(RandomModel):
    def vector(self, weight):
        return super().vector(weight) * (np.nan if "head" in weight.name else 1)


def test_logits_that_are_not_numbers_give_no_token(backend):
    with _Spoilt().load(backend) as model:
        assert model.sample([Feed(model.new_sequence(), [1, 2])], Mode.PROMPT, [Draw()]) == [NO_TOKEN]


def test_routes_are_the_routers_choices_and_the_experts_count_them(backend):
    with PLAIN.load(backend) as model:
        routes = model.routes([Feed(model.new_sequence(), PLAIN.tokens(40), 0)], Mode.PROMPT)
        assert sum(use.hits + use.misses for use in model.experts.usage()) == routes.size == 2 * 40 * 2
    assert (routes == PLAIN.routes(PLAIN.tokens(40))).mean() > 0.97


@pytest.mark.parametrize(
    ("feeds", "mode", "cause"),
    [
        ([Feed(0, [203])], Mode.DECODE, "not among the model's 203"),
        ([Feed(0, [-1])], Mode.PROMPT, "not among the model's 203"),
        ([Feed(0, [1, 2])], Mode.DECODE, "takes 1 tokens, not 2"),
        ([Feed(0, [1] * 9)], Mode.VERIFY, "takes 8 tokens, not 9"),
        ([Feed(0, [1] * 17)], Mode.PROMPT, "the context is 16"),
        ([Feed(0, [1]), Feed(0, [1])], Mode.DECODE, "at most one for each"),
        ([Feed(0, [])], Mode.PROMPT, "cannot have 1 outputs"),
        ([Feed(1, [1])], Mode.DECODE, "no sequence 1"),
    ],
)
def test_a_bad_step_is_refused_and_appends_nothing(feeds, mode, cause):
    with PLAIN.load("cpu", context=16) as model:
        sequence = model.new_sequence()
        with pytest.raises(InputError, match=cause):
            model.logits(feeds, mode)
        assert model.length(sequence) == 0


def test_experts_on_the_host_change_no_bit(backend):
    tokens = PLAIN.tokens(40)
    with PLAIN.load(backend) as model:
        expected = every_regime(model, tokens)
    with PLAIN.load(backend, 6) as model:
        np.testing.assert_array_equal(every_regime(model, tokens), expected)
        assert sum(use.misses for use in model.experts.usage())


@pytest.mark.parametrize("path", [None, "sm_86"])
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.stand_in_sweep(path=[None])
def test_a_shared_expert_runs_beside_the_hits_the_link_and_the_cpu(backend, monkeypatch, size, path):
    """Only a small one joins the router. Steps are cached by the graph, so each size has its own."""
    shape = RandomModel(windows=(None,), shared_expert=True, heads=2 if size == "small" else 6)
    if size == "large":
        monkeypatch.setattr("strata_compile.formats.graph.fusion._MOST_WEIGHTS_WITH_ROUTER", 0)
    (router,) = (step for step in fuse(shape.graph) if getattr(step, "choice", None))
    assert (len(router.products) > 1) == (size == "small")
    tokens = shape.tokens(20)
    for slots, share in (((), 0), ((4,), 0), ((4,), 0.5)):
        with shape.load(backend, *slots, path=path, cpu_share=share, balances=bool(share)) as model:
            require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], EXACT)
            (use,) = model.experts.usage()
            assert backend == "cpu" or (bool(use.misses), bool(use.cpu_misses)) == (bool(slots), bool(share))


@pytest.mark.parametrize("path", ["sm_61", "sm_75", "sm_86"])
@pytest.mark.parametrize(
    "name",
    [
        "plain",
        *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("wide", "widest", "wide latent")),
    ],
)
@pytest.mark.stand_in_sweep(path=["sm_75", "sm_86"])
def test_the_code_for_older_cards_gives_the_graphs_logits(backend, name, path):
    if backend == "cpu":
        pytest.skip("it has one path")
    shape = SHAPES[name]
    tokens = shape.tokens(100)
    with shape.load(backend, path=path) as model:
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], EXACT)


class _Massive(RandomModel):
    """Its residual is far beyond float16's 65,504, as that of gpt-oss-120b is."""

    def matrix(self, weight):
        raw = super().matrix(weight)
        is_loud = weight.name == "embedding" or "output" in weight.name
        return (raw.view(np.float32) * 1e6).view(np.uint8) if is_loud else raw


def test_a_huge_residual_survives_on_a_card_without_bfloat16(backend):
    shape = _Massive(types=("F16", "F16", "F16", "F32", "F32", "F16"))
    tokens = shape.tokens(20)
    with shape.load(backend, path="sm_75") as model:
        require_close(every_regime(model, tokens), shape.logits(tokens)[-16:], EXACT)
