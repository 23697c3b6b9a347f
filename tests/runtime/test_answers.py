"""Both back ends against float64, and against themselves under other placements."""

import numpy as np
import pytest

from strata_compile.formats.codings import CODINGS
from strata_compile.runtime import load
from strata_compile.runtime.diagnostics.reference import accuracy
from support.artifacts import GeneratedModel, ModelInMemory
from support.calls import in_calls_of


def assert_right_in_any_place(generated, backend, x, ids, routing):
    with (
        load(generated.artifact(), backend=backend) as held,
        load(generated.artifact(0), backend=backend) as missed,
    ):
        for layer in held.layers:
            expected = generated.reference(layer, x, ids, routing)
            for count in (1, 3, len(x)):
                y = in_calls_of(count, held, layer, x, ids, routing)
                assert accuracy(y, expected).faults == [], (layer, count)
                np.testing.assert_array_equal(in_calls_of(count, missed, layer, x, ids, routing), y)


@pytest.mark.exhaustive
def test_every_type_in_every_matrix_on_the_cpu():
    """A GPU's turn is in test_kernels.py."""
    names = list(CODINGS)
    layers = [(name,) * 3 for name in names] + [
        tuple(names[i - n] for n in range(3)) for i in range(len(names))
    ]
    model = ModelInMemory(hidden=512, ffn=256, experts=5, top_k=2, layers=layers)
    arrays = model.tokens(9)
    with model.load("cpu") as held, model.load("cpu", 0) as missed:
        for layer in held.layers:
            y = held.forward(layer, *arrays)
            assert accuracy(y, model.reference(layer, *arrays)).faults == [], layers[layer]
            np.testing.assert_array_equal(missed.forward(layer, *arrays), y)


@pytest.mark.parametrize(
    ("hidden", "ffn", "top_k", "layers"),
    [
        (32, 32, 1, [("Q8_0",) * 3, ("F16",) * 3]),
        (352, 1184, 5, [("Q4_0", "BF16", "Q8_0")]),  # 11 and 37 blocks, which no K-split count divides
        (2560, 640, 10, [("Q2_0",) * 3]),
        (256, 64, 64, [("Q6_K", "Q4_K", "Q2_0")]),
        (2880, 2880, 4, [("Q4_0", "Q2_0", "Q8_0")]),
    ],
)
@pytest.mark.sweep(hidden=[32, 256, 352])
def test_odd_shapes(backend, tmp_path, hidden, ffn, top_k, layers):
    generated = GeneratedModel(
        tmp_path, hidden=hidden, ffn=ffn, experts=top_k + 1, top_k=top_k, layers=layers
    )
    assert_right_in_any_place(generated, backend, *generated.tokens(9))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "ffn", "top_k", "types"),
    [
        *((2880, 2880, 4, (name,) * 3) for name in ["Q2_0", "Q4_0", "Q8_0", "F16"]),
        (7168, 2048, 8, ("Q4_K", "Q4_K", "Q6_K")),
        (7168, 2048, 8, ("Q6_K", "Q2_0", "Q4_K")),
        (7168, 2048, 8, ("BF16", "Q8_0", "F16")),
    ],
)
def test_the_largest_shapes(tmp_path, hidden, ffn, top_k, types):
    generated = GeneratedModel(tmp_path, hidden=hidden, ffn=ffn, experts=top_k, top_k=top_k, layers=[types])
    x, ids, routing = generated.tokens(9)
    assert_right_in_any_place(generated, "cuda", x, ids % 2 * (top_k - 1), routing)  # two, to dequantise less


@pytest.mark.parametrize("tokens", [1, 2, 7, 64, 65, 150])
@pytest.mark.parametrize("slots", [23, 12, 0])
def test_placement_never_changes_a_bit(small, backend, slots, tokens):
    x, ids, routing = small.tokens(tokens)
    with (
        load(small.artifact(), backend=backend) as held,
        load(small.artifact(slots), backend=backend) as other,
    ):
        for layer in held.layers:
            y = held.forward(layer, x, ids, routing)
            np.testing.assert_array_equal(other.forward(layer, x, ids, routing), y)
            assert accuracy(y, small.reference(layer, x, ids, routing)).worst < 0.03


def test_the_cpu_runs_a_two_card_artifact_with_the_same_bits(small):
    x, ids, routing = small.tokens(20)
    with (
        load(small.artifact(), backend="cpu") as one,
        load(small.artifact(9, 6, policy="capacity-aware"), backend="cpu") as two,
    ):
        np.testing.assert_array_equal(two.forward(2, x, ids, routing), one.forward(2, x, ids, routing))


@pytest.mark.parametrize("slots", [None, 0])
def test_zero_rows_outliers_nan_and_repeated_ids(small, backend, slots):
    x, ids, routing = small.tokens(5)
    x[0], x[1, 7], x[2, 300], ids[3] = 0, 40, np.nan, 5
    with load(small.artifact(slots), backend=backend) as experts:
        y = experts.forward(1, x, ids, routing)
    assert not y[0].any()
    assert np.isnan(y[2]).all()
    rest = [1, 3, 4]
    assert accuracy(y[rest], small.reference(1, x[rest], ids[rest], routing[rest])).faults == []
