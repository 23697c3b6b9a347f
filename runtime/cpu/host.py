"""What this machine's processor offers: an instruction set, and cores."""

import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from llvmlite import binding

from strata_compile.formats.errors import InputError


@dataclass(frozen=True)
class CpuPath:
    """An instruction set that kernels are generated for."""

    name: str
    lanes: int  # 32-bit numbers in a vector
    features: tuple[str, ...]  # as LLVM spells them

    @property
    def has_vnni(self) -> bool:
        return any(feature.endswith("vnni") for feature in self.features)

    @property
    def has_avx2(self) -> bool:
        return "avx2" in self.features


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_PATHS = (
    CpuPath("avx512-vnni", 16, (*_AVX512, "avx512vnni")),
    CpuPath("avx512", 16, _AVX512),
    CpuPath("avx-vnni", 8, (*_AVX2, "avxvnni")),
    CpuPath("avx2", 8, _AVX2),
    CpuPath("portable", 4, ()),
)


def host_paths() -> list[CpuPath]:
    """Those that this processor can run, fastest first."""
    present = binding.get_host_cpu_features() if _is_x86() else {}
    return [path for path in _PATHS if all(present.get(feature) for feature in path.features)]


def chosen_path() -> CpuPath:
    paths = {path.name: path for path in host_paths()}
    name = os.environ.get("STRATA_CPU_PATH") or next(iter(paths))
    if name not in paths:
        raise InputError(f"STRATA_CPU_PATH is {name!r}, and this processor runs {', '.join(paths)}.")
    return paths[name]


def default_threads() -> int:
    """One for each physical core that the process may use: a core's second thread adds no bandwidth."""
    if asked := os.environ.get("STRATA_CPU_THREADS"):
        if not asked.isdecimal() or not int(asked):
            raise InputError(f"STRATA_CPU_THREADS is {asked!r}. Set it to a whole number from 1 up.")
        return int(asked)
    if sys.platform == "linux":
        cores = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
        return min(cores, _quota_cores() or cores)
    return max(1, (os.cpu_count() or 1) // (2 if _is_x86() else 1))  # the topology is out of Python's reach


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _core_of(cpu: int) -> str:
    try:
        return (
            Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text("ascii").strip()
        )
    except OSError:
        return str(cpu)


def _quota_cores() -> int | None:
    """A container's limit. Threads that spin beyond it would get the whole process paused."""
    try:
        quota_us, period_us = map(int, Path("/sys/fs/cgroup/cpu.max").read_text("ascii").split())
    except (OSError, ValueError):  # no such file, or "max"
        return None
    return max(1, quota_us // period_us)


def threads_beside_caller() -> int:
    """A caller that waits for a card spins, so it needs a core of its own."""
    return max(1, default_threads() - 1)
