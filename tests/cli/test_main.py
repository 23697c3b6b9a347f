import os
import subprocess
import sys

import pytest

from strata_compile.cli.app import app
from strata_compile.formats.errors import InputError, StrataError
from support.command import run

MAIN = "from strata_compile.cli.main import main; main()"
PLAN = ("plan", "qwen3.8-flash-next-q2_0", "--gpu", "RTX 3090")


def spawn(code, *arguments, **options):
    options.setdefault("stdout", subprocess.PIPE)
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)


def test_version():
    outcome = run("--version")
    assert (outcome.status, outcome.stdout.split()[0]) == (0, "strata-compile")


@pytest.mark.parametrize("name", [command.callback.__name__ for command in app.registered_commands])
def test_every_command_has_help(name):
    outcome = run(name, "--help")
    assert outcome.status == 0
    assert f"Usage: strata-compile {name}" in outcome.stdout


@pytest.mark.parametrize("group", [(), ("profile",)])
def test_no_summary_of_a_command_is_cut_short(group, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    summaries = run(*group, "--help").stdout.partition("Commands:")[2]
    assert summaries and "..." not in summaries


def test_a_misspelt_option_is_bad_input():
    outcome = run(*PLAN, "--polcy", "x")
    assert outcome.status == 2
    assert "--policy" in outcome.stderr


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("no [[gpu]] table"), 2, "error: no [[gpu]] table\n"),
        (StrataError("no driver"), 1, "error: no driver\n"),
        (OSError(28, "No space left"), 1, "No space left"),
        (KeyError("slot"), 1, "unexpected KeyError: 'slot'"),
        (KeyboardInterrupt(), 1, "interrupted"),
    ],
)
def test_a_failure_is_a_message_and_a_status(monkeypatch, error, status, message):
    def fail(*arguments, **given):
        raise error

    monkeypatch.setattr("strata_compile.cli.common.inputs.plan_from_inputs", fail)
    outcome = run(*PLAN)
    assert (outcome.status, outcome.stdout) == (status, "")
    assert message in outcome.stderr


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("KeyboardInterrupt", "error: interrupted.\n"),
        ("ModuleNotFoundError('No typer')", "its dependencies.\n"),
    ],
)
def test_a_failure_while_it_starts_has_no_traceback(error, message):
    code = f"""
import sys
class Finder:
    def find_spec(name, *_):
        if name == "typer":
            raise {error}
sys.meta_path.insert(0, Finder)
{MAIN}"""
    result = spawn(code, "--help")
    assert result.returncode == 1 and result.stderr.endswith(message)


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_closed_pipe_ends_quietly(flags):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = spawn(MAIN, *PLAN, *flags, stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")


def test_the_table_survives_an_ascii_terminal():
    result = spawn(MAIN, *PLAN, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0
    assert "experts held" in result.stdout


def test_planning_imports_nothing_heavy():
    code = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {MAIN}"
    modules = set(spawn(code, *PLAN).stdout.splitlines()[-1].split())
    assert "strata_compile.planner.plan" in modules
    assert not modules & {"cuda", "huggingface_hub", "jinja2", "numba", "pynvml"}
