"""What -o may replace."""

import pytest

from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.manifest_file import dump_manifest
from strata_compile.planner.plan import plan
from support.clusters import write_cluster
from support.command import run
from support.fake_nvml import FakeCard, install_nvml
from support.plans import machine_of, toy_gpu, toy_model


@pytest.fixture(params=["plan", "export", "probe"])
def command(request, small, tmp_path, monkeypatch):
    install_nvml(monkeypatch, FakeCard())
    (tmp_path / "manifest.json").write_bytes(dump_manifest(plan(toy_model(), machine_of(toy_gpu()))))
    arguments = {"plan": [small.path, "--gpu", "T4"], "export": [tmp_path, "--to", "csv"], "probe": []}
    return request.param, *arguments[request.param]


@pytest.mark.parametrize("data", [b"GGUF\3\0\0\0\xff\xfe", b'{"format": "other"}', b"[project]\n[host]\n"])
def test_a_file_of_another_kind_is_left_alone(command, tmp_path, data):
    (tmp_path / "precious").write_bytes(data)
    outcome = run(*command, "-o", tmp_path / "precious")
    assert (outcome.status, (tmp_path / "precious").read_bytes()) == (2, data)
    assert "precious exists and is not a" in outcome.stderr


@pytest.fixture(params=["absent/..", "link"])
def detour(request, tmp_path):
    """A way to `tmp_path` that the system cannot follow, though `resolve` does."""
    (tmp_path / "link").symlink_to("absent/..")
    return tmp_path / request.param


def test_a_file_is_left_alone_at_the_end_of_a_detour(command, tmp_path, detour):
    (tmp_path / "precious").write_bytes(b"GGUF")
    outcome = run(*command, "-o", detour / "precious")
    assert (outcome.status, (tmp_path / "precious").read_bytes()) == (2, b"GGUF")


@pytest.mark.parametrize("machine", [("--gpu", "T4"), ("--cluster", "cluster.toml")], ids=["one", "cluster"])
def test_a_folder_is_left_alone_at_the_end_of_a_detour(small, tmp_path, detour, machine, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cluster(tmp_path / "cluster.toml")
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "precious").write_bytes(b"GGUF")
    outcome = run("build", small.path, *machine, "-o", detour / "models")
    assert (outcome.status, (tmp_path / "models" / "precious").read_bytes()) == (2, b"GGUF")
    assert "holds precious" in " ".join(outcome.stderr.split())


@pytest.mark.parametrize(
    "way", ["loop", "loop/new", "loop/../link/precious", "absent/../loop/../link/precious"]
)
def test_no_write_goes_through_a_loop_of_links(small, tmp_path, way):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "link").symlink_to("absent/..")
    (tmp_path / "precious").write_bytes(b"GGUF")
    for name in ("plan", "build"):
        outcome = run(name, small.path, "--gpu", "T4", "-o", tmp_path / way)
        assert (outcome.status, (tmp_path / "precious").read_bytes()) == (2, b"GGUF")


def test_a_plan_does_not_replace_an_artifacts_own(small, tmp_path):
    assert run("build", small.path, "--gpu", "T4", "-o", tmp_path).status == 0
    outcome = run("plan", small.path, "--gpu", "H100", "-o", tmp_path / "manifest.json")
    assert outcome.status == 2 and "is part of an artifact" in " ".join(outcome.stderr.split())
    assert read_artifact(tmp_path).manifest.machine.gpus[0].arch == "sm_75"


def test_no_one_is_told_to_remove_a_folder_with_another_programs_index(small, tmp_path):
    (tmp_path / "artifact.json").write_text('{"name": "mine"}')
    outcome = run("build", small.path, "--gpu", "T4", "-o", tmp_path)
    assert (outcome.status, (tmp_path / "artifact.json").read_text()) == (2, '{"name": "mine"}')
    assert "a new or an empty folder" in " ".join(outcome.stderr.split())
    assert "Remove" not in outcome.stderr


def test_a_place_where_no_file_can_be_is_bad_input(command, tmp_path):
    for path, cause in (
        (tmp_path, "is a folder"),
        (tmp_path / "manifest.json" / "new", "cannot write there"),
    ):
        outcome = run(*command, "-o", path)
        assert outcome.status == 2 and cause in outcome.stderr


def test_an_empty_file_is_replaced_and_so_is_an_earlier_result(command, tmp_path):
    path = tmp_path / "result"
    path.touch()
    assert run(*command, "-o", path).status == 0
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert (run(*command, "-o", path).status, path.read_bytes()) == (0, whole)
