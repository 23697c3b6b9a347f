"""llama.cpp's converter and programs, in the folder of benchmarks/granite/prepare.sh: STRATA_GRANITE."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def prepared() -> Path:
    if "STRATA_GRANITE" not in os.environ:
        pytest.skip("run these with `make test-real`")
    return Path(os.environ["STRATA_GRANITE"]).resolve()


def _run(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def program(name, *arguments):
    return _run(prepared() / "bin" / name, *arguments)


def token_ids(gguf: Path, text_file: Path) -> list[int]:
    return json.loads(program("llama-tokenize", "-m", gguf, "-f", text_file, "--ids", "--no-escape").stdout)


def convert(checkpoint: Path, folder: Path, *options) -> Path:
    """The last shard. The checkpoint gets Granite's tokenizer, since the converter takes only known ones."""
    (checkpoint / "chat_template.jinja").unlink(missing_ok=True)
    shutil.copytree(prepared() / "tokenizer", checkpoint, dirs_exist_ok=True)
    folder.mkdir()
    converter = prepared() / "llama.cpp" / "convert_hf_to_gguf.py"
    _run(sys.executable, converter, checkpoint, "--outfile", folder / "model.gguf", *options)
    return max(folder.iterdir())
