import json
import shlex
import zipfile

import numpy as np
import pytest

from strata_compile.formats.manifest_file import dump_manifest
from strata_compile.planner.plan import plan
from support.command import run
from support.plans import machine_of, skewed_tokens, toy_gpu, toy_model, trace_of

MODEL = toy_model([1024] * 3, first_layer=1)


@pytest.fixture
def manifest(tmp_path):
    manifest = plan(
        MODEL, machine_of(toy_gpu(4096), toy_gpu(10_240)), [trace_of(MODEL, skewed_tokens(MODEL, 64))]
    )
    (tmp_path / "manifest.json").write_bytes(dump_manifest(manifest))
    return manifest


def export_to(path, *arguments):
    return run("export", path.parent, "--to", "ktransformers", "-o", path, *arguments)


def test_the_flags_fit_the_larger_card_and_quote_the_path(manifest, tmp_path):
    path = tmp_path / "my plan.pt"
    report = json.loads(export_to(path, "--json").stdout)
    assert shlex.split(export_to(path).stdout) == report["flags"]
    assert report["flags"][1::2] == ["frequency", "3", str(path)]
    assert (report["gpu"], report["files"]) == (1, [str(path)])


@pytest.mark.torch
def test_torch_reads_the_experts_in_order_of_heat(manifest, tmp_path):
    torch = pytest.importorskip("torch")
    export_to(tmp_path / "plan.pt")
    counts = torch.load(tmp_path / "plan.pt", map_location="cpu", weights_only=True)["logical_count"]
    assert counts.shape == (1, 4, 8)
    hottest = torch.topk(counts.sum(dim=0).float().view(-1), 24).indices.numpy() - 8  # layer 0 is dense
    assert sorted(hottest) == list(range(24))
    assert (np.diff(np.ravel(manifest.heat)[hottest]) <= 0).all()


def test_another_suffix_and_another_checkpoint_are_refused(manifest, tmp_path):
    assert "ends in .pt" in export_to(tmp_path / "plan.json").stderr
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"precious")
    assert export_to(tmp_path / "model.pt").status == 2
    assert b"precious" in (tmp_path / "model.pt").read_bytes()
