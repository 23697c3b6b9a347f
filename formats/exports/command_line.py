"""Arguments as one line that the planned machine's shell reads back unchanged."""

import re
import shlex
from collections.abc import Sequence

from strata_compile.formats.machine import System


def join_arguments(arguments: Sequence[str], system: System | None) -> str:
    """For PowerShell on Windows, and a POSIX shell elsewhere."""
    return " ".join(map(_for_powershell, arguments)) if system == "windows" else shlex.join(arguments)


def _for_powershell(argument: str) -> str:
    if re.fullmatch(r"[\w:\\/.-]+", argument):
        return argument
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", argument) + "'"  # curly quotes end a string too
