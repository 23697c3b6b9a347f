"""A command that is given the wrong kind of file says what it is, or how to make the right one."""

import pytest

from strata_compile.formats.manifest_file import read_manifest
from support.checkpoints import separate_experts, write_gguf, write_safetensors
from support.command import run

PLAN = ("plan", "qwen3.8-flash-next-q2_0", "--gpu", "RTX 3090")


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("wrong") / "plan.json"
    assert run(*PLAN, "-o", path).status == 0
    return path


def refusal(*arguments):
    outcome = run(*arguments)
    assert outcome.status == 2
    return " ".join(outcome.stderr.split())


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_plan_for_an_artifact(plan, command):
    assert "is a file, and an artifact is a folder. If it is a model or a plan" in refusal(command, plan)


def test_a_plan_for_a_profile(plan):
    for command in (("profile", "show"), ("simulate", plan, "--trace"), (*PLAN, "--profile")):
        assert "is a plan, not a profile or a trace" in refusal(*command, plan)


def test_only_a_plan_is_called_a_finished_plan(plan, tmp_path):
    (tmp_path / "counts.json").write_text('{"3,1": 4}')

    def said(path, *inputs):
        return refusal("build", path, *inputs, "-o", tmp_path / "out")

    assert "is a finished plan" in said(plan, *PLAN[2:])
    assert "is not a GGUF file" in said(tmp_path / "counts.json", *PLAN[2:])
    assert "there is no such file" in said(tmp_path / "absent.json", *PLAN[2:])
    assert "is not a manifest" in said(tmp_path / "counts.json")
    assert "Make one with `strata-compile plan`" in said(tmp_path / "absent.json")


def test_a_model_may_be_named_by_a_json_file(tmp_path):
    folder = write_safetensors(tmp_path / "checkpoint", separate_experts(0), separate_experts(1))
    write_gguf(gguf := tmp_path / "model.json")
    names = {gguf: gguf, folder / "config.json": folder, folder / "model.safetensors.index.json": folder}
    for name, source in names.items():
        outcome = run("build", name, *PLAN[2:], "-o", tmp_path / "out")
        assert outcome.status == 0, outcome.stderr
        assert read_manifest(tmp_path / "out").model.source == str(source)


def test_a_name_for_a_plan():
    assert "Make one with `strata-compile plan`" in refusal("explain", PLAN[1])


def test_llama_cpps_flags_are_all_answered_at_once():
    said = refusal("serve", "-m", "a.gguf", "-ngl", 99, "--ctx-size=8192", "-np", 2, "--port", 0)
    assert said.removeprefix("error: ") == " ".join(
        [
            "-m is llama.cpp's flag. Name the model with no flag before it.",
            "-ngl is llama.cpp's flag. Leave it out, since that is chosen for you.",
            "--ctx-size is llama.cpp's flag. Here it is --context.",
            "-np is llama.cpp's flag. Here it is --parallel.",
        ]
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ("generate", "absent.gguf", "--raw", "--prompt", "-ngl"),
        ("generate", "--prompt", "a", "--", "-m"),
        ("export", "absent.gguf", "--to", "llama.cpp", "-np", 2),
    ],
)
def test_a_value_or_a_flag_of_ours_is_not_taken_for_llama_cpps(arguments):
    assert "there is no such file" in refusal(*arguments)


def test_a_stray_word_gets_no_advice_about_another_commands_flags(tmp_path):
    said = refusal("generate", tmp_path, "hello", "--prompt", "well")
    assert "'hello' follows no flag" in said
    assert "--gpu" not in said
