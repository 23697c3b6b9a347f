"""The base install from a wheel, and the slim one from a git URL."""

import os
import zipfile

import numpy as np
import pytest

from strata_compile.runtime.reference import accuracy
from support.installs import CHECKOUT, Install

pytestmark = pytest.mark.install

DEPLOYMENT = """
import sys, numpy
from strata_compile.runtime import load

with load(sys.argv[1], backend="cpu") as experts:
    numpy.save("y.npy", experts.forward(1, *numpy.load("tokens.npz").values()))
import strata_compile.runtime.cuda.backend
"""


@pytest.fixture(scope="module")
def base(wheel, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("base"), wheel)


def build_in(folder, base, small, **variables):
    folder.mkdir()
    base.run("strata-compile", "build", small.path, "--gpu", "RTX 3090", "-o", "out", cwd=folder, **variables)
    return folder / "out"


def test_the_wheel_holds_every_file_of_the_packages_and_the_licence(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    held = {name.removeprefix("strata_compile/") for name in names if name.startswith("strata_compile/")}
    files = (file for marker in CHECKOUT.glob("*/py.typed") for file in marker.parent.rglob("*.*"))
    assert held == {file.relative_to(CHECKOUT).as_posix() for file in files if file.suffix != ".pyc"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_base_install_works_without_torch(base, small):
    assert "No module named 'torch'" in base.run("python", "-c", "import torch", status=1).stderr
    assert "Next: strata-compile build" in base.run("strata-compile", "demo").stdout
    refusal = base.run("strata-compile", "generate", small.artifact(), "--prompt", "a", status=1).stderr
    assert "needs torch" in refusal


def test_two_cold_builds_in_different_folders_are_the_same_bytes(base, small, tmp_path):
    builds = []
    for seed, name in enumerate(("one", "another, with ü")):
        cold = {"STRATA_CACHE_DIR": str(tmp_path / name / "cache"), "PYTHONHASHSEED": str(seed)}
        out = build_in(tmp_path / name, base, small, **cold)
        builds.append({file.name: file.read_bytes() for file in out.iterdir()})
    assert builds[0] == builds[1]
    assert builds[0]["sm_86.cubin"].startswith(b"\x7fELF")


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is no clone")
def test_a_slim_install_loads_with_a_read_only_home(base, small, tmp_path):
    slim = Install(tmp_path, "-r", CHECKOUT / "requirements-runtime.txt")
    slim.add("--no-deps", f"git+{CHECKOUT.as_uri()}")
    installed = slim.run("pip", "freeze").stdout.lower()
    assert not [name for name in ("nvrtc", "jinja2", "typer", "torch", "huggingface") if name in installed]

    artifact, tokens = build_in(tmp_path / "built", base, small), small.tokens(5)
    np.savez(tmp_path / "tokens.npz", *tokens)
    del slim.environment["STRATA_CACHE_DIR"]
    # Permissions would not stop root, but nothing can be made under a device.
    slim.run("python", "-c", DEPLOYMENT, artifact, HOME=os.devnull, XDG_CACHE_HOME=os.devnull)
    assert not accuracy(np.load(tmp_path / "y.npy"), small.reference(1, *tokens)).faults
