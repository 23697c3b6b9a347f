"""Files that a release has stored must open, whole, in every later one. Never make a fixture again."""

import csv
import json
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest

from strata_compile.codegen.build import build_artifact
from strata_compile.engine.conversations import files
from strata_compile.families.whole_model import read_whole_model
from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.machines.machine_file import dump_machine, read_machine
from strata_compile.formats.manifest_file import dump_manifest, read_manifest
from strata_compile.formats.profiles.profile import read_profile
from strata_compile.planner.plan import plan
from strata_compile.runtime import load
from support.artifacts import machine_for
from support.command import run

V1, V2 = (Path(__file__).parent / "fixtures" / name for name in ("v1", "v2"))  # of 0.1.0 and 0.2.0

pytestmark = pytest.mark.filterwarnings("ignore:.*kernels of another release")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A tiny Qwen3-MoE in Q4_0 as model.gguf, and its artifact for an H200 that holds half of the experts."""
    folder = tmp_path_factory.mktemp("v1")
    shutil.unpack_archive(V1 / "artifact.zip", folder)
    return folder


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """That model's artifact in version 2, and manifests of every family and layout."""
    folder = tmp_path_factory.mktemp("v2")
    for name in ("artifact.zip", "manifests.zip"):
        shutil.unpack_archive(V2 / name, folder)
    return folder


@pytest.fixture(scope="module")
def new(stored, tmp_path_factory):
    """Today's artifact of the same model."""
    folder = tmp_path_factory.mktemp("new")
    build_artifact(plan(read_whole_model(str(stored / "model.gguf")), machine_for()), folder)
    return folder


@pytest.fixture
def loading(stored, backend):
    if backend == "cuda" and machine_for().gpus[0].arch != "sm_90":
        pytest.skip("the stored artifact is for sm_90")
    return "--backend", backend, "--model", stored / "model.gguf", "--json"


def leaves(value, where=()):
    if not isinstance(value, dict | list):
        return {(where, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, item in items for leaf in leaves(item, (*where, key))}


def assert_whole(manifest, path):
    before = json.loads(path.read_bytes())
    del before["version"]
    assert leaves(before) <= leaves(json.loads(dump_manifest(manifest)))


@pytest.mark.parametrize("kind", ["peer", "split", "host"])
def test_a_manifest(kind):
    path = V1 / f"manifest-{kind}.json"
    assert_whole(read_manifest(path), path)
    assert "RTX 3090" in run("explain", path).stdout


def test_manifests_of_version_2(second):
    paths = sorted(second.glob("*.json"))
    assert len(paths) == 21
    for path in paths:
        assert_whole(read_manifest(path), path)
    for name in ("qwen4exp", "peer", "split", "host-b"):
        assert "RTX 3090" in run("explain", second / f"{name}.json").stdout


def test_an_artifact_of_version_2(second):
    assert_whole(read_artifact(second / "artifact").manifest, second / "artifact" / "manifest.json")


def test_a_measured_machine():
    path = V2 / "machine.toml"
    before, after = (
        tomllib.loads(data.decode()) for data in (path.read_bytes(), dump_machine(read_machine(path)))
    )
    assert leaves(before) <= leaves(after)


def test_a_saved_conversations_page(tmp_path):
    (path,) = shutil.copytree(V2 / "conversation", tmp_path / "own").iterdir()
    name = files.parse_name(path.name)
    assert files.read_run(path.parent, name) == np.array([5, 6, 7], "<i4").tobytes()
    assert files.read_contents(path.parent, name, 64).tolist() == list(range(64))


def test_an_artifact(stored):
    folder = stored / "artifact"
    artifact = read_artifact(folder)
    assert_whole(artifact.manifest, folder / "manifest.json")
    assert not artifact.targets  # its cubins have no stamp


@pytest.mark.parametrize("kind", ["peer", "split", "host"])
def test_a_manifest_is_built(kind, tmp_path):
    path = V1 / f"manifest-{kind}.json"
    assert run("build", path, "-o", tmp_path / "artifact").status == 0
    assert_whole(read_artifact(tmp_path / "artifact").manifest, path)


def test_an_artifacts_experts_meet_the_bound(stored, loading):
    assert json.loads(run("verify", stored / "artifact", *loading).stdout)["ok"]


def test_an_artifact_loads_and_its_folder_stays_as_it_is(stored, loading, backend, new):
    def answer(folder):
        with load(folder, backend=backend, model=stored / "model.gguf") as experts:
            x = np.random.default_rng(0).standard_normal((1, experts.hidden), np.float32)
            return experts.forward(0, x, np.array([[0, 1]]), np.ones((1, 2), np.float32))

    np.testing.assert_array_equal(answer(stored / "artifact"), answer(new))
    with zipfile.ZipFile(V1 / "artifact.zip") as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        assert {path: path.read_bytes() for path in stored.rglob("*.*")} == {
            stored / name: archive.read(name) for name in names
        }


def test_without_the_compiler_a_card_asks_for_a_build(stored, loading, backend, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "strata_compile.codegen.build", None)
    monkeypatch.setattr("strata_compile.runtime.recompile.cache_folder", lambda: tmp_path)
    folder = stored / "artifact"
    outcome = run("verify", folder, *loading)
    assert (outcome.status, f"strata-compile build {folder} -o {folder}" in outcome.stderr) == (
        (0, False) if backend == "cpu" else (1, True)
    )


def test_an_artifact_answers_as_a_new_one_does(stored, second, loading, new):
    first, later, now = (
        json.loads(run("generate", each, "--prompt", "Why?", "--max-tokens", "6", *loading).stdout)["tokens"]
        for each in (stored / "artifact", second / "artifact", new)
    )
    assert first == later == now and len(now) == 6


@pytest.mark.torch
def test_an_artifact_loads_into_transformers(stored, loading, backend, new):
    torch = pytest.importorskip("torch")
    if backend == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch cannot use the stand-in")
    from strata_compile.integrations import load_model

    def logits(folder):
        lm = load_model(folder, backend=backend, model=stored / "model.gguf")
        return lm(torch.tensor([[5, 6, 7]], device=lm.device)).logits

    assert torch.equal(logits(stored / "artifact"), logits(new))


def test_a_merged_profile():
    path = V1 / "profile-merged.json"
    read = {f"{layer},{expert}": uses for (layer, expert), uses in np.ndenumerate(read_profile(path).counts)}
    assert read == json.loads(path.read_bytes())


def test_a_saved_profile():
    path = V1 / "profile-saved.json"
    heat = [layer["heat"] for layer in json.loads(path.read_bytes())["layers"]]
    np.testing.assert_array_equal(read_profile(path).counts, heat)


def test_a_trace():
    path = V1 / "profile-recorded.csv"
    rows = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
    assert {layer: ids.tolist() for layer, ids in read_profile(path).trace.items()} == {
        layer: [[int(row["e0"]), int(row["e1"])] for row in rows if int(row["layer"]) == layer]
        for layer in (0, 1)
    }
