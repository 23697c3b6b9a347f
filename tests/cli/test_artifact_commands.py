import json
import re
import shutil
import subprocess
import sys

import pytest

from strata_compile.codegen import build, cache
from strata_compile.runtime.cpu.experts.pool import CpuPool
from support.command import run
from support.uncompiled import uncompiled


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.compiles
@pytest.mark.exhaustive
def test_build_makes_a_cubin_for_each_architecture(tiny, tmp_path):
    cards = "--gpu", "RTX 4090", "--gpu", "rtx3090", "--layout", "peer"
    done = run("build", tiny.path, *cards, "-o", tmp_path / "a", "--json")
    assert (done.status, json.loads(done.stdout)["architectures"]) == (0, ["sm_86", "sm_89"])
    files = contents(tmp_path / "a")
    assert files["sm_86.cubin"].startswith(b"\x7fELF")
    assert files["sm_86.cubin"] != files["sm_89.cubin"]


@pytest.mark.compiles
@pytest.mark.exhaustive
def test_a_cold_build_from_a_manifest_gives_the_same_bytes(tiny, tmp_path, monkeypatch):
    assert run("build", tiny.path, "--gpu", "RTX 3090", "-o", tmp_path / "direct").status == 0
    assert run("plan", tiny.path, "--gpu", "RTX 3090", "-o", tmp_path / "plan.json").status == 0
    monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path / "another cache"))
    assert run("build", tmp_path / "plan.json", "-o", tmp_path / "later").status == 0
    assert contents(tmp_path / "later") == contents(tmp_path / "direct")


@pytest.mark.parametrize("name", ["plan.out", "PLAN.JSON", "plan"])
def test_a_manifest_builds_under_any_name(small, tmp_path, name):
    data = (small.artifact() / "manifest.json").read_bytes()
    (tmp_path / name).write_bytes(data)
    assert run("build", tmp_path / name, "-o", tmp_path / "a").status == 0
    assert (tmp_path / "a" / "manifest.json").read_bytes() == data


@pytest.mark.parametrize("command", ["plan", "build"])
def test_a_name_that_a_manifest_cannot_hold_is_refused(small, tmp_path, command):
    done = run(command, small.path, "--gpu", "T4", "--reserve", "caf\udce9=1MiB", "-o", tmp_path / "a")
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert r"caf\udce9" in done.stderr and "UTF-8" in done.stderr


def test_a_manifest_takes_no_inputs(small, tmp_path):
    done = run("build", small.artifact() / "manifest.json", "--gpu", "RTX 3090", "-o", tmp_path / "a")
    assert done.status == 2
    assert "finished plan" in done.stderr
    assert not (tmp_path / "a").exists()


def test_verify_reports_every_layer(small, backend):
    done = run("verify", small.artifact(12), "--backend", backend, "--json")
    report = json.loads(done.stdout)
    assert (done.status, report["ok"], report["backend"], report["slots"]) == (
        0,
        True,
        backend,
        12 * (backend == "cuda"),
    )
    assert [layer["layer"] for layer in report["layers"]] == [1, 2]
    assert all(0 < layer["median"] < 0.02 for layer in report["layers"])


def test_verify_refuses_a_changed_cubin(small, tmp_path):
    (cubin,) = shutil.copytree(small.artifact(), tmp_path / "a").glob("*.cubin")
    cubin.write_bytes(cubin.read_bytes() + b"\0")
    done = run("verify", tmp_path / "a")
    assert done.status == 2
    assert f"{cubin.name} has changed" in done.stderr


@pytest.fixture
def doubled(monkeypatch):
    compute = CpuPool.compute
    monkeypatch.setattr(CpuPool, "compute", lambda *arguments: compute(*arguments) * 2)


@pytest.mark.usefixtures("doubled")
def test_verify_fails_on_wrong_answers(small):
    done = run("verify", small.artifact(), "--backend", "cpu", "--json")
    assert (done.status, json.loads(done.stdout)["ok"]) == (1, False)
    assert "layer 1: worst error 1 exceeds 0.15" in done.stderr


def test_bench_reports_consistent_figures(small, backend):
    timing = json.loads(run("bench", small.artifact(12), "--backend", backend, "--json").stdout)
    assert (timing["backend"], timing["layers"]) == (backend, 2)
    assert 0.2 < timing["miss_rate"] < 0.8
    assert timing["token_us"] == pytest.approx(2 * timing["layer_us"])


@pytest.mark.usefixtures("doubled")
def test_bench_does_not_time_wrong_answers(small):
    done = run("bench", small.artifact(), "--backend", "cpu")
    assert done.status == 1 and done.stdout.splitlines()[-1].startswith("  plan ")
    assert "nothing was timed" in done.stderr


def test_a_built_in_model_asks_for_its_weights(tmp_path):
    assert run("build", "qwen3.8-flash-next-q2_0", "--gpu", "RTX 3090", "-o", tmp_path / "a").status == 0
    done = run("verify", tmp_path / "a")
    assert done.status == 2
    assert "--model" in done.stderr


@pytest.mark.exhaustive
def test_the_demo_runs_whole():
    done = run("demo")
    assert done.status == 0
    assert "sm_120 and sm_86" in done.stdout
    assert "2 layers within bounds" in done.stdout
    assert (
        "\nMost experts stay on the card, and others come from RAM when a token needs them.\n" in done.stdout
    )


def test_a_deployment_imports_neither_planner_nor_jinja_nor_nvrtc(small, backend):
    program = (
        "import sys; from strata_compile.runtime import load;"
        "load(sys.argv[1], backend=sys.argv[2]).close(); print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, small.artifact(), backend]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "strata_compile.runtime.experts" in modules
    assert not modules & {"strata_compile.planner", "strata_compile.codegen", "jinja2", "cuda.bindings.nvrtc"}


def test_a_warning_is_one_plain_line(small, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "compile_cached", cache.compile_cached)
    monkeypatch.setattr(cache, "compile_source", uncompiled)
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    done = run("build", small.path, "--gpu", "RTX 3090", "-o", tmp_path / "a")
    assert done.status == 0
    assert re.search(r"^warning: .* not cached; set STRATA_CACHE_DIR\.$", done.stderr, re.MULTILINE)
