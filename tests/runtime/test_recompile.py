"""Artifacts whose kernels are another release's, or are not those of the graph that is to run."""

import json
import shlex
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

from strata_compile.codegen import build, nvrtc
from strata_compile.formats.artifact import read_artifact
from strata_compile.planner.plan import plan
from strata_compile.runtime import InputError, StrataError, load
from strata_compile.runtime.recompile import runnable
from support.artifacts import machine_for
from support.command import run
from support.graphs import RandomModel

pytestmark = pytest.mark.filterwarnings("ignore:.*kernels of another release")


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The manifests that have been compiled, into a cache that has no earlier test's."""
    manifests, compile_artifact = [], build.compile_artifact
    monkeypatch.setattr("strata_compile.runtime.recompile.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(
        build, "compile_artifact", lambda m, **more: manifests.append(m) or compile_artifact(m, **more)
    )
    return manifests


@pytest.fixture
def foreign(tiny, tmp_path):
    """With another stamp, on a cubin that no driver would load."""
    built = read_artifact(tiny.artifact())
    targets = tuple(replace(target, cubin=b"of another release") for target in built.targets)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("strata_compile.formats.artifact.kernel_abi", lambda: "another")
        build.write_artifact(tmp_path / "an artifact", replace(built, targets=targets))
    return tmp_path / "an artifact"


def state(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def without_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "strata_compile.codegen.build", None)


def test_it_is_compiled_once_and_its_folder_stays_as_it_is(tiny, card, foreign, compiles, monkeypatch):
    before = state(foreign)
    with load(tiny.artifact(), backend=card) as experts:
        expected = tiny.answers(experts, 2)
    assert not compiles
    with (
        pytest.warns(UserWarning, match="kernels of another release"),
        load(foreign, backend=card) as experts,
    ):
        np.testing.assert_array_equal(tiny.answers(experts, 2), expected)
    without_compiler(monkeypatch)
    with load(foreign, backend=card) as experts:
        np.testing.assert_array_equal(tiny.answers(experts, 2), expected)
    assert len(compiles) == 1 and state(foreign) == before


@pytest.mark.parametrize("lacking", ["the packages", "NVRTC"])
def test_without_the_compiler_the_error_names_a_command_that_mends_it(card, foreign, compiles, lacking):
    def absent():
        raise StrataError("NVRTC, the CUDA compiler, was not found.")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StrataError, match="another release") as caught:
        patch.setattr(nvrtc, "compiler_version", absent) if lacking == "NVRTC" else without_compiler(patch)
        load(foreign, backend=card)
    assert run(*shlex.split(str(caught.value).partition("run: strata-compile ")[2])).status == 0
    with pytest.MonkeyPatch.context() as patch:
        without_compiler(patch)
        load(foreign, backend=card).close()


def test_the_cpu_needs_no_compiler(tiny, foreign, monkeypatch):
    without_compiler(monkeypatch)
    with load(foreign, backend="cpu") as experts:
        assert tiny.answers(experts, 2).any()


def test_its_checksums_still_count(foreign):
    (cubin,) = foreign.glob("*.cubin")
    cubin.write_bytes(b"damaged")
    with pytest.raises(InputError, match=f"{cubin.name} has changed"):
        load(foreign, backend="cpu")


def test_the_digests_of_its_weights_outlast_the_compiling(tiny, card, foreign, compiles, tmp_path):
    model = shutil.copy(tiny.path, tmp_path / "copy.gguf")
    load(foreign, backend="cpu", model=model).close()
    stack = max(tiny.weights.tensors, key=lambda tensor: (tensor.size_bytes, tensor.offset))
    data = bytearray(model.read_bytes())
    data[stack.offset + stack.size_bytes - 5] ^= 1
    model.write_bytes(data)
    with pytest.raises(InputError, match="has changed since the artifact first loaded it"):
        load(foreign, backend=card, model=model)
    assert len(compiles) == 1


@pytest.mark.parametrize("damage", ["a cubin", "the stamp"])
def test_a_damaged_entry_of_the_cache_is_a_miss(foreign, compiles, tmp_path, damage):
    first = runnable(read_artifact(foreign), "cuda")
    (entry,) = (tmp_path / "cache" / "recompiled").iterdir()
    if damage == "a cubin":
        next(entry.glob("*.cubin")).write_bytes(b"")
    else:
        index = entry / "artifact.json"
        index.write_text(json.dumps(json.loads(index.read_bytes()) | {"abi": "another"}))
    assert [runnable(read_artifact(foreign), "cuda") for _ in range(2)] == [first] * 2
    assert len(compiles) == 2


def test_a_cache_that_cannot_be_written_only_warns(foreign, compiles, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="not cached; set STRATA_CACHE_DIR"):
        assert runnable(read_artifact(foreign), "cuda").targets


def test_another_graph_gets_its_own_program_beside_the_artifacts_experts(compiles, monkeypatch):
    own, other = RandomModel(), RandomModel(adjacent=True)
    built = build.compile_artifact(plan(replace(own.model, graph=own.graph), machine_for()))
    tuned = replace(built, targets=(replace(built.targets[0], cubin=b"tuned"),))
    assert runnable(tuned, "cuda", RandomModel().graph) == runnable(tuned, "cuda") == tuned
    for _ in range(2):
        ready = runnable(tuned, "cuda", other.graph)
        ((cubin, program),) = ((each.cubin, each.program) for each in ready.targets)
        assert (cubin, ready.manifest.model.graph) == (b"tuned", other.graph)
        assert program == other.target(built.targets[0].launches.arch).program != built.targets[0].program
    assert len(compiles) == 2
    without_compiler(monkeypatch)
    with pytest.raises(StrataError, match="no kernels for this dense part"):
        runnable(tuned, "cuda", RandomModel(scaled=True).graph)
