"""Fresh virtual environments outside the checkout, as on a machine without a CUDA toolkit."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
_NOT_INHERITED = ("CUDA_", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "STRATA_")
_PATIENCE_S = 1200


def build_wheel(folder):
    """From a copy, where nothing that an earlier build left can get into it."""
    source = shutil.copytree(CHECKOUT, folder / "source", ignore=_NOT_SOURCE)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, source], check=True
    )
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    return wheel


class Install:
    def __init__(self, folder, *requirements):
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        self.folder = folder
        path = [each for each in os.get_exec_path() if not shutil.which("nvcc", path=each)]
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)} | {
            "PATH": os.pathsep.join([str(folder / "venv" / "bin"), *path]),
            "STRATA_CACHE_DIR": str(folder / "cache"),
        }
        self.add(*requirements)

    def add(self, *requirements):
        self.run("pip", "install", "-q", "--no-compile", *requirements)

    def run(self, *command, cwd=None, status=0, **variables):
        done = subprocess.run(
            [*map(str, command)],
            cwd=cwd or self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PATIENCE_S,
        )
        assert done.returncode == status, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
        return done
