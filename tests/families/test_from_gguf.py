"""Graphs and dense weights from GGUFs, and the files that have none."""

import os
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest

from strata_compile.families import NoFamilyError, dense_weights, read_graph
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.checks import check_graph
from strata_compile.formats.graph.fusion import AttentionStep, Lookup, Mixture, Projection, fuse
from strata_compile.formats.graph.operators import Attend, weights_of
from strata_compile.formats.graph.weights import all_weights
from strata_compile.formats.models.generated.synthetic import write_random_gguf
from strata_compile.formats.models.source import read_model
from support import ollama
from support.checkpoints import blocks, floats
from support.family_models import (
    ARCHITECTURES,
    HEAD_DIM,
    HIDDEN,
    LAYERS,
    VOCABULARY,
    WINDOW,
    model_tensors,
    values_of,
    write_model,
)
from support.hub import REPO, serving


@pytest.fixture
def graph_of(tmp_path):
    return lambda *arguments, **options: read_graph(str(write_model(tmp_path, *arguments, **options)))


def refusal(graph_of, *arguments, **options):
    """Of a faulty file, which must not pass for one that only lacks a family."""
    with pytest.raises(InputError) as caught:
        graph_of(*arguments, **options)
    assert not isinstance(caught.value, NoFamilyError), caught.value
    return str(caught.value)


def windows(graph):
    return [each.sliding_window for each in graph.operators if isinstance(each, Attend)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_layer_fuses_to_five_steps(graph_of, architecture):
    layer = [Projection, AttentionStep, Projection, Projection, Mixture]
    assert [type(step) for step in fuse(graph_of(architecture))] == [Lookup, *layer * LAYERS, Projection]


def test_a_shared_experts_activation_scale_and_sum_take_no_step(graph_of):
    steps = fuse(graph_of("granitemoe", shared_expert=True))
    layer = [Projection, AttentionStep, *[Projection] * 3, Mixture]
    assert [type(step) for step in steps] == [Lookup, *layer * LAYERS, Projection]


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_weights_are_all_that_gguf_reads_besides_the_experts(tmp_path, architecture, quantised):
    path = write_model(
        tmp_path, architecture, quantised=quantised, shared_expert=architecture == "granitemoe"
    )
    theirs = {each.name: each for each in gguf.GGUFReader(path).tensors if "_exps" not in each.name}
    graph, dense = read_graph(str(path)), dense_weights(str(path))
    check_graph(graph, "it", read_model(str(path)))
    weights = all_weights(graph.operators)
    assert {each.name for each in weights} == theirs.keys()
    for weight in weights:
        tensor = theirs[weight.name]
        assert (weight.type, weight.shape) == (tensor.tensor_type.name, tuple(tensor.shape[::-1]))
        found = dense.matrix(weight) if len(weight.shape) == 2 else dense.vector(weight)
        assert found.tobytes() == tensor.data.tobytes()


def test_a_matrix_is_a_view_of_the_file(tmp_path):
    path = write_model(tmp_path)
    table = dense_weights(str(path)).matrix(read_graph(str(path)).operators[0].table)
    offset = next(each for each in gguf.GGUFReader(path).tensors if "embd" in each.name).data_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"seen")
    assert table[:4].tobytes() == b"seen"


def test_a_file_cut_after_its_header_was_read_is_an_error(tmp_path):
    path = write_model(tmp_path)
    graph, dense = read_graph(str(path)), dense_weights(str(path))
    table = dense.matrix(graph.operators[0].table)
    os.truncate(path, 100)
    assert not table[-100:].any()  # and no SIGBUS
    with pytest.raises(InputError, match=r"ends before output\.weight does"):
        dense.matrix(graph.operators[-1].weight)


def test_a_weight_of_another_graph_is_refused(tmp_path):
    path = str(write_model(tmp_path))
    with pytest.raises(InputError, match=r"token_embd\.weight as Q8_0"):
        dense_weights(path).matrix(replace(read_graph(path).operators[0].table, type="Q8_0"))


def test_any_shard_gives_the_whole(tmp_path):
    whole = write_model(tmp_path / "whole")
    write_model(tmp_path / "split", split_max_tensors=7, small_first_shard=True)
    last = max((tmp_path / "split").iterdir())
    assert read_graph(str(last)) == read_graph(str(tmp_path / "split")) == read_graph(str(whole))
    np.testing.assert_equal(values_of(last), values_of(whole))


def test_a_model_on_the_hub_is_downloaded_only_for_its_weights(tmp_path, monkeypatch):
    tensors = {"rope_freqs.weight": np.full(HEAD_DIM // 2, 2, np.float32)}
    path = write_model(tmp_path / "tiny", "llama", layers=12, quantised=True, tensors=tensors)
    with serving(tmp_path / "tiny", tmp_path, monkeypatch) as hub:
        assert read_graph(f"hf:{REPO}") == read_graph(str(path))
        assert hub.served_bytes.total() < path.stat().st_size / 4
        table = read_graph(str(path)).operators[0].table
        assert np.array_equal(*(dense_weights(each).matrix(table) for each in (f"hf:{REPO}", str(path))))


@pytest.mark.parametrize("first", [False, True])
def test_ollamas_gpt_oss_has_its_merged_projections_parted(tmp_path, first):
    path, expected = ollama.write_blob(tmp_path, first=first)
    found, graph = values_of(path), read_graph(str(path))
    for suffix in ("weight", "bias"):
        merged = np.concatenate([found[f"blk.1.attn_{part}.{suffix}"] for part in "qkv"])
        np.testing.assert_array_equal(merged, expected[f"blk.1.attn_qkv.{suffix}"])
    np.testing.assert_array_equal(found["blk.0.attn_sinks.weight"], expected["blk.0.attn_sinks"])
    assert windows(graph) == [ollama.WINDOW, None]
    assert graph.rotations[0].scale == pytest.approx(1.3465736)  # YaRN's, for a factor of 32


def test_without_an_output_matrix_the_head_is_the_embedding(graph_of):
    graph = graph_of(tensors={"output.weight": None})
    assert weights_of(graph.operators[-1]) == weights_of(graph.operators[0])


def test_only_llama_and_granite_turn_neighbours(graph_of):
    assert [name for name in ARCHITECTURES if graph_of(name).rotations[0].adjacent] == ["granitemoe", "llama"]


def test_windows_follow_the_files_pattern(graph_of):
    key = ".attention.sliding_window_pattern"
    assert windows(graph_of("gpt-oss", layers=3)) == [WINDOW, None, WINDOW]
    assert windows(graph_of("gpt-oss", layers=3, keys={key: 3})) == [WINDOW, WINDOW, None]
    assert windows(graph_of("gpt-oss", layers=3, keys={key: [False, True, True]})) == [None, WINDOW, WINDOW]


@pytest.mark.parametrize(
    ("keys", "tensors", "pairs", "divisor"),
    [
        ({".rope.freq_base": None}, {}, 32, 1),  # as in Llama 2
        (
            {".rope.scaling.factor": 0.0, ".rope.scaling.attn_factor": 1.0, ".attention.causal": True},
            {},
            32,
            1,
        ),
        ({".rope.scaling.type": "none", ".rope.scaling.factor": 4.0}, {}, 32, 1),
        ({".rope.scaling.factor": 4.0}, {}, 32, 4),
        ({".rope.scale_linear": 4.0}, {}, 32, 4),
        ({".rope.dimension_count": 16}, {}, 8, 1),
        ({}, {"rope_freqs.weight": np.arange(1, 33, dtype=np.float32)}, 32, np.arange(1, 33)),
    ],
)
def test_a_rotation_is_read_as_llama_cpp_reads_it(graph_of, keys, tensors, pairs, divisor):
    (rotation,) = graph_of("llama", keys=keys, tensors=tensors).rotations
    expected = np.geomspace(1, 1e-4, pairs, endpoint=False) / divisor
    np.testing.assert_allclose(rotation.frequencies, expected, rtol=1e-6)


def test_draft_layers_towers_and_input_scales_are_passed_over(graph_of):
    names = "blk.2.nextn.eh_proj.weight", "v.blk.0.attn_q.weight", "mm.0.bias", "blk.0.attn_q.input_scale"
    keys = {".block_count": LAYERS + 1, ".nextn_predict_layers": 1}
    assert graph_of(keys=keys, tensors={name: floats(32) for name in names}) == graph_of()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_missing_or_misshapen_tensor_is_named(graph_of, architecture):
    shared = architecture == "granitemoe"
    for name, tensor in model_tensors(architecture, shared_expert=shared).items():
        if "_exps" in name or name.startswith("blk.0."):
            continue
        options = {"shared_expert": shared, "tensors": {name: tensor[..., :-2].copy()}}
        assert f"tensor {name} has shape" in refusal(graph_of, architecture, **options)
        if name != "output.weight":
            options["tensors"] = {name: None}
            assert f"tensor {name} is missing" in refusal(graph_of, architecture, **options)


@pytest.mark.parametrize(
    ("architecture", "key"),
    [
        *(("qwen3moe", key) for key in ("block_count", "embedding_length", "expert_count", "rope.freq_base")),
        *(("llama", f"attention.{key}") for key in ("head_count", "layer_norm_rms_epsilon")),
        *(("gpt-oss", f"rope.scaling.{key}") for key in ("factor", "original_context_length")),
        ("gpt-oss", "attention.sliding_window"),
        *(("granitemoe", f"{key}scale") for key in ("embedding_", "attention.", "residual_", "logit_")),
        ("granitemoe", "expert_shared_feed_forward_length"),
    ],
)
def test_a_key_that_is_missing_or_no_number_is_named(graph_of, architecture, key):
    shared = architecture == "granitemoe"
    for value in (None, "8", -1, float("nan"), float("inf")):
        message = refusal(graph_of, architecture, shared_expert=shared, keys={f".{key}": value})
        assert f"{architecture}.{key} is {'missing' if value is None else value}" in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tensors": {"blk.1.attn_gate.weight": floats(4, HIDDEN)}}, "blk.1.attn_gate.weight has no place"),
        ({"tensors": {"output.bias": floats(VOCABULARY)}}, "output.bias has no place"),
        ({"tensors": {"blk.0.attn_qkv.weight": floats(512, HIDDEN)}}, "blk.0.attn_qkv.weight has no place"),
        ({"tensors": {"blk.0.attn_output.bias": floats(HIDDEN)}}, "blk.1.attn_output.bias is missing"),
        ({"tensors": {"blk.1.ffn_down_exps.weight": None}}, "blk.1.ffn_down_exps.weight is missing"),
        ({"tensors": {"output.weight": floats(VOCABULARY + 1, HIDDEN)}}, "output.weight has shape"),
        ({"tensors": {"rope_freqs.weight": np.zeros(32, np.float32)}}, "rope_freqs.weight must hold"),
        ({"keys": {".attention.head_count_kv": 3}}, "head_count_kv is 3"),
        ({"keys": {".rope.dimension_count": 66}}, "dimension_count is 66"),
        ({"keys": {".attention.key_length": 1 << 30}}, "numbers in a head"),
        ({"keys": {".block_count": 1 << 20}}, "layers, and the limit"),
    ],
)
def test_other_faults_are_named(graph_of, changes, cause):
    assert cause in refusal(graph_of, **changes)


def _with_heads_of(size):
    tensors = {"attn_q": (4 * size, HIDDEN), "attn_k": (2 * size, HIDDEN), "attn_v": (2 * size, HIDDEN)}
    tensors["attn_output"] = (HIDDEN, 4 * size)
    return {
        "keys": {".attention.key_length": size, ".attention.value_length": size},
        "tensors": {
            f"blk.{n}.{name}.weight": floats(*shape) for name, shape in tensors.items() for n in (0, 1)
        },
    }


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"keys": {".rope.scaling.type": "longrope"}}, "changes with the sequence's length"),
        ({"tensors": {"rope_factors_long.weight": floats(32)}}, "changes with the sequence's length"),
        ({"keys": {".attention.causal": False}}, "llama.attention.causal"),
        ({"keys": {".attention.rope_pattern": [True, False]}}, "rope_pattern"),
        ({"keys": {".attention.value_length": 32}}, "value_length"),
        ({"keys": {".expert_group_count": 2}}, "expert_group_count"),
        ({"keys": {"prism.hadamard.version": 1}}, "Hadamard"),
        ({"tensors": {"blk.0.attn_q.scale": floats(1)}}, "blk.0.attn_q.scale"),
        (
            {"tensors": {"blk.0.attn_output.weight": blocks("TQ1_0", HIDDEN, 256)}},
            "attn_output.weight is TQ1_0",
        ),
        ({"tensors": {"blk.0.ffn_down_exps.weight": None, "blk.0.ffn_down.weight": floats(4, 4)}}, "layer 0"),
        (_with_heads_of(520), "heads of 520"),
        (_with_heads_of(12), "attn_output.weight has rows of 48"),
    ],
)
def test_a_sound_model_beyond_the_kernels_has_no_family(graph_of, changes, reason):
    with pytest.raises(NoFamilyError) as caught:
        graph_of("llama", **changes)
    assert reason in caught.value.reason
    assert re.fullmatch(r"[a-z].*[^.]", caught.value.reason)  # a clause


def test_nor_has_another_architecture_or_a_model_of_experts_alone(graph_of, tmp_path):
    with pytest.raises(NoFamilyError, match="no family for olmoe"):
        graph_of("olmoe")
    write_random_gguf(tmp_path / "bare.gguf", hidden=64, ffn=32, experts=4, top_k=2, layers=[("F16",) * 3])
    for source in (tmp_path / "bare.gguf", "qwen3.8-flash-next-q2_0"):
        for read in (read_graph, dense_weights):
            with pytest.raises(NoFamilyError, match=r"no dense part|only its experts"):
                read(str(source))
