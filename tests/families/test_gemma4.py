"""Gemma 4 from its GGUF. test_against_transformers.py has its logits."""

import numpy as np
import pytest

from strata_compile.families import NoFamilyError, read_graph
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.fusion import (
    Attention,
    Chain,
    Lookup,
    Mixture,
    Projection,
    beside_experts,
    fuse,
)
from strata_compile.formats.graph.operators import Attend
from strata_compile.formats.models.source import read_model
from support.family_models import EXPERTS, LAYERS, write_model


def test_a_layers_norms_and_sums_take_two_steps_and_its_mlp_runs_beside_the_misses(tmp_path):
    steps = fuse(read_graph(str(write_model(tmp_path, "gemma4"))))
    layer = [Projection, Attention, Projection, Chain, Projection, Projection, Projection, Mixture, Chain]
    assert [type(step) for step in steps] == [Lookup, *layer * LAYERS, Projection, Chain]
    assert [len(before) for before in beside_experts(steps).values()] == [2] * LAYERS


def test_only_a_layer_that_sees_everything_may_take_its_keys_as_values(tmp_path):
    graph = read_graph(str(write_model(tmp_path, "gemma4", tensors={"blk.1.attn_v.weight": None})))
    makers = {each.out: each for each in graph.operators}
    names = [makers[each.value].weight.name for each in graph.operators if isinstance(each, Attend)]
    assert names == ["blk.0.attn_v.weight", "blk.1.attn_k.weight"]
    with pytest.raises(InputError, match=r"blk\.0\.attn_v\.weight is missing"):
        read_graph(str(write_model(tmp_path, "gemma4", tensors={"blk.0.attn_v.weight": None})))


@pytest.mark.parametrize("key", ["attention.shared_kv_layers", "embedding_length_per_layer_input"])
def test_what_only_its_small_dense_models_have_is_not_passed_over(tmp_path, key):
    with pytest.raises(NoFamilyError, match=key):
        read_graph(str(write_model(tmp_path, "gemma4", keys={f".{key}": 1})))


@pytest.mark.parametrize(
    ("architecture", "matrix", "activation"),
    [("gemma4", "down", "geglu"), ("gemma4", "up", "other"), ("qwen3moe", "down", "other")],
)
def test_no_other_scale_of_an_expert_is_taken_for_the_routers(tmp_path, architecture, matrix, activation):
    scale = {f"blk.0.ffn_{matrix}_exps.scale": np.ones(EXPERTS, np.float32)}
    assert read_model(str(write_model(tmp_path, architecture, tensors=scale))).activation == activation
