"""A command that is given the wrong kind of file says what it is, or how to make the right one."""

import pytest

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


def test_a_name_for_a_plan():
    assert "Make one with `strata-compile plan`" in refusal("explain", PLAN[1])


def test_a_stray_word_gets_no_advice_about_another_commands_flags(tmp_path):
    said = refusal("generate", tmp_path, "hello", "--prompt", "well")
    assert "'hello' follows no flag" in said
    assert "--gpu" not in said
