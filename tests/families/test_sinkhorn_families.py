"""GLM-5.3-Flash and DeepSeek V4 from GGUFs. test_sinkhorn_against_transformers.py has their logits."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.versus.file import RandomFile
from benchmarks.versus.parts import Shape
from benchmarks.versus.sinkhorn_models import DEEPSEEK4, GLM5, deepseek4, glm5
from strata_compile.families import NoFamilyError, dense_weights, read_graph
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph import operators as op
from strata_compile.formats.graph.caches import FULL, BlockLayout, with_kv_type
from strata_compile.formats.graph.checks import graph_fault
from strata_compile.formats.graph.fusion import Chain, fuse
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.formats.models.source import read_model
from support.command import run

SMALL = Shape(8192, 1024, 4, 2, 1, 0, 8, 2, 256)


@pytest.fixture
def write(tmp_path):
    """Only the headers, unless the file is filled. A key or a tensor that is given as None is left out."""

    def written(make, shape=SMALL, keys=(), tensors=()):
        recipe, changes = make(shape), dict(tensors)
        keys = {key: value for key, value in (recipe.keys | dict(keys)).items() if value is not None}
        kept = [(each, changes.get(each.name, {})) for each in recipe.tensors]
        tensors = [replace(each, **changed) for each, changed in kept if changed is not None]
        return RandomFile(replace(recipe, keys=keys, tensors=tensors), tmp_path)

    yield written
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("make", "shape", "token_bytes"),
    [
        (glm5, replace(GLM5, layers=45), 11 * (512 + 128 // 4) * 2),
        (deepseek4, replace(DEEPSEEK4, layers=43), 14 * ((512 + 128) // 4 + 512 // 64) * 2),
    ],
    ids=["GLM-5.3-Flash", "DeepSeek V4 Flash"],
)
def test_the_whole_model_is_planned_for_one_card_of_24_gib(write, tmp_path, make, shape, token_bytes):
    """A summary of 128 tokens has room in every page."""
    plan = tmp_path / "plan.json"
    outcome = run("plan", write(make, shape).path, "--gpu", "RTX 4090", "--context", "128k", "-o", plan)
    assert outcome.status == 0, outcome.stderr
    manifest = read_manifest(plan)
    assert BlockLayout.of(manifest.model.graph, range(shape.layers)).kept_bytes[FULL] == 64 * token_bytes
    assert manifest.cards[0].arena_bytes > 8 << 30


@pytest.mark.parametrize(("make", "steps"), [(glm5, [10, 13]), (deepseek4, [11, 10])])
def test_spreads_limits_and_rotations_take_no_step(write, make, steps):
    found = fuse(read_graph(str(write(make).path)))
    assert not any(isinstance(each, Chain | op.Spread) for each in found if each.layer < SMALL.layers)
    assert [sum(each.layer == layer for each in found) for layer in (2, 3)] == steps


@pytest.mark.parametrize(
    ("make", "changes", "error", "cause"),
    [
        (glm5, {"keys": {".attention.indexer.kpool_select_tail": False}}, NoFamilyError, "last whole block"),
        (glm5, {"keys": {".rope.dimension_count": 64}}, NoFamilyError, "dimension_count = 64"),
        (glm5, {"keys": {".attention.indexer.top_k": 2047}}, InputError, "multiple of a block's 4 tokens"),
        (glm5, {"keys": {".attention.indexer.types": [False] * 4}}, InputError, "first layer with attention"),
        (glm5, {"keys": {".kda.gate_lower_bound": 5.0}}, InputError, "must be below zero"),
        (glm5, {"tensors": {"blk.1.ssm_conv1d_k.weight": None}}, InputError, "conv1d_k.weight is missing"),
        (
            deepseek4,
            {"keys": {".attention.compress_ratios": [0, 4, 64, 0]}},
            NoFamilyError,
            "compress_ratios",
        ),
        (deepseek4, {"keys": {".attention.compress_ratios": [0, 4]}}, InputError, "each of the 4 layers"),
        (glm5, {"keys": {".attention.key_length_mla": None}}, InputError, "key_length_mla is missing"),
        (deepseek4, {"keys": {".swiglu_clamp_exp": None}}, InputError, "swiglu_clamp_exp is missing"),
        (deepseek4, {"keys": {".expert_weights_scale": None}}, InputError, "weights_scale is missing"),
        (deepseek4, {"keys": {".hash_layer_count": None}}, InputError, "hash_layer_count is missing"),
        (deepseek4, {"keys": {".expert_gating_func": 2}}, NoFamilyError, "expert_gating_func = 2"),
        (
            deepseek4,
            {"keys": {".hash_layer_count": 2}},
            InputError,
            "blk.1.ffn_gate_tid2eid.weight is missing",
        ),
        (deepseek4, {"keys": {".attention.output_group_count": 3}}, InputError, "divisor of the 2 heads"),
        (deepseek4, {"tensors": {"blk.0.ffn_gate_tid2eid.weight": {"type": "F32"}}}, InputError, "integers"),
    ],
)
def test_what_cannot_be_followed_is_named(write, make, changes, error, cause):
    with pytest.raises(error, match=cause) as caught:
        read_graph(str(write(make, **changes).path))
    assert isinstance(caught.value, NoFamilyError) == (error is NoFamilyError)


@pytest.mark.parametrize(
    ("make", "keys"),
    [(glm5, {".attention.indexer.kpool_select_tail": None}), (deepseek4, {".nextn_predict_layers": 1})],
    ids=["a tail that is not stated", "an MTP layer that block_count leaves out"],
)
def test_other_keys_for_the_same_model_are_read_as_in_llama_cpp(write, make, keys):
    expected = read_graph(str(write(make).path))
    file = str(write(make, keys=keys).path)
    assert read_graph(file) == expected
    assert [layer.index for layer in read_model(file).layers][-1] == SMALL.layers - 1


@pytest.mark.parametrize("expert", [-1, SMALL.experts])
def test_a_table_that_names_no_expert_is_refused_when_it_is_read(write, expert):
    ids = np.full((SMALL.vocabulary, SMALL.top_k), expert, np.int32)
    file = write(deepseek4, tensors={"blk.0.ffn_gate_tid2eid.weight": {"content": lambda _: ids}})
    file.fill()
    route = next(each for each in read_graph(str(file.path)).operators if isinstance(each, op.Route))
    with pytest.raises(InputError, match=f"tid2eid.weight names expert {expert} of 8"):
        dense_weights(str(file.path)).vector(route.table)


@pytest.mark.parametrize(
    ("make", "kind", "changes", "fault"),
    [
        (deepseek4, op.Keep, {"kv_type": "f16"}, "no cache of its own layer and form"),
        (deepseek4, op.Compress, {"block_tokens": 3}, "powers of two"),
        (deepseek4, op.Attend, {"undone": 9}, "there is no rotation 9"),
        (deepseek4, op.Route, {"sigmoid": False}, "and a softmax"),
        (glm5, op.Blend, {"rounds": 10**6}, "1,000,000 rounds"),
        (glm5, op.Blend, {"scales": None}, "lacks some of its weights"),
        (glm5, op.Delta, {"floor": 1.0}, "a floor of 1.0"),
        (glm5, op.Index, {"heads": 65}, "from 1 to 64"),
    ],
)
def test_an_edited_graph_is_refused(write, make, kind, changes, fault):
    graph = with_kv_type(read_graph(str(write(make).path)), "q8_0")
    first = next(each for each in graph.operators if isinstance(each, kind))
    edited = tuple(replace(each, **changes) if each is first else each for each in graph.operators)
    assert graph_fault(graph) is None
    assert fault in graph_fault(replace(graph, operators=edited))
