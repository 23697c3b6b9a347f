"""Runs the command line in this process."""

import contextlib
import io
from dataclasses import dataclass

import pytest

from strata_compile.cli.main import main


@dataclass(frozen=True)
class Outcome:
    status: object
    stdout: str
    stderr: str


def run(*arguments: object) -> Outcome:
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_,
    ):
        main([str(argument) for argument in arguments])
    return Outcome(exit_.value.code, stdout.getvalue(), stderr.getvalue())
