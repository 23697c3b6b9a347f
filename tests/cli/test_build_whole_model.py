"""What `plan` and `build` refuse of a model's dense part, and what `build` says of it."""

import json

import numpy as np
import pytest

from strata_compile.families import read_graph
from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.manifest_file import read_manifest
from support.command import run
from support.family_models import write_model

CARD = ("--gpu", "RTX 3060")


def build(model, tmp_path, *options):
    """The artifact, and the lines after the one that says that it was written."""
    outcome = run("build", model, "-o", tmp_path / "artifact", *options)
    assert outcome.status == 0, outcome.stderr
    return read_artifact(tmp_path / "artifact"), outcome.stderr.partition("with kernels for sm_86\n")[2]


def test_a_model_with_a_family_is_compiled_whole_without_a_word(tmp_path):
    artifact, said = build(model := write_model(tmp_path), tmp_path, *CARD)
    assert artifact.manifest.model.graph == read_graph(str(model))
    assert artifact.targets[0].program and not said


@pytest.mark.parametrize("command", ["plan", "build"])
@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"keys": {".attention.layer_norm_rms_epsilon": None}}, "qwen3moe.attention.layer_norm_rms_epsilon"),
        ({"tensors": {"blk.1.attn_k_norm.weight": None}}, "blk.1.attn_k_norm.weight"),
        ({"tensors": {"blk.0.attn_extra.weight": np.ones(8, np.float32)}}, "blk.0.attn_extra.weight"),
        ({"tensors": {"blk.1.attn_v.weight": np.ones((96, 64), np.float32)}}, "blk.1.attn_v.weight"),
        ({"keys": {".attention.key_length": None}}, "qwen3moe.attention.key_length is missing"),
        (
            {"architecture": "gpt-oss", "tensors": {"blk.1.ffn_up_exps.bias": None}},
            "blk.1.ffn_up_exps.bias is missing",
        ),
        (
            {"architecture": "granitemoe", "tensors": {"token_embd.weight": np.ones((260, 64), np.float16)}},
            "token_embd.weight has 260 rows for 264 tokens",
        ),
    ],
    ids=[
        *("missing key", "missing tensor", "unknown tensor", "misshapen tensor"),
        *("missing key with a default", "missing bias of experts", "short embedding"),
    ],
)
def test_a_fault_is_refused_by_name_and_nothing_is_written(tmp_path, command, changes, name):
    outcome = run(command, write_model(tmp_path, **changes), *CARD, "-o", tmp_path / "out")
    assert outcome.status == 2 and name in outcome.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("architecture", "consequence"),
    [("qwen3moe", "The rest will run in transformers"), ("llama", "as --dense")],
)
def test_it_says_why_a_model_has_no_graph_and_what_follows(tmp_path, architecture, consequence):
    keys = {".rope.scaling.type": "longrope", ".rope.scaling.factor": 2.0}
    artifact, said = build(write_model(tmp_path, architecture, keys=keys), tmp_path, *CARD)
    assert "longrope" in said and consequence in said and not artifact.targets[0].program
    assert artifact.manifest.model.no_graph_reason in said


def test_a_file_of_experts_alone_needs_dense_and_a_description_needs_the_file(tmp_path, small):
    assert "as --dense" in build(small.path, tmp_path, *CARD)[1]
    assert "as --model" in build("qwen3.8-flash-next-q2_0", tmp_path, *CARD)[1]


def test_a_tokenizer_that_cannot_be_read_is_named_at_the_build(tmp_path):
    artifact, said = build(write_model(tmp_path, keys={"tokenizer.ggml.merges": None}), tmp_path, *CARD)
    assert "cannot read the tokenizer" in said and "ggml.merges" in said and artifact.targets[0].program


@pytest.mark.parametrize(
    ("key", "known"), [("tokenizer.ggml.pre", "glm4"), ("tokenizer.ggml.model", "gemma4")]
)
def test_an_unknown_tokenizer_is_refused_at_the_build_and_can_be_planned(tmp_path, key, known):
    model = write_model(tmp_path, keys={key: "new"})
    outcome = run("build", model, "-o", tmp_path / "artifact", *CARD)
    assert outcome.status == 2 and f"{key} is 'new'" in outcome.stderr and known in outcome.stderr
    assert not (tmp_path / "artifact").exists()
    assert run("plan", model, *CARD).status == 0
    assert "cannot read the tokenizer" in build(model, tmp_path, *CARD, "--incomplete")[1]


def test_an_unknown_architecture_is_refused_at_the_build_and_can_be_planned_and_exported(tmp_path):
    model = write_model(tmp_path, "olmoe")
    outcome = run("build", model, "-o", tmp_path / "artifact", *CARD)
    assert outcome.status == 2 and "olmoe is not supported" in outcome.stderr and "glm4moe" in outcome.stderr
    assert not (tmp_path / "artifact").exists()
    assert run("plan", model, *CARD, "-o", plan := tmp_path / "plan.json").status == 0
    assert run("export", plan, "--to", "llama.cpp").status == 0
    artifact, said = build(model, tmp_path, *CARD, "--incomplete")
    assert "as --dense" in said and not artifact.targets[0].program


@pytest.fixture
def old_plan(tmp_path):
    """Of version 1, beside its model."""
    run("plan", write_model(tmp_path), *CARD, "-o", path := tmp_path / "plan.json")
    document = json.loads(path.read_bytes()) | {"version": 1}
    del document["graph"], document["model"]["no_graph_reason"]
    path.write_text(json.dumps(document))
    return path


def test_an_old_plan_gets_its_graph_and_keeps_its_placement(tmp_path, old_plan):
    artifact, said = build(old_plan, tmp_path)
    assert artifact.manifest.model.graph == read_graph(str(tmp_path / "qwen3moe.gguf"))
    assert artifact.manifest.cards == read_manifest(old_plan).cards
    assert artifact.targets[0].program and not said


@pytest.mark.parametrize("replaced", [False, True])
def test_an_old_plan_builds_its_experts_where_its_model_is_not(tmp_path, old_plan, replaced):
    write_model(tmp_path, layers=3) if replaced else (tmp_path / "qwen3moe.gguf").unlink()
    artifact, said = build(old_plan, tmp_path)
    assert artifact.manifest == read_manifest(old_plan) and "its model is not at" in said
