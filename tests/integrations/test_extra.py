"""The base install needs no torch."""

import subprocess
import sys


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_command_line_starts_without_integrations():
    loaded = python("import sys, strata_compile.cli.main; print(*sys.modules)").split()
    assert "strata_compile.cli.main" in loaded
    assert not {"torch", "transformers", "strata_compile.integrations"} & set(loaded)


def test_without_torch_the_error_names_the_extra():
    code = """
import sys
from strata_compile.formats.errors import StrataError
sys.modules["torch"] = None
try:
    import strata_compile.integrations
except ImportError as error:
    print(isinstance(error, StrataError), error)
"""
    assert python(code).startswith("True Running a whole model needs torch")
    assert "strata-compile[torch]" in python(code)
