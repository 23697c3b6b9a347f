import gc
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.models.source import open_weights, read_model
from support.checkpoints import EXPERTS, gguf_layer, write_gguf


@pytest.mark.parametrize(
    "name", ["qwen3.8-flash-next-q2_0", "Qwen3.8-Flash-Next Q2_0", "qwen3.8-flash-next:Q2_0"]
)
def test_builtin(name: str) -> None:
    model = read_model(name)
    assert (model.source, model.architecture) == ("qwen3.8-flash-next-q2_0", "qwen4exp")
    assert (len(model.layers), model.experts, model.top_k, model.hidden) == (48, 512, 10, 2560)
    assert {(layer.ffn, layer.down, layer.blob_bytes) for layer in model.layers} == {(640, "Q2_0", 1_382_400)}


def test_builtin_has_no_weights() -> None:
    with pytest.raises(InputError, match=r"no weights(?s:.*)--model"):
        open_weights("qwen3.8-flash-next-q2_0")


@pytest.mark.parametrize(
    ("source", "suggestion"),
    [
        ("qwen3.8-flash-next-q2", "qwen3.8-flash-next-q2_0"),
        ("qwen38-flashnext-q2_0", "qwen3.8-flash-next-q2_0"),
        ("tiny.ggfu", "tiny.gguf"),
        ("org/name", "hf:org/name"),
    ],
)
def test_near_names(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, source: str, suggestion: str) -> None:
    write_gguf(tmp_path / "tiny.gguf")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"Did you mean {suggestion}\\?"):
        read_model(source)


@pytest.mark.parametrize(
    "source", ["", "x" * 5000, "~nobody-at-all/model", "a\0b"], ids=lambda s: repr(s[:9])
)
def test_odd_sources(source: str) -> None:
    with pytest.raises(InputError):
        read_model(source)


def test_source_is_absolute(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    path = write_gguf(tmp_path / "tiny.gguf")
    monkeypatch.chdir(tmp_path)
    assert read_model("tiny.gguf").source == read_model(".").source == str(path)


def test_fingerprint_follows_the_headers_not_the_path(tmp_path: Path) -> None:
    path = write_gguf(tmp_path / "a.gguf")
    model = read_model(str(path))
    moved = read_model(str(path.rename(tmp_path / "no-suffix")))
    requantised = read_model(str(write_gguf(path, gguf_layer(0) | gguf_layer(1, ("Q4_0",) * 3))))
    assert replace(moved, source=model.source) == model
    assert requantised.fingerprint != model.fingerprint


def test_folder_with_no_model_or_several(tmp_path: Path) -> None:
    (tmp_path / "mmproj-f16.gguf").touch()
    with pytest.raises(InputError, match=r"no \.gguf or \.safetensors model"):
        read_model(str(tmp_path))
    write_gguf(tmp_path / "a.gguf")
    write_gguf(tmp_path / "b.gguf")
    with pytest.raises(InputError, match=r"2 models(?s:.*)a\.gguf\n.*b\.gguf$"):
        read_model(str(tmp_path))


def test_views_are_read_only_and_outlive_close(tmp_path: Path) -> None:
    weights = open_weights(str(write_gguf(tmp_path / "tiny.gguf")))
    gate = weights.matrices(1, 2)[0]
    before = gate.tobytes()
    assert (gate.ndim, gate.dtype, gate.flags.writeable) == (1, np.uint8, False)
    assert np.shares_memory(gate, weights.matrices(1, 2)[0])

    weights.close()
    weights.close()
    gc.collect()
    assert gate.tobytes() == before
    with pytest.raises(StrataError, match="closed"):
        weights.matrices(1, 2)


@pytest.mark.parametrize(("layer", "expert"), [(2, 0), (0, -1), (0, EXPERTS)])
def test_no_such_expert(tmp_path: Path, layer: int, expert: int) -> None:
    with pytest.raises(InputError, match=f"no expert {expert} in layer {layer}"):
        open_weights(str(write_gguf(tmp_path / "tiny.gguf"))).matrices(layer, expert)


def test_local_models_do_not_import_the_hub(tmp_path: Path) -> None:
    program = (
        "import sys; from strata_compile.formats.models.source import read_model; "
        "read_model(sys.argv[1]); sys.exit('huggingface_hub' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, write_gguf(tmp_path / "tiny.gguf")]).returncode == 0
