"""llama.cpp's converter and programs, in the folder of benchmarks/granite/prepare.sh: STRATA_GRANITE."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_GLMS_MARKERS = ("[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>")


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


def _give_glms_markers(checkpoint):
    """The converter looks them up by name."""
    for file in (checkpoint / each.name for each in (prepared() / "tokenizer").iterdir()):
        text = file.read_text("utf-8")
        for spare, marker in zip(("start", "text", "code", "output"), _GLMS_MARKERS, strict=True):
            text = text.replace(f"<jupyter_{spare}>", marker)
        file.write_text(text, "utf-8")


def convert(checkpoint: Path, folder: Path, *options) -> Path:
    """The last shard. The checkpoint gets Granite's tokenizer, since the converter takes only known ones."""
    (checkpoint / "chat_template.jinja").unlink(missing_ok=True)
    shutil.copytree(prepared() / "tokenizer", checkpoint, dirs_exist_ok=True)
    model_type = json.loads((checkpoint / "config.json").read_text())["model_type"]
    if "glm" in model_type:
        _give_glms_markers(checkpoint)
    if "gemma" in model_type:  # whose converter takes only one that looks like SentencePiece
        tokenizer = json.loads((file := checkpoint / "tokenizer.json").read_text("utf-8"))
        tokenizer["model"]["byte_fallback"] = True
        file.write_text(json.dumps(tokenizer | {"decoder": {"type": "Sequence", "decoders": []}}))
    folder.mkdir()
    converter = prepared() / "llama.cpp" / "convert_hf_to_gguf.py"
    _run(sys.executable, converter, checkpoint, "--outfile", folder / "model.gguf", *options)
    return max(folder.iterdir())
