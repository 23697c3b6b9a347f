"""Flash-Next's graph, the layouts of its files, and what the commands make of them."""

import json
import re

import numpy as np
import pytest

from strata_compile.families import dense_weights, read_graph
from strata_compile.families.whole_model import read_whole_model
from strata_compile.formats.dtypes.dequantise import dequantise
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.fusion import AttentionStep, Connection, Lookup, Mixture, Projection, fuse
from strata_compile.formats.graph.operators import Attend, Delta, Index, Mix, Ngrams, Recall, Spread
from strata_compile.formats.graph.weights import ngrams_of
from strata_compile.formats.manifest_file import read_manifest
from support import family_models as tiny
from support.answers import QUESTION, Talker
from support.checkpoints import floats
from support.clusters import write_cluster
from support.command import run
from support.family_models import FLASH_NEXT, HIDDEN, STREAMS, model_tensors, values_of, write_model
from support.stand_in.machines import devices_for, gpu

CARD = ("--gpu", "RTX 3060")
TENSORS = model_tensors(FLASH_NEXT)
MERGED = {
    "blk.0.attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "blk.0.ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "blk.0.hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "blk.1.hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def written(folder, **changes):
    return str(write_model(folder, FLASH_NEXT, **changes))


def refusal(folder, **changes):
    with pytest.raises(InputError) as caught:
        read_whole_model(written(folder, **changes))
    return str(caught.value)


def test_every_spread_but_the_one_before_the_table_fuses_and_the_shared_expert_is_the_addend(tmp_path):
    steps = fuse(read_whole_model(written(tmp_path)).graph)
    rest = [Projection, Connection, Projection, Projection, Mixture]
    assert list(map(type, steps)) == [
        *(Lookup, Spread, Ngrams, Projection, Recall, Connection, Projection, Delta, *rest),
        *(Connection, Projection, Index, AttentionStep, *rest),
        *(Connection, Projection),
    ]
    assert (steps[7].tiled, steps[7].gating) == (True, "sigmoid")
    assert steps[10].choice and steps[12].addend == steps[11].products[0].out


def test_merged_quantised_matrices_and_norms_by_stream_give_the_same_graph_and_weights(tmp_path):
    stored, changed = model_tensors(FLASH_NEXT, quantised=True), {}
    for whole, parts in MERGED.items():
        names = [f"{whole[:6]}{part}.weight" for part in parts]
        changed |= dict.fromkeys(names)
        changed[f"{whole}.weight"] = np.vstack([stored[name][0] for name in names]), stored[names[0]][1]
    for name in ("output_hc_norm.weight", "blk.0.ple_norm_key.weight"):
        changed[name] = stored[name].reshape(STREAMS, -1)
    usual = written(tmp_path, quantised=True)
    merged = written(tmp_path / "merged", quantised=True, tensors=changed)
    assert read_graph(merged) == read_graph(usual)
    np.testing.assert_equal(values_of(merged), values_of(usual))
    mix = next(each for each in read_graph(merged).operators if isinstance(each, Mix))
    expected = dequantise("Q4_K", stored["blk.0.hc_attn_inject.weight"][0].ravel())
    np.testing.assert_array_equal(dense_weights(merged).vector(mix.inject), expected)


def test_a_draft_layer_is_left_out(tmp_path):
    draft = {name.replace("blk.1", "blk.2"): each for name, each in TENSORS.items() if "blk.1" in name}
    draft["blk.2.nextn.hc_head_norm.weight"] = floats(STREAMS * HIDDEN)
    keys = {".block_count": 3, ".nextn_predict_layers": 1, ".attention.compress_ratios": [0, 4, 4]}
    assert read_graph(written(tmp_path / "draft", keys=keys, tensors=draft)) == read_graph(written(tmp_path))


@pytest.mark.parametrize("ratios", [None, [0, 0], [4, 0]])
def test_a_layer_without_a_size_of_blocks_sees_every_token(tmp_path, ratios):
    operators = read_whole_model(
        written(tmp_path, keys={".attention.compress_ratios": ratios})
    ).graph.operators
    assert [each.blocks for each in operators if isinstance(each, Attend | Index)] == [None]


def test_a_manifest_keeps_multipliers_of_64_bits(tmp_path):
    multipliers = [2**64 - 1, 2**63 + 1, 2**53 + 1]
    source = written(tmp_path, keys={".ple.layer_multipliers": multipliers})
    assert run("plan", source, *CARD, "-o", tmp_path / "plan.json").status == 0
    graph = read_manifest(tmp_path / "plan.json").model.graph
    assert graph == read_graph(source) and list(ngrams_of(graph).multipliers) == multipliers


@pytest.mark.exhaustive
def test_each_missing_or_misshapen_tensor_is_named(tmp_path):
    for name, tensor in TENSORS.items():
        if re.search(r"hc_|ple_|indexer|per_layer", name):
            for changed, cause in ((tensor[: len(tensor) // 2], "has shape"), (None, "is missing")):
                assert f"tensor {name} {cause}" in refusal(tmp_path, tensors={name: changed})


@pytest.mark.exhaustive
def test_each_key_that_is_missing_or_no_number_is_named(tmp_path):
    for key in tiny.model_keys(FLASH_NEXT):
        if re.match(r"\.(hyper|attention\.indexer|ple\.(?!layers))", key):
            for value in (None, "8"):
                assert f"qwen4exp{key} is {value or 'missing'}" in refusal(tmp_path, keys={key: value})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({".ple.layers": None}, "ple_conv1d.weight has no place"),
        ({".ple.layers": [2]}, "ple.layers is [2]"),
        ({".ple.ngram_size": 1}, "ple.ngram_size is 1"),
        ({".ple.eos_token_id": tiny.VOCABULARY}, "ple.eos_token_id is 264"),
        ({".ple.layer_multipliers": [3, 5]}, "ple.layer_multipliers is [3, 5]"),
        ({".ple.head_vocab_sizes": [17, 0, 23, 29]}, "ple.head_vocab_sizes is [17, 0"),
        ({".ple.head_offsets": [0, 17, 36, 68]}, "per_layer_token_embd.weight has shape [96, 32]"),
        ({".attention.indexer.top_k": 10}, "indexer.top_k is 10"),
        ({".attention.compress_ratios": [2, 4]}, "compress_ratios is [2, 4]"),
        ({".attention.compress_ratios": [4]}, "compress_ratios is [4]"),
    ],
)
def test_other_faults_are_named(tmp_path, keys, cause):
    assert cause in refusal(tmp_path, keys=keys)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({".ssm.inner_size": 64}, "key heads of 32 and value heads of 16"),
        ({".attention.compress_ratios": 3}, "blocks of 3 tokens"),
        ({".attention.indexer.top_k": 1 << 15}, "chooses 8,192 blocks"),
        ({".ple.layers": [0, 1]}, "2 n-gram tables"),
    ],
)
def test_a_sound_gguf_beyond_the_kernels_keeps_its_experts(tmp_path, keys, reason):
    model = read_whole_model(written(tmp_path, keys=keys))
    assert (model.graph, len(model.layers)) == (None, tiny.LAYERS)
    assert reason in model.no_graph_reason


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ratios", "times"), [([0, 0], 1), ([0, 4], 0)])
def test_build_says_once_that_the_size_of_the_blocks_is_lost(tmp_path, ratios, times):
    source = written(tmp_path, keys={".attention.compress_ratios": ratios})
    outcome = run("build", source, *CARD, "-o", tmp_path / "artifact")
    assert (outcome.status, outcome.stderr.count("compress_ratios")) == (0, times)


@pytest.mark.exhaustive
def test_the_commands_run_it_whole(tmp_path, stand_in):
    stand_in(devices_for(gpu(CARD[1])))
    talker, artifact, text = Talker(tmp_path, FLASH_NEXT), tmp_path / "artifact", tmp_path / "text"

    def succeeds(*arguments):
        outcome = run(*arguments)
        assert outcome.status == 0 and "transformers" not in outcome.stderr, outcome.stderr
        return outcome.stdout

    text.write_text(QUESTION * 3)
    succeeds("profile", "record", talker.path, "--text", text, "-o", tmp_path / "trace.bin")
    inputs = *CARD, "--context", 64, "--profile", tmp_path / "trace.bin"
    succeeds("build", talker.path, *inputs, "-o", artifact)
    assert "KV cache" in succeeds("explain", artifact)
    for backend in ("cpu", "cuda"):
        options = "--prompt", QUESTION, "--raw", "--max-tokens", 8, "--temperature", 0, "--backend", backend
        assert succeeds("generate", artifact, *options).removesuffix("\n") == talker.text(QUESTION)
    assert json.loads(succeeds("verify", artifact, "--json"))["whole_model"]["single_error"] < 0.005
    assert json.loads(succeeds("bench", artifact, "--backend", "cpu", "--json"))["decode_tokens_per_s"] > 0
    hosts = write_cluster(tmp_path / "cluster.toml", a=tiny.EXPERTS, b=tiny.EXPERTS)
    assert run("build", talker.path, "--cluster", hosts, "-o", tmp_path / "hosts").status == 0
    assert [run("verify", tmp_path / "hosts" / name, "--backend", "cpu").status for name in "ab"] == [0, 0]
