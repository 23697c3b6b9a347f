"""Every form of expert on both back ends against float64, and float64 against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.codegen.build import build_artifact
from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.kernels.form import GPT_OSS, Form
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.formats.models.generated.synthetic import RandomWeights, geometry
from strata_compile.planner.plan import plan
from strata_compile.runtime import load
from strata_compile.runtime.diagnostics.reference import accuracy, reference, relative_errors
from strata_compile.runtime.diagnostics.verify import random_tokens
from strata_compile.runtime.loading import start
from support.artifacts import GeneratedModel

pytestmark = pytest.mark.usefixtures("windows_from_five_tokens")

SHAPE = {"hidden": 256, "ffn": 96, "experts": 6, "top_k": 3}
TYPES = [("Q4_K", "Q4_0", "Q8_0"), ("F16", "F16", "F16")]
TOKENS = (1, 3, 8, 9, 37)
LIMITS = ("gate_limit", "value_limit", "up_limit")
FORMS = {
    "swiglu": {},
    "fused": {"fused": True},
    "gate-clamped": {"form": [Form(gate_limit=1.0, up_limit=1.0), Form(gate_limit=2.5, up_limit=2.5)]},
    "value-clamped": {"form": [Form(value_limit=1.0, up_limit=1.0), Form()]},
    "gpt-oss": {"form": replace(GPT_OSS, biased=True)},
    "gpt-oss-fused": {"form": replace(GPT_OSS, biased=True), "fused": True},
    "gpt-oss-unbiased": {"form": GPT_OSS},
    "geglu": {"form": Form("gelu")},
    "geglu-tanh": {"form": Form("gelu_tanh")},
    "reglu": {"form": Form("relu")},
    "relu2": {"form": Form("relu2")},
    "relu2-biased": {"form": Form("relu2", biased=True)},
}


def generate(folder, name):
    options = FORMS[name]
    layers = [(up, up, down) if "fused" in options else (gate, up, down) for gate, up, down in TYPES]
    if name.startswith("relu2"):
        layers = [(None, up, down) for _, up, down in layers]
    return GeneratedModel(folder, **SHAPE, layers=layers, **options)


def tokens_for(model, layer, count):
    """Gate and up come out about as large as the inputs, so these often pass the limits."""
    x, ids, routing = random_tokens(model, count, np.arange(model.experts), np.random.default_rng(count))
    return x * np.float32((layer.form.up_limit or 1) * 0.7), ids, routing


def assert_right(experts, weights):
    for layer in weights.model.layers:
        for count in TOKENS:
            inputs = tokens_for(weights.model, layer, count)
            y = experts.forward(layer.index, *inputs)
            assert accuracy(y, reference(weights, layer, *inputs)).faults == [], (layer.index, count)


@pytest.mark.parametrize("slots", [None, 0])
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.stand_in_sweep(name=[])
def test_each_form_that_a_gguf_can_state(backend, tmp_path, name, slots):
    generated = generate(tmp_path, name)
    asked = FORMS[name].get("form", Form())
    assert [layer.form for layer in generated.model.layers] == (asked if type(asked) is list else [asked] * 2)
    with load(generated.artifact(slots), backend=backend) as experts:
        assert_right(experts, generated.weights)
        x, ids, routing = generated.tokens(2)
        x[0, 5] = np.nan
        for layer in experts.layers:
            y = experts.forward(layer, x, ids, routing)
            assert np.isnan(y[0]).all()
            assert np.isfinite(y[1]).all()


@pytest.mark.parametrize("gate", ["Q8_0", None])
@pytest.mark.stand_in_sweep(gate=[])
def test_forms_that_no_file_states(backend, small, tmp_path, gate):
    gated = [
        Form("silu", 1.3, 1.2, 0.6, 1.1, -0.5, biased=True),
        Form("gelu", 1.0, 0.9, None, None, 0.25),
        Form("relu2", 1.0, None, 0.7, 1.0),
    ]
    gateless = [Form("silu", 2.0), Form("gelu_tanh", biased=True), Form("relu")]
    model = geometry(**SHAPE, layers=[(gate, gate or "F16", "Q8_0")] * 3, form=gated if gate else gateless)
    build_artifact(plan(model, read_manifest(small.artifact()).machine), tmp_path / "artifact")
    with start(backend, read_artifact(tmp_path / "artifact"), weights := RandomWeights(model)) as experts:
        assert_right(experts, weights)


@pytest.mark.parametrize("name", ["gate-clamped", "value-clamped", "gpt-oss"])
def test_the_inputs_reach_every_limit(tmp_path, name):
    generated = generate(tmp_path, name)
    layer = generated.model.layers[0]
    inputs = tokens_for(generated.model, layer, 9)
    right = reference(generated.weights, layer, *inputs).rounded
    for limit in (limit for limit in LIMITS if getattr(layer.form, limit)):
        unlimited = replace(layer, form=replace(layer.form, **{limit: None}))
        assert accuracy(right, reference(generated.weights, unlimited, *inputs)).median > 0.03, limit


@pytest.mark.torch
@pytest.mark.parametrize(
    ("package", "module", "config", "settings", "form"),
    [
        ("qwen3_moe", "Qwen3MoeExperts", "Qwen3MoeConfig", {}, Form()),
        ("qwen3_moe", "Qwen3MoeExperts", "Qwen3MoeConfig", {"hidden_act": "gelu"}, Form("gelu")),
        ("qwen3_moe", "Qwen3MoeExperts", "Qwen3MoeConfig", {"hidden_act": "relu"}, Form("relu")),
        ("gemma4", "Gemma4TextExperts", "Gemma4TextConfig", {}, Form("gelu_tanh")),
        ("nemotron_h", "NemotronHExperts", "NemotronHConfig", {}, Form("relu2")),
        ("gpt_oss", "GptOssExperts", "GptOssConfig", {}, replace(GPT_OSS, biased=True)),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", "MiniMaxM3VLTextConfig", {}, GPT_OSS),
        ("deepseek_v4", "DeepseekV4Experts", "DeepseekV4Config", {}, Form(gate_limit=10, up_limit=10)),
        ("hy_v4", "HYV4Experts", "HYV4Config", {"swiglu_limit": 2.0}, Form(gate_limit=2, up_limit=2)),
        (
            "step3p7",
            "Step3p7Experts",
            "Step3p7TextConfig",
            {"swiglu_limits": [2.0]},
            Form(value_limit=2, up_limit=2),
        ),
    ],
)
def test_config_and_reference_agree_with_transformers(package, module, config, settings, form):
    torch = pytest.importorskip("torch")
    from importlib import import_module
    from inspect import signature

    from strata_compile.formats.models.activation import config_forms
    from strata_compile.formats.models.settings import ModelSettings

    code = import_module(f"transformers.models.{package}.modeling_{package}")
    config, module = getattr(code, config)(), getattr(code, module)
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), SHAPE["ffn"])
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), SHAPE["experts"])
    for key, value in (sizes | counts | settings | {"hidden_size": SHAPE["hidden"]}).items():
        setattr(config, key, value)
    config._experts_implementation = "eager"
    own = {"layer_idx": 0, "swiglu_limit": form.value_limit}  # Step 3.7 takes the second in transformers 5.17
    theirs = module(config, **{key: own[key] for key in own.keys() & signature(module.__init__).parameters})
    stated = config_forms(ModelSettings("config.json", config.to_dict()), config.model_type)(0)
    assert stated == replace(form, biased=False)

    gate = None if form.function == "relu2" else "F16"
    weights = RandomWeights(model := geometry(**SHAPE, layers=[(gate, "F16", "F16")], form=form))
    parameters = as_transformers_holds_them(weights, interleaved=package == "gpt_oss")
    theirs.double().load_state_dict({name: torch.tensor(value) for name, value in parameters.items()})
    x, ids, routing = tokens_for(model, model.layers[0], 9)
    with torch.no_grad():
        y = theirs(torch.tensor(x).double(), torch.tensor(ids).long(), torch.tensor(routing).double())
    assert relative_errors(y.numpy(), reference(weights, model.layers[0], x, ids, routing).exact).max() < 1e-6


def as_transformers_holds_them(weights, interleaved):
    hidden, ffn, experts = SHAPE["hidden"], SHAPE["ffn"], SHAPE["experts"]
    *inner, down = (
        np.stack(raw).view(np.float16)
        for raw in zip(*(weights.matrices(0, e) for e in range(experts)), strict=True)
    )
    inner, down = [each.reshape(experts, ffn, hidden) for each in inner], down.reshape(experts, hidden, ffn)
    if not interleaved:
        return {"gate_up_proj" if len(inner) == 2 else "up_proj": np.hstack(inner), "down_proj": down}
    *inner_biases, down_biases = np.hsplit(weights.biases(0), [ffn, 2 * ffn])
    return {
        "gate_up_proj": np.stack(inner, 2).reshape(experts, 2 * ffn, hidden).mT,
        "gate_up_proj_bias": np.stack(inner_biases, 2).reshape(experts, 2 * ffn),
        "down_proj": down.mT,
        "down_proj_bias": down_biases,
    }
