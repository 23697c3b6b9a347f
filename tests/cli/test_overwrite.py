"""What -o may replace."""

import pytest

from strata_compile.formats.manifest_file import dump_manifest
from strata_compile.planner.plan import plan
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
