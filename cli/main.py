"""The entry point: the list of commands, and the one place where a failure becomes an exit status."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from strata_compile.cli.bench import bench
from strata_compile.cli.build import build
from strata_compile.cli.common.command import Command
from strata_compile.cli.demo import demo
from strata_compile.cli.explain import explain
from strata_compile.cli.export import export
from strata_compile.cli.generate import generate
from strata_compile.cli.plan import plan
from strata_compile.cli.probe import probe
from strata_compile.cli.profile import profile
from strata_compile.cli.serve import serve
from strata_compile.cli.simulate import simulate
from strata_compile.cli.verify import verify
from strata_compile.formats.errors import InputError, StrataError

_FAILED = 1
_BAD_INPUT = 2
_TYPER_INTERRUPTED = 130  # typer catches Ctrl-C itself, and exits with this

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help and usage errors, in which brackets are only brackets
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, probe, plan, explain, simulate, export, build, verify, bench, generate, serve):
    app.command(cls=Command)(command)
app.add_typer(profile)


def _show_version(wanted: bool) -> None:
    if not wanted:
        return
    from importlib import metadata

    try:
        print(f"strata-compile {metadata.version('strata-compile')}")
    except metadata.PackageNotFoundError:
        print("strata-compile (a source tree, not installed)")
    raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Plan, compile and run the experts of a Mixture-of-Experts model on the GPUs you have."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own, and exits."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page must not fail a finished command
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                app(args=arguments, prog_name="strata-compile")
        finally:
            _flush_stdout()
    except SystemExit as exit_:
        if exit_.code == _TYPER_INTERRUPTED:
            _fail("interrupted.", _FAILED)
        raise
    except BrokenPipeError:
        sys.exit(_FAILED)  # the reader has what it wanted, as with `| head`
    except InputError as error:
        _fail(str(error), _BAD_INPUT)
    except (StrataError, OSError) as error:
        _fail(str(error), _FAILED)
    except Exception as error:
        _fail(f"unexpected {type(error).__name__}: {error}\nPlease report it, with the command.", _FAILED)


def _show_warning(message: Warning | str, *_where: object, **_options: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _flush_stdout() -> None:
    """Fails here rather than as the interpreter exits, where it would print a report of its own."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
