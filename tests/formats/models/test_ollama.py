"""gpt-oss as Ollama stores it, and GGUFs under any name."""

import shlex

import gguf
import numpy as np
import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.source import open_weights, read_model
from support.checkpoints import write_gguf
from support.command import run
from support.ollama import EXPERTS, LAYERS, WINDOW, write_blob

both_forms = pytest.mark.parametrize("first", [True, False], ids=["first", "current"])


@both_forms
def test_it_is_gpt_oss(tmp_path, first):
    model = read_model(str(write_blob(tmp_path, first=first)[0]))
    assert [layer.window_tokens for layer in model.attention] == [WINDOW, None]
    assert (model.name, model.architecture, model.activation) == ("gpt-oss", "gpt-oss", "swiglu-oai")


@both_forms
def test_the_experts_are_the_originals(tmp_path, first):
    path, values = write_blob(tmp_path, first=first)
    weights = open_weights(str(path))
    assert weights.mapped is not first
    for layer in range(LAYERS):
        fused, down = (values[f"blk.{layer}.ffn_{name}_exps.weight"] for name in ("gate_up", "down"))
        for expert in range(EXPERTS):
            expected = fused[expert, 0::2], fused[expert, 1::2], down[expert]
            for raw, matrix in zip(weights.matrices(layer, expert), expected, strict=True):
                found = gguf.dequantize(raw, gguf.GGMLQuantizationType.MXFP4)
                np.testing.assert_array_equal(found, matrix.ravel())
        fused, down = (values[f"blk.{layer}.ffn_{name}_exps.bias"] for name in ("gate_up", "down"))
        np.testing.assert_array_equal(
            weights.biases(layer), np.hstack([fused[:, 0::2], fused[:, 1::2], down])
        )


@both_forms
@pytest.mark.filterwarnings("ignore:.*after its last tensor")
def test_a_blob_that_is_cut_short_is_refused(tmp_path, first):
    path, _ = write_blob(tmp_path, first=first)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(InputError, match="short"):
        read_model(str(path))


def test_it_builds_and_exports(tmp_path):
    path, _ = write_blob(tmp_path, first=False)
    outcome = run("build", path, "--gpu", "RTX 3090", "-o", tmp_path / "artifact")
    assert outcome.status == 0, outcome.stderr
    assert shlex.split(run("export", tmp_path / "artifact", "--to", "llama.cpp").stdout)[:2] == [
        "-m",
        str(path),
    ]


@pytest.mark.parametrize("name", ["blob", "model.bin", "model.txt", "model.safetensors"])
def test_a_gguf_is_known_by_its_contents(tmp_path, name):
    path, manifest = write_gguf(tmp_path / name), tmp_path / "manifest.json"
    assert run("plan", path, "--gpu", "RTX 3090", "-o", manifest).status == 0
    assert shlex.split(run("export", manifest, "--to", "llama.cpp").stdout)[:2] == ["-m", str(path)]


def test_a_folder_of_blobs_stands_for_its_one_gguf(tmp_path):
    path, _ = write_blob(tmp_path, first=False)
    (tmp_path / "sha256-1111").write_text("Apache License")
    assert read_model(str(tmp_path)).source == str(path)
    write_gguf(tmp_path / "sha256-2222")
    with pytest.raises(InputError, match="there are 2 models here"):
        read_model(str(tmp_path))
