"""The Qwen hybrids' graphs, the layouts of their files, and those that have no graph."""

import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import quant_shape_from_byte_shape

from strata_compile import engine
from strata_compile.families import NoFamilyError, read_graph
from strata_compile.families.whole_model import read_whole_model, with_draft
from strata_compile.formats.dtypes.dequantise import dequantise
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.fusion import AttentionStep, Lookup, Mixture, Projection, fuse
from strata_compile.formats.graph.operators import Delta, Route
from support import family_models as tiny
from support.answers import Talker
from support.checkpoints import Typed, floats, write_safetensors
from support.family_models import HEAD_DIM, HEADS, HIDDEN, HYBRIDS, model_tensors, values_of, write_model

DELTA = "model.layers.0.linear_attn."
NAMES = {
    r"token_embd": "model.embed_tokens",
    r"^output_norm": "model.norm",
    r"^output": "lm_head",
    r"blk": "model.layers",
    r"attn_norm": "input_layernorm",
    r"post_attention_norm": "post_attention_layernorm",
    r"attn_([qk]_norm)": r"self_attn.\1",
    r"attn_([qkvo])(utput)?\.": r"self_attn.\1_proj.",
    r"ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    r"ffn_gate_inp": "mlp.gate",
    r"ffn_(\w+)_shexp": r"mlp.shared_expert.\1_proj",
    r"ssm_in": "linear_attn.in_proj_qkvz",
    r"ssm_ba": "linear_attn.in_proj_ba",
    r"ssm_out": "linear_attn.out_proj",
    r"ssm_a$": "linear_attn.A_log",
    r"ssm_dt\.": "linear_attn.dt_",
    r"ssm_": "linear_attn.",
}
CONFIG = {
    "model_type": "qwen3_next",
    "num_experts": tiny.EXPERTS,
    "num_attention_heads": HEADS,
    "head_dim": HEAD_DIM,
    "rms_norm_eps": 1e-5,
    "full_attention_interval": 2,
    "shared_expert_intermediate_size": 32,
    "linear_key_head_dim": tiny.DELTA_DIM,
    "linear_value_head_dim": tiny.DELTA_DIM,
    "linear_num_key_heads": tiny.KEY_HEADS,
    "linear_num_value_heads": tiny.VALUE_HEADS,
}


def with_ssm_in(mixed, gate):
    """Layer 0 as the first converters stored it: each of two key heads has its q, k, v and gate together."""
    q, k, v = np.split(mixed, [64, 128])
    rows = np.concatenate([np.split(part, 2)[head] for head in (0, 1) for part in (q, k, v, gate)])
    return {"blk.0.ssm_in.weight": rows, "blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}


NEXT = model_tensors("qwen3next")
LEGACY = with_ssm_in(NEXT["blk.0.attn_qkv.weight"], NEXT["blk.0.attn_gate.weight"])


def as_checkpoint(in_gguf=NEXT | LEGACY):
    named = {}
    for name, tensor in in_gguf.items():
        if tensor is None or "_exps" in name:
            continue
        if "norm" in name and "ssm" not in name:
            tensor = tensor - 1
        elif name.endswith("ssm_a"):
            tensor = np.log(-tensor)
        elif "conv1d" in name:
            tensor = tensor[:, None]
        for ours, theirs in NAMES.items():
            name = re.sub(ours, theirs, name)
        named[name] = tensor
    return named


def write_checkpoint(folder, tensors=None, in_gguf=NEXT | LEGACY, **config):
    """Of the same Qwen3-Next as `write_model`'s. None removes a tensor or a key."""
    named = as_checkpoint(in_gguf) | (tensors or {})
    kept = {name: tensor for name, tensor in named.items() if tensor is not None}
    return write_safetensors(folder, kept, **CONFIG | config)


def refusal(source):
    with pytest.raises(InputError) as caught:
        read_graph(str(source))
    assert not isinstance(caught.value, NoFamilyError), caught.value
    return str(caught.value)


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_layer_fuses_to_six_steps(tmp_path, architecture):
    steps = fuse(read_whole_model(str(write_model(tmp_path, architecture, quantised=True))).graph)
    rest = [*[Projection] * 3, Mixture]
    assert list(map(type, steps)) == [
        Lookup,
        Projection,
        Delta,
        *rest,
        Projection,
        AttentionStep,
        *rest,
        Projection,
    ]
    assert [len(step.products) for step in steps if isinstance(step, Projection)] == [4, 1, 4, 1] * 2 + [1]
    assert steps[2].tiled == (architecture == "qwen35moe")


def test_a_gguf_alone_answers_as_its_graph_does_turn_after_turn(tmp_path):
    talker = Talker(tmp_path, "qwen35moe")
    with engine.load(talker.artifact(), backend="cpu") as model:
        for prompt in ([40, 41, 42], [40, 41, 42, 43], [40, 41, 50]):
            assert model.generate(prompt, max_tokens=8).tokens == talker.tokens(prompt)


def test_interleaved_rows_become_matrices_of_their_own(tmp_path):
    stored = model_tensors("qwen3next", quantised=True)
    found = values_of(write_model(tmp_path, "qwen3next", quantised=True))
    heads = dequantise("Q4_K", stored["blk.1.attn_q.weight"][0].ravel()).reshape(HEADS, 2, HEAD_DIM, -1)
    for place, name in enumerate(("attn_query", "attn_query_gate")):
        np.testing.assert_array_equal(found[f"blk.1.{name}.weight"], np.vstack(heads[:, place]))
    both = dequantise("Q4_K", stored["blk.0.ssm_ba.weight"][0].ravel()).reshape(8, -1)
    np.testing.assert_array_equal(found["blk.0.ssm_beta.weight"], both[[0, 1, 4, 5]])
    np.testing.assert_array_equal(found["blk.0.ssm_alpha.weight"], both[[2, 3, 6, 7]])
    np.testing.assert_array_equal(found["blk.0.ssm_conv1d.weight"], stored["blk.0.ssm_conv1d.weight"].ravel())
    assert found["blk.0.ffn_gate_inp_shexp.weight"].shape == (1, tiny.QUANTISED_HIDDEN)


def test_every_layout_gives_the_same_graph_and_weights(tmp_path):
    usual, apart = write_model(tmp_path, "qwen3next"), [f"blk.1.attn_{part}.weight" for part in "qkv"]
    merged = dict.fromkeys(apart) | {"blk.1.attn_qkv.weight": np.vstack([NEXT[name] for name in apart])}
    expected = values_of(usual)
    for other in (
        write_model(tmp_path / "legacy", "qwen3next", tensors=LEGACY),
        write_model(tmp_path / "merged", "qwen3next", tensors=merged),
        write_checkpoint(tmp_path / "checkpoint"),
    ):
        assert read_graph(str(other)) == read_graph(str(usual))
        for name, found in values_of(other).items():
            np.testing.assert_allclose(found, expected[name], rtol=1e-6, err_msg=name)


def as_ollama(folder, architecture, stated, keys=None):
    """With its own name for a bias, a draft layer outside the blocks, a tower, and KV heads by layer."""
    tensors = model_tensors(architecture)
    changed = dict.fromkeys(model_tensors(stated)) | tensors | {"blk.0.ssm_dt.bias": None}
    changed |= {"blk.0.ssm_dt": tensors["blk.0.ssm_dt.bias"]}
    for name in ("mtp.fc", "mtp.layers.0.attn_q", "mtp.layers.0.mlp.experts.0.up_proj", "v.blk.0.attn_q"):
        changed[f"{name}.weight"] = floats(32, HIDDEN)
    keys = {".attention.head_count_kv": [0, tiny.KV_HEADS], ".norm_top_k_prob": True} | (keys or {})
    return write_model(folder / "ollama", stated, keys=keys, tensors=changed)


@pytest.mark.parametrize(
    ("architecture", "stated", "keys"),
    [
        ("qwen3next", "qwen3next", {}),
        ("qwen35moe", "qwen35moe", {".ssm.v_head_reordered": True}),
        ("qwen3next", "qwen35moe", {}),  # as `ollama create` labels it
    ],
)
def test_ollamas_files_give_the_same_graph_and_weights(tmp_path, architecture, stated, keys):
    usual, theirs = write_model(tmp_path, architecture), as_ollama(tmp_path, architecture, stated, keys)
    assert read_whole_model(str(theirs)).graph == read_graph(str(usual))
    np.testing.assert_equal(values_of(theirs), values_of(usual))


@pytest.mark.parametrize("architecture", HYBRIDS)
@pytest.mark.parametrize("stated", [False, True])
def test_ollamas_keys_for_the_order_of_heads_and_the_routing_are_followed(tmp_path, architecture, stated):
    keys = {".ssm.v_head_reordered": stated, ".norm_top_k_prob": stated}
    operators = read_graph(str(as_ollama(tmp_path, architecture, architecture, keys))).operators
    assert [each.tiled for each in operators if isinstance(each, Delta)] == [stated]
    assert [each.normalise for each in operators if isinstance(each, Route)] == [stated] * tiny.LAYERS


def test_a_tower_is_passed_over_even_if_the_config_is_the_language_models_alone(tmp_path):
    inside = {name.replace("model.", "model.language_model."): each for name, each in as_checkpoint().items()}
    folder = write_safetensors(tmp_path / "tuned", inside | {"model.visual.norm.weight": floats(8)}, **CONFIG)
    assert read_graph(str(folder)) == read_graph(str(write_model(tmp_path, "qwen3next")))


def test_a_checkpoint_and_an_ollama_file_take_an_mtp_layer_from_a_gguf(tmp_path):
    experts = {
        f"model.layers.{layer}.mlp.experts.{n}.{part}_proj.weight": matrix
        for layer in range(tiny.LAYERS)
        for part in ("gate", "up", "down")
        for n, matrix in enumerate(NEXT[f"blk.{layer}.ffn_{part}_exps.weight"])
    }
    checkpoint = write_checkpoint(tmp_path / "checkpoint", experts)
    own = write_model(tmp_path / "own", "qwen3next", **tiny.draft_layer("qwen3next"))
    for source in (checkpoint, as_ollama(tmp_path, "qwen3next", "qwen35moe")):
        model = read_whole_model(str(source))
        with pytest.raises(InputError, match="Name one with --draft-model"):
            with_draft(model, None, required=True)
        assert with_draft(model, str(own), required=True).graph == read_graph(str(own), str(own))
    beside = own.rename(checkpoint / "mtp-x.gguf")
    model = read_whole_model(str(checkpoint))
    for each in (model, replace(model, architecture="qwen3_5_moe")):  # as a multimodal config names it
        assert with_draft(each, None, required=True).draft == str(beside)


def test_interleaved_fp8_rows_keep_their_own_scales(tmp_path):
    hidden, name = tiny.QUANTISED_HIDDEN, f"{DELTA}in_proj_qkvz.weight"
    stored = (
        model_tensors("qwen3next", quantised=True) | LEGACY | {"blk.0.ssm_in.weight": floats(384, hidden)}
    )
    wide = {
        key: floats(*quant_shape_from_byte_shape(each[0].shape, each[1])) if isinstance(each, tuple) else each
        for key, each in stored.items()
    }
    scales = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
    fp8 = {
        name: Typed("F8_E4M3", np.full((384, hidden), 0x38, np.uint8)),
        f"{name}_scale_inv": scales,
    }  # ones
    found = values_of(
        write_checkpoint(tmp_path, fp8, wide, hidden_size=hidden, shared_expert_intermediate_size=hidden)
    )
    rows = with_ssm_in(found["blk.0.attn_qkv.weight"], found["blk.0.attn_gate.weight"])["blk.0.ssm_in.weight"]
    np.testing.assert_array_equal(rows, np.kron(scales, np.ones((128, 128))))


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_draft_layer_is_left_out_of_the_graph_and_the_experts(tmp_path, architecture):
    draft = {name.replace("blk.1", "blk.2"): each for name, each in NEXT.items() if "blk.1" in name}
    draft["blk.2.nextn.eh_proj.weight"] = floats(HIDDEN, 2 * HIDDEN)
    keys = {
        ".block_count": 3,
        ".nextn_predict_layers": 1,
        ".attention.recurrent_layers": [True, False, False],
    }
    keys[".full_attention_interval"] = 4  # which the list overrules
    found = read_whole_model(str(write_model(tmp_path / "draft", architecture, keys=keys, tensors=draft)))
    expected = read_whole_model(str(write_model(tmp_path, architecture)))
    assert (found.graph, found.layers) == (expected.graph, expected.layers)


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_each_missing_or_misshapen_tensor_is_named(tmp_path, architecture):
    for name, tensor in model_tensors(architecture).items():
        if re.match(r"blk\.0\.(ssm|attn_(qkv|gate)|.*shexp)|blk\.1\.attn_q", name):
            for changed, cause in ((tensor[:-2], "has shape"), (None, "is missing")):
                assert f"tensor {name} {cause}" in refusal(
                    write_model(tmp_path, architecture, tensors={name: changed})
                )


@pytest.mark.parametrize(
    "key",
    [
        *(
            f"ssm.{key}"
            for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
        ),
        "rope.dimension_count",
        "expert_shared_feed_forward_length",
    ],
)
def test_a_key_that_is_missing_or_no_number_is_named(tmp_path, key):
    for value in (None, "8", -1):
        message = refusal(write_model(tmp_path, "qwen35moe", keys={f".{key}": value}))
        assert f"qwen35moe.{key} is {'missing' if value is None else value}" in message


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("qwen35moe", {"keys": {".ssm.group_count": 3}}, "ssm.group_count is 3"),
        ("qwen35moe", {"keys": {".ssm.inner_size": 130}}, "ssm.inner_size is 130"),
        ("qwen35moe", {"keys": {".attention.recurrent_layers": [True]}}, "recurrent_layers is [True]"),
        ("qwen35moe", {"keys": {".full_attention_interval": None}}, "blk.1.attn_qkv.weight is missing"),
        ("qwen35moe", {"tensors": LEGACY}, "blk.0.attn_qkv.weight is missing"),
        ("qwen35moe", {"tensors": {"blk.0.ssm_ba.weight": floats(8, HIDDEN)}}, "ssm_ba.weight has no place"),
        ("qwen3next", {"tensors": {"blk.0.ssm_beta.weight": floats(4, HIDDEN)}}, "beta.weight has no place"),
        (
            "qwen3next",
            {"tensors": {"blk.0.ssm_in.weight": floats(384, HIDDEN)}},
            "ssm_in.weight has no place",
        ),
        ("qwen3next", {"tensors": {"blk.0.ssm_conv1d.weight": floats(4, 256)}}, "conv1d.weight has shape"),
    ],
)
def test_other_faults_are_named(tmp_path, architecture, changes, cause):
    assert cause in refusal(write_model(tmp_path, architecture, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(
            ({"tensors": {DELTA + name: None}}, f"{DELTA}{name} is missing")
            for name in ("A_log", "dt_bias", "in_proj_qkvz.weight", "in_proj_ba.weight")
        ),
        ({"tensors": {f"{DELTA}conv1d.bias": floats(256)}}, "conv1d.bias has no place"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads is 3"),
        ({"layer_types": ["linear_attention"]}, "layer_types is"),
        ({"layer_types": "linear_attention"}, "layer_types is"),
        ({"partial_rotary_factor": 0.001}, "partial_rotary_factor is 0.001"),
    ],
)
def test_a_checkpoints_fault_is_named_as_it_spells_it(tmp_path, changes, cause):
    assert cause in refusal(write_checkpoint(tmp_path, **changes))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"linear_value_head_dim": 64}, "key heads of 32 and value heads of 64"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_a_sound_checkpoint_beyond_the_kernels_says_why(tmp_path, config, reason):
    with pytest.raises(NoFamilyError, match=reason):
        read_graph(str(write_checkpoint(tmp_path, **config)))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"keys": {".ssm.inner_size": 256}}, "key heads of 32 and value heads of 64"),
        ({"keys": {".ssm.conv_kernel": 9}, "tensors": {"blk.0.ssm_conv1d.weight": floats(256, 9)}}, "9 taps"),
    ],
)
def test_a_sound_gguf_beyond_the_kernels_keeps_its_experts(tmp_path, changes, reason):
    model = read_whole_model(str(write_model(tmp_path, "qwen35moe", **changes)))
    assert (model.graph, len(model.layers)) == (None, tiny.LAYERS)
    assert reason in model.no_graph_reason
