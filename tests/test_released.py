"""Files that a release has stored must open, whole, in every later one. Never make a fixture again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.manifest_file import dump_manifest, read_manifest
from strata_compile.formats.profiles.profile import read_profile
from support.artifacts import build_for, machine_for
from support.command import run

V1 = Path(__file__).parent / "fixtures" / "v1"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A tiny Qwen3-MoE in Q4_0 as model.gguf, and its artifact for an H200 that holds half of the experts."""
    folder = tmp_path_factory.mktemp("v1")
    shutil.unpack_archive(V1 / "artifact.zip", folder)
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


def test_an_artifact(stored):
    folder = stored / "artifact"
    artifact = read_artifact(folder)
    assert_whole(artifact.manifest, folder / "manifest.json")
    assert [target.cubin for target in artifact.targets] == [(folder / "sm_90.cubin").read_bytes()]


def test_an_artifacts_experts_meet_the_bound(stored, loading):
    assert json.loads(run("verify", stored / "artifact", *loading).stdout)["ok"]


@pytest.mark.torch
def test_an_artifact_answers_as_a_new_one_does(stored, loading, tmp_path):
    pytest.importorskip("transformers")
    old, new = (
        json.loads(run("generate", each, "--prompt", "Why?", "--max-tokens", "6", *loading).stdout)["tokens"]
        for each in (stored / "artifact", build_for(stored / "model.gguf", tmp_path / "new"))
    )
    assert old == new and len(old) == 6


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
