"""The entry point: the one place where a failure becomes an exit status."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from strata_compile.cli.common.collector import collector_paused
from strata_compile.formats.errors import InputError, StrataError

_FAILED = 1
_BAD_INPUT = 2
_TYPER_INTERRUPTED = 130  # typer catches Ctrl-C itself, and exits with this


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own, and exits."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page must not fail a finished command
    try:
        try:
            with collector_paused():
                from strata_compile.cli.app import app  # here, since it takes long enough for a Ctrl-C

            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                app(args=arguments, prog_name="strata-compile")
        finally:
            _flush_stdout()
    except SystemExit as exit_:
        if exit_.code == _TYPER_INTERRUPTED:
            _interrupted()
        raise
    except KeyboardInterrupt:
        _interrupted()
    except BrokenPipeError:
        sys.exit(_FAILED)  # the reader has what it wanted, as with `| head`
    except InputError as error:
        _fail(str(error), _BAD_INPUT)
    except (StrataError, OSError) as error:
        _fail(str(error), _FAILED)
    except ModuleNotFoundError as error:
        _fail(f"{error}.\nInstall strata-compile again, with its dependencies.", _FAILED)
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


def _interrupted() -> NoReturn:
    if sys.stderr.isatty():
        print(file=sys.stderr)  # the line holds ^C, and perhaps part of an answer
    _fail("interrupted.", _FAILED)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
