"""The base install needs no torch."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from strata_compile.engine import extras


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_command_line_starts_without_the_engine_or_integrations():
    loaded = python("import sys, strata_compile.cli.app; print(*sys.modules)").split()
    assert "strata_compile.cli.app" in loaded
    assert not {"torch", "transformers", "strata_compile.integrations", "strata_compile.engine"} & set(loaded)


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
    said = python(code)
    assert said.startswith("True Running a model in transformers needs torch")
    assert "but torch is not installed" in said
    assert '\nRun: pip install "torch>=' in said and "strata" not in said


@pytest.mark.parametrize("extra", ["torch", "serve"])
def test_the_advice_installs_what_the_extra_does(extra, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    listed = project["project"]["optional-dependencies"][extra]
    monkeypatch.setattr(extras, "find_spec", str)
    monkeypatch.setattr(extras.metadata, "version", lambda _: "0.9.0+cpu")
    with pytest.raises(ImportError, match=r"0\.9\.0\+cpu is too old") as raised:
        extras.require_extra(extra, "It")
    assert str(raised.value).endswith("pip install " + " ".join(f'"{each}"' for each in listed))
