from pathlib import Path

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.source import read_model
from strata_compile.formats.slot import require_kernels
from support.checkpoints import EXPERTS, floats, gguf_layer, separate_experts, write_gguf, write_safetensors


@pytest.mark.parametrize(
    ("architecture", "keys", "activation"),
    [
        ("granitemoe", {}, "swiglu"),
        ("qwen4exp", {}, "swiglu"),
        ("gpt-oss", {}, "swiglu-oai"),
        ("minimax-m3", {}, "swiglu-oai"),
        ("gemma4", {}, "geglu"),
        ("grok", {}, "geglu"),
        ("smallthinker", {}, "reglu"),
        ("step35", {"swiglu_clamp_exp": [0.0, 7.0]}, "swiglu-clamped"),
        ("step35", {"swiglu_clamp_exp": [0.0, 0.0], "swiglu_clamp_shexp": [7.0, 7.0]}, "swiglu"),
        ("deepseek4", {"swiglu_clamp_exp": 10.0}, "swiglu-clamped"),
        ("novel", {"hidden_activation": "gelu"}, "geglu"),
    ],
)
def test_gguf(
    tmp_path: Path,
    caplog: pytest.LogCaptureFixture,
    architecture: str,
    keys: dict[str, object],
    activation: str,
) -> None:
    assert (
        read_model(str(write_gguf(tmp_path / "m.gguf", None, architecture, **keys))).activation == activation
    )
    assert not caplog.records


def test_a_guess_comes_with_a_warning(tmp_path: Path, caplog: pytest.LogCaptureFixture) -> None:
    assert read_model(str(write_gguf(tmp_path / "m.gguf", None, "novel"))).activation == "swiglu"
    assert "architecture novel is unknown" in caplog.text


@pytest.mark.parametrize("extra", ["ffn_down_exps.scale", "ffn_up_exps.bias", "ffn_post_exp_norm.weight"])
def test_swiglu_with_more_than_matrices_is_other(tmp_path: Path, extra: str) -> None:
    path = write_gguf(tmp_path / "m.gguf", gguf_layer(0) | {f"blk.0.{extra}": floats(EXPERTS)})
    model = read_model(str(path))
    assert model.activation == "other"
    with pytest.raises(InputError, match="`plan` and `export`"):
        require_kernels(model)


@pytest.mark.parametrize(
    ("architecture", "keys"), [("kimi-k3", {}), ("novel", {"activation.situ_beta": 4.0})]
)
def test_function_without_a_label_is_other(
    tmp_path: Path, architecture: str, keys: dict[str, object]
) -> None:
    assert read_model(str(write_gguf(tmp_path / "m.gguf", None, architecture, **keys))).activation == "other"


def test_swiglu_needs_a_gate(tmp_path: Path) -> None:
    tensors = gguf_layer(0)
    del tensors["blk.0.ffn_gate_exps.weight"]
    with pytest.raises(InputError, match="no gate matrix"):
        read_model(str(write_gguf(tmp_path / "m.gguf", tensors)))


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, "swiglu"),
        ({"swiglu_limit": 10.0}, "swiglu-clamped"),
        ({"expert_swiglu_limit_list": [0, 4]}, "swiglu-clamped"),
        ({"swiglu_limits_shared": [0, 4]}, "swiglu"),
        ({"swiglu_alpha": 1.702, "swiglu_limit": 7.0}, "swiglu-oai"),
        ({"hidden_act": None, "hidden_activation": "gelu_pytorch_tanh"}, "geglu"),
        ({"hidden_act": "relu"}, "reglu"),
        ({"hidden_act": "mish"}, "other"),
    ],
)
def test_config(tmp_path: Path, config: dict[str, object], activation: str) -> None:
    assert (
        read_model(str(write_safetensors(tmp_path, separate_experts(0), **config))).activation == activation
    )
