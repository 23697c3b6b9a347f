"""GLM, MiniMax, Step and Laguna from their GGUFs. test_against_transformers.py has their logits."""

import json
import math

import numpy as np
import pytest

from strata_compile.families import NoFamilyError, read_graph
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.fusion import AttentionStep, Lookup, Mixture, Projection, fuse
from strata_compile.formats.graph.operators import Attend, Route
from strata_compile.formats.models.source import read_model
from support.command import run
from support.family_models import BY_SIGMOID, LAYERS, WINDOW, draft_layer, model_tensors, write_model

YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 32.0}
YARN |= {".rope.scaling.original_context_length": 8192}


@pytest.fixture
def graph_of(tmp_path):
    return lambda *arguments, **options: read_graph(str(write_model(tmp_path, *arguments, **options)))


@pytest.mark.parametrize("architecture", ["glm4moe", "step35", "laguna"])
def test_gates_scales_and_sums_take_no_step(graph_of, architecture):
    layer = [Projection, AttentionStep, *[Projection] * 3]
    steps = fuse(graph_of(architecture))
    assert [type(step) for step in steps] == [Lookup, *layer * 2, Mixture, Projection]
    assert [step.choice.scale for step in steps if getattr(step, "choice", None)] == [2.5]


@pytest.mark.parametrize(
    ("window", "wanted"), [(WINDOW, [None, WINDOW, WINDOW, WINDOW, None]), (None, [None] * 5)]
)
def test_lagunas_first_layer_of_four_sees_everything(graph_of, window, wanted):
    graph = graph_of("laguna", layers=5, keys={".attention.sliding_window": window})
    assert [each.sliding_window for each in graph.operators if isinstance(each, Attend)] == wanted


def test_a_published_lagunas_yarn_has_llama_cpps_scale_though_it_states_1(graph_of):
    stated = {".rope.scaling.yarn_attn_factor": 1.0, ".rope.scaling.yarn_ext_factor": 32.0}
    full, sliding = graph_of("laguna", keys=YARN | stated).rotations
    assert (full.scale, sliding.scale) == pytest.approx((1 + 0.1 * math.log(32), 1))


def test_ollamas_laguna_is_read_as_llama_cpps(graph_of):
    usual = {".rope.scaling.yarn_beta_fast": 64.0, ".rope.scaling.yarn_beta_slow": 2.0}
    usual |= {".rope.scaling.yarn_attn_factor": 1.25, ".attention.sliding_window_pattern": [True, False]}
    theirs = {".rope.scaling.beta_fast": 64.0, ".rope.scaling.beta_slow": 2.0}
    theirs |= {".rope.scaling.attn_factor": 1.25, ".attention.layer_types": [1, 0]}
    theirs |= {".rope.swa.freq_base": 100.0, ".rope.swa.dimension_count": 64}
    theirs |= dict.fromkeys((".rope.freq_base_swa", ".rope.dimension_count_swa"))
    gates = {f"blk.{n}.attn_gate.weight": None for n in range(LAYERS)}
    tensors = gates | {name.replace("_gate", "_g"): model_tensors("laguna")[name] for name in gates}
    assert graph_of("laguna", keys=YARN | theirs, tensors=tensors) == graph_of("laguna", keys=YARN | usual)


def test_the_limits_of_steps_first_files_are_followed(tmp_path):
    def read(of_experts, of_shared):
        path = str(write_model(tmp_path, "step35", keys={of_experts: [0.0, 7.0], of_shared: [0.0, 16.0]}))
        return read_graph(path), [layer.form for layer in read_model(path).layers]

    assert read(".swiglu_limits", ".swiglu_limits_shared") == read(".swiglu_clamp_exp", ".swiglu_clamp_shexp")


@pytest.mark.parametrize(
    ("groups", "kept", "wanted"), [(3, 2, (3, 2)), (3, 3, (1, 1)), (1, 1, (1, 1)), (0, 0, (1, 1))]
)
def test_groups_count_only_if_some_are_left_out(graph_of, groups, kept, wanted):
    graph = graph_of("glm4moe", keys={".expert_group_count": groups, ".expert_group_used_count": kept})
    assert [(each.groups, each.kept_groups) for each in graph.operators if isinstance(each, Route)] == [
        wanted
    ]


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("glm4moe", {"tensors": {"blk.1.exp_probs_b.bias": None}}, "exp_probs_b.bias is missing"),
        ("glm4moe", {"tensors": {"blk.0.ffn_down.weight": None}}, "blk.0.ffn_down.weight is missing"),
        ("glm4moe", {"tensors": {"blk.1.attn_q_norm.weight": None}}, "blk.1.attn_q_norm.weight is missing"),
        ("glm4moe", {"keys": {".rope.dimension_count": None}}, "dimension_count is missing"),
        ("glm4moe", {"keys": {".expert_shared_count": None}}, "_shexp.weight has no place"),
        ("glm4moe", {"keys": {".expert_group_count": 4}}, "a divisor of the 6 experts"),
        ("glm4moe", {"keys": {".expert_group_count": 2}}, "expert_group_used_count is missing"),
        ("glm4moe", {"keys": {".expert_weights_scale": -1.0}}, "expert_weights_scale is -1"),
        ("minimax-m2", {"tensors": {"blk.0.attn_q_norm.weight": np.ones(64, "f")}}, "ask for .256."),
        ("step35", {"keys": {".attention.sliding_window_pattern": None}}, "pattern is missing"),
        ("step35", {"keys": {".attention.head_count": [4]}}, "an entry for each of the 2 layers"),
        ("step35", {"keys": {".rope.dimension_count": 6}}, "a multiple of 4"),
        (
            "laguna",
            {"tensors": {"blk.1.attn_gate.weight": np.ones((8, 64), "f")}},
            "attn_gate.weight has shape",
        ),
    ],
)
def test_a_faulty_file_is_refused_by_name(graph_of, architecture, changes, cause):
    with pytest.raises(InputError, match=cause) as caught:
        graph_of(architecture, **changes)
    assert not isinstance(caught.value, NoFamilyError)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({".expert_gating_func": 1}, "expert_gating_func = 1"),
        ({".rope.freq_base_per_layer": [5e6, 1e4]}, "freq_base_per_layer"),
        ({".rope.dimension_count_per_layer": [32, 64]}, "dimension_count_per_layer"),
        ({".rope.scaling.apply_mask": 1}, "apply_mask"),
        ({".swiglu_clamp_shexp": [0.0, 0.1]}, "as little as 0.1"),
        ({".expert_group_count": 6, ".expert_group_used_count": 3}, "6 experts in 6 groups"),
    ],
)
def test_what_no_kernel_follows_is_not_passed_over(graph_of, keys, cause):
    with pytest.raises(NoFamilyError, match=cause):
        graph_of("step35", keys=keys)


@pytest.mark.parametrize("architecture", BY_SIGMOID)
def test_one_command_answers_alike_with_drafts_and_without(tmp_path, architecture):
    model = write_model(
        tmp_path, architecture, **draft_layer(architecture) if architecture == "glm4moe" else {}
    )
    asked = "generate", model, "--prompt", "so on and so on and so on", "--max-tokens", 30, "--backend", "cpu"
    answers = [run(*asked, "--json", "--draft", draft) for draft in ("off", "auto")]
    assert [each.status for each in answers] == [0, 0], answers[0].stderr + answers[1].stderr
    without, drafted = (json.loads(each.stdout) for each in answers)
    assert drafted["tokens"] == without["tokens"]
    assert drafted["drafted_tokens"] or architecture != "glm4moe"
