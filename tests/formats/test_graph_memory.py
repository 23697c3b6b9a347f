from itertools import combinations

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph import memory
from strata_compile.formats.graph.caches import cache_bytes, table_bytes
from strata_compile.formats.graph.fusion import (
    AttentionStep,
    Lookup,
    Mixture,
    Projection,
    fuse,
    reads,
    writes,
)
from strata_compile.formats.graph.operators import Embed, ModelGraph, Rope, Rotation, Weight
from strata_compile.formats.graph.weights import stage_weights
from strata_compile.formats.kernels.scratch import scratch_for, workspace_row_bytes
from support.graphs import RandomModel


def test_scales_biases_norms_and_residuals_leave_five_steps_a_layer():
    steps = fuse(RandomModel(scaled=True, biases=True).graph)
    layer = [Projection, AttentionStep, Projection, Projection, Mixture]
    assert [type(step) for step in steps] == [Lookup, *layer, *layer, Projection]
    assert (steps[0].scale, steps[3].products[0].scale, steps[4].choice.scale) == (1.5, 0.7, 0.7)
    assert steps[5].addend == steps[3].products[0].out


def test_an_operator_that_no_kernel_serves_is_named():
    operators = Embed(0, 0, Weight("table", "F32", (8, 32))), Rope(1, 1, 0, 32, 0)
    with pytest.raises(InputError, match="Layer 1 has a rope"):
        fuse(ModelGraph((32, 32), (Rotation((1.0,), adjacent=True),), operators))


@pytest.mark.parametrize(
    "shape", [RandomModel(), RandomModel(shared_expert=True, scaled=True, windows=(9,) * 3)]
)
def test_values_that_are_alive_together_share_no_byte(shape):
    graph, row_bytes = shape.graph, workspace_row_bytes(shape.model)
    pools = memory.pools(graph, row_bytes)
    steps, pool = pools.body_steps, pools.body
    for time, step in enumerate(steps):
        made = {value for earlier in steps[: time + 1] for value in writes(earlier)}
        needed = {value for later in fuse(graph)[time:] for value in reads(later)} | set(writes(step))
        spans = [(pool.values[each], memory.value_row_bytes(graph, each)) for each in made & needed]
        spans += [(pool.temporaries[time][0], row_bytes)] if isinstance(step, Mixture) else []
        assert max(start + size for start, size in spans) <= pool.row_bytes
        for (start, size), (later, _) in combinations(sorted(spans), 2):
            assert start + size <= later
    assert pool.row_bytes < sum(memory.value_row_bytes(graph, each) for each in pool.values) / 2 + row_bytes


@pytest.mark.parametrize("tokens", [1, 7, 9, 100, 4096])
def test_a_calls_workspace_fits_its_rows_of_the_pool(tokens):
    model = RandomModel(experts=300).model
    sizes = scratch_for(model, tokens)
    end = sizes.moved(sizes, 0).tiles + sizes.tiles
    assert end <= -(-tokens // 8) * 8 * workspace_row_bytes(model)


def test_an_untied_embedding_stays_on_the_host_and_a_tied_one_on_the_card():
    untied, tied = RandomModel().graph, RandomModel(types=(*["F16"] * 5, None)).graph
    assert [weight.name for weight in stage_weights(untied, range(2))[1]] == ["embedding"]
    assert stage_weights(tied, range(2))[1] == []
    assert [weight.name for weight in stage_weights(tied, range(1))[1]] == ["embedding"]


def test_a_sliding_window_costs_the_same_at_any_long_context():
    graph = RandomModel(windows=(128,)).graph
    short, long = (cache_bytes(graph, range(1), n) - table_bytes(128, n) for n in (4096, 131_072))
    assert short == long == 8 * 64 * 2 * 2 * 64 * 2  # pages, tokens, heads, sides, numbers and bytes
