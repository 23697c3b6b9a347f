"""Compiles for the host with g++, and keeps the libraries under a key made of all that decides them."""

import ctypes
import fcntl
import hashlib
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent
CACHE = FOLDER.parents[2] / "build" / "emulator"

_MACHINE_FILES = ("machine.h", "launch.h", "threads.cpp", "memory.cpp", "warps.cpp")
_DEVICE_FILES = ("machine.h", "cuda.h", "ptx.h", "entry.h")

# As NVRTC is told, no product is fused into a sum unless the source says so.
_COMMON = (
    "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fsigned-char", "-fno-strict-aliasing",
    "-fwrapv", "-fno-exceptions", "-fno-stack-protector", "-fcf-protection=none", "-fPIC", "-fno-plt",
    "-shared", "-pipe",
)  # fmt: skip
_MACHINE = ("-std=c++20", "-O2", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE")
_DEVICE = ("-std=c++17", "-w", "-fmax-errors=5", "-fvisibility=hidden", "-nostdlib", "-include", "ptx.h")
CHECKED = ("-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")


class CompileError(Exception):
    pass


@cache
def machine():
    """Loaded for all to see, since the kernels' libraries call it."""
    source = "".join(f'#include "{name}"\n' for name in _MACHINE_FILES)
    return ctypes.CDLL(str(_library(source, _MACHINE, _MACHINE_FILES)), ctypes.RTLD_GLOBAL)


def device_library(source, *flags):
    """The path of CUDA source compiled for the host. The source must define ARCH."""
    machine()
    arch = re.search(r"^#define ARCH (\d+)$", source, re.MULTILINE)[1]
    return _library(source, (*_DEVICE, f"-DARCH={arch}", *flags), _DEVICE_FILES)


def _library(source, flags, included):
    """Whoever asks first compiles, and other processes wait. An entry appears by one rename."""
    command = ["g++", *_COMMON, *flags, "-x", "c++", "-", "-lgcc"]
    key = hashlib.sha256(repr((_toolchain(), _digest(included), command, source)).encode()).hexdigest()
    entry = CACHE / f"{key[:32]}.so"
    if not entry.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = entry.with_suffix(".part")
        with entry.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not entry.exists():
                _run([*command, f"-I{FOLDER}", "-o", str(unfinished)], source)
                unfinished.rename(entry)
            Path(lock.name).unlink(missing_ok=True)
    return entry


@cache
def _toolchain():
    """The compiler's macros tell its version and this processor's instructions."""
    if not shutil.which("g++"):
        raise CompileError("The tests run the kernels on the CPU, which needs g++ 12 or later. Install it.")
    macros = _run(["g++", "-march=native", "-dM", "-E", "-x", "c++", "-"], "")
    return hashlib.sha256("".join(sorted(macros.splitlines())).encode()).hexdigest()


@cache
def _digest(names):
    return hashlib.sha256(b"".join((FOLDER / name).read_bytes() for name in names)).hexdigest()


def _run(command, source):
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        advice = "A name that CUDA or ptx.cuh has needs a twin in cuda.h or ptx.h."
        raise CompileError(f"g++ failed. {advice}\n{done.stderr[-6000:]}")
    return done.stdout
