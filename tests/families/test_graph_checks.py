"""Graphs as an edited manifest might have them."""

import math
from dataclasses import fields, replace

import pytest

from strata_compile.codegen.dense import lowering
from strata_compile.families import read_graph
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph import operators as op
from strata_compile.formats.graph.checks import check_graph, graph_fault
from strata_compile.formats.graph.memory import stage_reserves
from strata_compile.formats.models.source import read_model
from support.family_models import ARCHITECTURES, write_model
from support.graphs import DELTA, RandomModel

SHAPE = RandomModel(biases=True, scaled=True, shared_expert=True, windows=(21, None))
GRAPH = SHAPE.graph
HYBRID = RandomModel(windows=(DELTA,), gated=True, shared_expert=True).graph


def changed(kind, **changes):
    """In the first operator of that kind."""
    graph = HYBRID if kind is op.Delta else GRAPH
    place = next(n for n, each in enumerate(graph.operators) if isinstance(each, kind))
    return spliced(graph, place, replace(graph.operators[place], **changes))


def spliced(graph, place, *operators):
    return replace(graph, operators=(*graph.operators[:place], *operators, *graph.operators[place + 1 :]))


def first(kind):
    return next(each for each in GRAPH.operators if isinstance(each, kind))


def with_table(**changes):
    return changed(op.Embed, table=replace(first(op.Embed).table, **changes))


def test_a_sound_graph_passes():
    assert graph_fault(GRAPH) is None
    check_graph(GRAPH, "plan.json", SHAPE.model)


FAULTS = {
    "does not start with an embedding": replace(GRAPH, operators=()),
    "reads value 50, which nothing before it writes": changed(op.Norm, x=50),
    "writes value -1, which has no width": changed(op.Norm, out=-1),
    "value 0 is written twice": changed(op.Norm, out=0),
    "nothing reads value": replace(GRAPH, widths=(*GRAPH.widths, 64)),
    "value 0 is 0 wide": replace(GRAPH, widths=(0, *GRAPH.widths[1:])),
    "out of order": changed(op.Attend, layer=1),
    "no name for a weight": with_table(name="a\nb"),
    "head has two types or shapes": with_table(name="head", type="F32"),
    "embedding is Q9_K, for which there are no kernels": with_table(type="Q9_K"),
    "kernels take Q4_K in runs of 256": with_table(type="Q4_K"),
    r"embedding of shape \[202, 64\], and needs \[203, 64\]": with_table(shape=(202, 64)),
    "epsilon of nan": changed(op.Norm, epsilon=math.nan),
    "there is no rotation 1": changed(op.Rope, rotation=1),
    "not finite": replace(GRAPH, rotations=(op.Rotation((1e39,), False),)),
    "turns 32 pairs in heads of 32": changed(op.Rope, head_dim=32),
    "in a place that no kernel serves": changed(op.Rope, head_dim=128),
    "4 heads on 3 KV heads": changed(op.Attend, kv_heads=3),
    "heads of 12, and kernels take multiples of 8": changed(op.Attend, head_dim=12),
    "a sliding window of 0": changed(op.Attend, sliding_window=0),
    "delta operator of layer 0 has 4 value heads on 0 key heads": changed(op.Delta, key_heads=0),
    "delta .* heads of 48, and kernels take 32, 64, 128": changed(op.Delta, head_dim=48),
    "delta .* a value of width 256, and needs 192": changed(op.Delta, key_heads=1),
    "delta .* a convolution of 0 taps": changed(op.Delta, taps=op.Weight("taps", "F32", (255,))),
    r"delta .* rate of shape \[5\]": changed(op.Delta, rate=op.Weight("rate", "F32", (5,))),
    "delta .* an epsilon of -1": changed(op.Delta, epsilon=-1.0),
    "function 'soft_cap', and kernels have": changed(op.Map, function="soft_cap"),
    "1 inputs for 'add'": changed(op.Map, function="add"),
    "a constant of 1.5": changed(op.Map, function="silu"),
    "its ids from no router": changed(op.RoutedExperts, ids=first(op.Route).out, weights=first(op.Route).ids),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    with pytest.raises(InputError, match=rf"plan\.json: .*{fault}"):
        check_graph(FAULTS[fault], "plan.json")


@pytest.mark.parametrize("change", [{"top_k": 3}, {"experts": 7}, {"hidden": 96}, {"windows": (None,)}])
def test_a_graph_must_go_with_the_models_experts(change):
    with pytest.raises(InputError, match="and the model"):
        check_graph(GRAPH, "plan.json", replace(SHAPE, **change).model)


def test_a_linear_that_fusion_would_lose_is_refused():
    """It is too large to join the router, and reads a value that has no norm before the router does."""
    square, router = op.Weight("square", "F16", (4096, 4096)), op.Weight("router", "F32", (6, 4096))
    operators = (
        op.Embed(0, 0, square),
        op.Linear(0, 1, 0, square),
        op.Linear(0, 2, 0, router),
        op.Route(0, 3, 4, 2, True),
        op.RoutedExperts(0, 5, 1, 4, 3),
        op.Linear(1, 6, 5, square),
    )
    assert "an order that no kernels serve" in graph_fault(
        op.ModelGraph((4096, 4096, 6, 2, 2, 4096, 4096), (), operators)
    )


def _others(value):
    match value:
        case bool() | None | str():
            return []
        case int():
            return [-1, 0, value - 2, value - 1, value + 1, 2 * value, 1 << 40]
        case float():
            return [0.0, -1.0, 1e39, math.nan]
        case op.Weight():
            return [replace(value, shape=shape) for shape in _others(value.shape)]
        case tuple():
            edits = [
                (*value[:n], new, *value[n + 1 :]) for n, old in enumerate(value) for new in _others(old)
            ]
            return [*edits, value[1:], value + value[-1:]]


def _mutants(graph):
    yield from (replace(graph, widths=widths) for widths in _others(graph.widths))
    for place, operator in enumerate(graph.operators):
        yield spliced(graph, place)
        yield spliced(graph, place, operator, operator)
        yield spliced(spliced(graph, place), max(place - 1, 0), operator, graph.operators[place - 1])
        for field in fields(operator):
            for new in _others(getattr(operator, field.name)):
                yield spliced(graph, place, replace(operator, **{field.name: new}))


@pytest.mark.parametrize("architecture", [*ARCHITECTURES[:3], "qwen35moe", "minimax-m2", "gemma4"])
@pytest.mark.sweep(architecture=["qwen35moe"])
def test_any_one_edit_is_refused_or_can_be_planned_and_lowered(tmp_path, monkeypatch, architecture):
    path = str(write_model(tmp_path, architecture, layers=1, shared_expert=architecture == "granitemoe"))
    graph, model, passed = read_graph(path), read_model(path), 0
    monkeypatch.setattr(lowering, "_compile", lambda *_: None)
    for mutant in set(_mutants(graph)) - {graph}:
        try:
            check_graph(mutant, path, model)
        except InputError:
            continue
        passed += 1
        assert min(stage_reserves(model, mutant, range(1), 64, 128).values()) > 0
        assert lowering.compile_program(model, mutant, "sm_86").bodies["one"]
    assert passed > 5
