"""Windows of 2 to 8 tokens, and prompts, which have more."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.runtime import InputError
from strata_compile.runtime.diagnostics.reference import relative_errors
from strata_compile.runtime.tensors.view import storage_dtype, to_float32, to_stored
from support.artifacts import SMALL, WIDE, ModelInMemory
from support.calls import assert_right, in_calls_of

CHUNK = 192
PLACES = {
    "half": (12, {}),
    "static": (12, {"static": True}),
    "one miss": (23, {}),
    "none": (0, {"tiles": WIDE}),
}


@pytest.fixture(scope="module")
def model():
    return ModelInMemory(**SMALL, chunk_tokens=CHUNK)


@pytest.fixture(scope="module")
def held(model, backend):
    with model.load(backend) as experts:
        yield experts


@pytest.fixture(scope="module", params=["resident", "half"])
def experts(model, backend, held, request):
    if request.param == "resident":
        yield held
        return
    with model.load(backend, 12, tiles=WIDE) as loaded:
        yield loaded


@pytest.mark.parametrize("count", [2, 3, 7, 8, 9, 15, 17, 63, 65, 129, CHUNK + 1, 2 * CHUNK + 5])
@pytest.mark.stand_in_sweep(count=[2, 9, 17, CHUNK + 1])
def test_any_number_of_tokens_is_within_the_bound(model, experts, count):
    arrays = model.tokens(count * -(-8 // count), seed=count)  # a median needs several
    for layer in experts.layers:
        assert_right(in_calls_of(count, experts, layer, *arrays), model.reference(layer, *arrays))


@pytest.mark.parametrize("count", [2, 3, 7, 8])
def test_a_window_gives_each_token_the_bits_that_it_gets_alone(model, experts, count):
    arrays = model.tokens(count, seed=count)
    for layer in experts.layers:
        np.testing.assert_array_equal(
            experts.forward(layer, *arrays), in_calls_of(1, experts, layer, *arrays)
        )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.stand_in_sweep(place=[])
def test_a_prompt_has_the_same_bits_hit_or_miss_and_in_a_graph(model, backend, held, place):
    slots, options = PLACES[place]
    with model.load(backend, slots, **options) as experts:
        for count in (9, 65, CHUNK + 1):
            buffers = [experts.buffer(array) for array in model.tokens(count)]
            with experts.capture() as graph:
                for layer in experts.layers:
                    experts.forward(layer, *buffers, out=buffers[0])
            for seed in (1, 2):
                x, ids, routing = arrays = model.tokens(count, seed)
                between = held.forward(1, *arrays)
                for buffer, array in zip(buffers, arrays, strict=True):
                    buffer.write(array)
                graph.replay()
                np.testing.assert_array_equal(buffers[0].read(), held.forward(2, between, ids, routing))
                experts.forward(1, x[:2], ids[:2], routing[:2])  # which swaps some slots
            np.testing.assert_array_equal(experts.forward(1, *arrays), between)


def test_a_prompt_leaves_the_cache_as_decoding_left_it(model, backend):
    def misses_in_decoding(prompts):
        with model.load(backend, 12) as experts:
            misses = []
            for seed in range(24):
                for _ in range(prompts if seed == 8 else 0):
                    x, ids, routing = model.tokens(9)
                    experts.forward(1, x, ids % 4 + 8, routing)
                before = experts.usage()[0].misses
                experts.forward(1, *model.tokens(1, seed))
                misses.append(experts.usage()[0].misses - before)
            return misses

    undisturbed = misses_in_decoding(0)
    assert any(undisturbed[8:])
    assert misses_in_decoding(5) == undisturbed


@pytest.mark.parametrize("slots", [None, 12, 0])
def test_a_prompt_fetches_each_missing_expert_once_a_chunk(model, backend, slots):
    x, ids, routing = model.tokens(CHUNK + 2)
    ids[:97] %= 7
    on_host = model.plan(slots).cards[0].layers[0].on_host
    with model.load(backend, slots) as experts:
        experts.forward(1, x, ids, routing)
        used, unused = experts.usage()
    misses = np.isin(ids, on_host).sum()
    fetches = sum(len(np.intersect1d(chunk, on_host)) for chunk in np.split(ids, 2))
    assert (used.hits, used.misses, used.cpu_misses) == (ids.size - misses, misses, 0)
    assert used.fetched_bytes == fetches * model.model.layers[0].blob_bytes
    assert (unused.hits, unused.misses) == (0, 0)


def test_with_one_expert_a_token_two_spare_slots_stream_them_all(backend):
    model = ModelInMemory(hidden=64, ffn=32, experts=7, top_k=1, layers=[("Q8_0",) * 3])
    assert model.plan(0).cards[0].spare_slots == 2
    arrays = model.tokens(40)
    with model.load(backend) as held, model.load(backend, 2) as some, model.load(backend, 0) as none:
        for count in (8, 10, 40):
            y = in_calls_of(count, held, 0, *arrays)
            assert_right(y, model.reference(0, *arrays))
            for experts in (some, none):
                np.testing.assert_array_equal(in_calls_of(count, experts, 0, *arrays), y)


@pytest.mark.parametrize("count", [3, 8, 9, 150])
@pytest.mark.parametrize("same", ["across tokens", "within a token", "throughout"])
@pytest.mark.stand_in_sweep(count=[8, 9])
def test_many_pairs_on_one_expert(model, experts, same, count):
    x, ids, routing = model.tokens(count * -(-8 // count))
    ids[:] = {"across tokens": [11, 0, 5], "within a token": ids[:, :1] % 2 * 11, "throughout": 11}[same]
    y = in_calls_of(count, experts, 1, x, ids, routing)
    assert_right(y, model.reference(1, x, ids, routing))
    if count <= 8:
        np.testing.assert_array_equal(y, in_calls_of(1, experts, 1, x, ids, routing))


@pytest.mark.parametrize("count", [8, 20, 100])
@pytest.mark.stand_in_sweep(count=[8, 20])
def test_zeros_outliers_and_nan_stay_within_their_own_token(model, experts, count):
    x, ids, routing = model.tokens(count)
    for layer in experts.layers:
        plain, odd = experts.forward(layer, x, ids, routing), x.copy()
        odd[0], odd[1, 7], odd[2, 300], odd[3] = 0, 40, np.nan, x[3] * 1000
        y = experts.forward(layer, odd, ids, routing)
        assert not y[0].any()
        assert np.isnan(y[2]).all()
        large = [1, 3]
        expected = model.reference(layer, odd[large], ids[large], routing[large])
        assert relative_errors(y[large], expected.rounded).max() < 0.02
        np.testing.assert_array_equal(y[4:], plain[4:])


@pytest.mark.parametrize("count", [8, 20, 100])
@pytest.mark.stand_in_sweep(count=[8, 20])
def test_ids_out_of_range_spoil_their_own_tokens_and_are_not_counted(model, experts, count):
    x, ids, routing = model.tokens(count)
    good, y = experts.forward(2, x, ids, routing), np.empty_like(x)
    for dtype, wrong in (
        ("int32", [12, -1, 2**31 - 1, -(2**31)]),
        ("int64", [-1, 2**32, 2**32 + 1, -(2**63)]),
    ):
        bad, spoilt = ids.astype(dtype), [0, 3, 4, count - 1]
        bad[0], bad[spoilt[1:], [0, 1, 2]] = wrong[0], wrong[1:]
        before = experts.usage()[1]
        with pytest.raises(InputError, match="Layer 2 was given an expert id outside 0 to 11"):
            experts.forward(2, x, bad, routing, out=y)
        after = experts.usage()[1]
        assert np.isnan(y[spoilt]).all()
        np.testing.assert_array_equal(np.delete(y, spoilt, 0), np.delete(good, spoilt, 0))
        assert after.hits + after.misses - before.hits - before.misses == ids.size - 6


def test_a_prompt_with_no_valid_id_leaves_the_next_one_right(model, experts):
    x, ids, routing = model.tokens(20)
    y = np.zeros_like(x)
    with pytest.raises(InputError, match="Layer 1"):
        experts.forward(1, x, ids + 12, routing, out=y)
    assert np.isnan(y).all()
    assert_right(experts.forward(1, x, ids, routing), model.reference(1, x, ids, routing))


def columns_of(buffer, first, count):
    view = buffer._memory.view
    address = view.address + first * storage_dtype(view.dtype).itemsize
    return replace(view, address=address, shape=(view.shape[0], count))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("count", [5, 21, CHUNK + 1])
@pytest.mark.stand_in_sweep(count=[5, 21])
def test_strided_tensors_of_each_type_and_an_unaligned_out(model, experts, dtype, count):
    def rounded(values):
        return to_float32(to_stored(values, dtype), dtype)

    def strided(values, kind, left, right):
        whole = experts.buffer(np.pad(values, [(0, 0), (left, right)], constant_values=7), kind)
        return whole, columns_of(whole, left, values.shape[1])

    x, ids, routing = model.tokens(count)
    inputs = strided(x, dtype, 4, 8)[1], strided(ids, "int64", 1, 1)[1], strided(routing, dtype, 1, 0)[1]
    whole, out = strided(np.zeros_like(x), dtype, 1, 2)  # so that its rows start at every alignment
    experts.forward(2, *inputs, out=out)
    expected = rounded(experts.forward(2, rounded(x), ids, rounded(routing)))
    np.testing.assert_array_equal(whole.read(), np.pad(expected, [(0, 0), (1, 2)], constant_values=7))
