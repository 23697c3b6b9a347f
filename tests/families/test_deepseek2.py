"""Latent attention from GGUFs. test_against_transformers.py has its logits."""

import gguf
import numpy as np
import pytest

from strata_compile.families import NoFamilyError, read_graph
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.fusion import AttentionStep, fuse
from strata_compile.formats.graph.operators import Route
from support.family_models import HEAD_DIM, HEADS, LATENT, LAYERS, model_tensors, values_of, write_model

Q8_0 = gguf.GGMLQuantizationType.Q8_0


@pytest.mark.parametrize("quantised", [False, True])
def test_an_older_files_one_matrix_gives_the_two_of_a_newer_one(tmp_path, quantised):
    both = np.random.default_rng(0).standard_normal((HEADS * (32 + LATENT), LATENT), np.float32)
    stored = (gguf.quantize(both, Q8_0), Q8_0) if quantised else both
    tensors = {
        f"blk.{n}.attn_{name}_b.weight": stored if name == "kv" else None
        for n in range(LAYERS)
        for name in ("k", "v", "kv")
    }
    keys = {".attention.head_count_kv": HEADS, ".attention.key_length": 32 + HEAD_DIM}
    keys |= dict.fromkeys((".attention.key_length_mla", ".attention.value_length_mla"))
    found = values_of(write_model(tmp_path, "deepseek2", keys=keys, tensors=tensors))
    of_keys, of_values = np.split(
        (gguf.dequantize(*stored) if quantised else both).reshape(HEADS, -1, LATENT), [32], 1
    )
    wanted = of_keys.swapaxes(1, 2).reshape(-1, 32).astype(np.float16 if quantised else np.float32)
    np.testing.assert_array_equal(found["blk.1.attn_k_b.weight"], wanted)
    np.testing.assert_array_equal(found["blk.1.attn_v_b.weight"], of_values.reshape(-1, LATENT))


def test_a_file_from_ik_llama_has_all_three_matrices_and_each_is_flat(tmp_path):
    usual = write_model(tmp_path / "usual", "deepseek2")
    tensors = {
        name: each.reshape(-1, each.shape[-1])
        for name, each in model_tensors("deepseek2").items()
        if name.endswith("_b.weight")
    }
    both = np.zeros((HEADS * (32 + LATENT), LATENT), np.float32)
    tensors |= {f"blk.{n}.attn_kv_b.weight": both for n in range(LAYERS)}
    theirs = write_model(tmp_path, "deepseek2", tensors=tensors)
    assert read_graph(str(theirs)) == read_graph(str(usual))
    np.testing.assert_equal(values_of(theirs), values_of(usual))


def test_the_latents_norm_and_both_rotations_take_no_step(tmp_path):
    steps = [each for each in fuse(read_graph(str(write_model(tmp_path, "deepseek2")))) if each.layer == 1]
    (attention,) = (each for each in steps if isinstance(each, AttentionStep))
    assert attention.keys.norm and attention.rotation.adjacent
    assert len(steps) == 8


@pytest.mark.parametrize("biased", [False, True])
def test_a_file_that_does_not_state_its_routers_function_tells_it_by_the_bias(tmp_path, biased):
    tensors = {} if biased else {"blk.1.exp_probs_b.bias": None}
    graph = read_graph(
        str(write_model(tmp_path, "deepseek2", keys={".expert_gating_func": None}, tensors=tensors))
    )
    assert [each.sigmoid for each in graph.operators if isinstance(each, Route)] == [biased]


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"keys": {".attention.temperature_scale": 0.1}}, NoFamilyError, "temperature_scale"),
        (
            {"keys": {".expert_gating_func": 4}, "tensors": {"blk.1.exp_probs_b.bias": None}},
            NoFamilyError,
            "expert_gating_func = 4",
        ),
        ({"keys": {".attention.key_length_mla": HEAD_DIM}}, InputError, "less than a key's 64 numbers"),
        ({"tensors": {"blk.1.attn_k_b.weight": None}}, InputError, "blk.1.attn_k_b.weight is missing"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, changes, error, cause):
    with pytest.raises(error, match=cause) as caught:
        read_graph(str(write_model(tmp_path, "deepseek2", **changes)))
    assert isinstance(caught.value, NoFamilyError) == (error is NoFamilyError)
