"""The operating system that this process runs on, which need not be the one that a plan names."""

import platform
import sys

from strata_compile.formats.machine import System


def this_system() -> System:
    if sys.platform == "win32":
        return "windows"
    return "wsl" if "microsoft" in platform.release().lower() else "linux"
