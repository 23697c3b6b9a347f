"""The time and memory of `build` for Flash-Next on two architectures."""

import tempfile
from pathlib import Path

from benchmarks.command import run
from strata_compile.formats.artifact import read_artifact

_ARGUMENTS = ["build", "qwen3.8-flash-next-q2_0", "--gpu", "RTX 5080", "--gpu", "RTX 3090"]


def report() -> list[str]:
    lines = ["| cache | seconds | peak MiB |", "|---|--:|--:|"]
    with tempfile.TemporaryDirectory() as scratch:
        for state in ("cold", "warm"):
            done = run(*_ARGUMENTS, "-o", Path(scratch, state), STRATA_CACHE_DIR=str(Path(scratch, "cache")))
            if done.status or len(read_artifact(Path(scratch, state)).targets) != 2:
                raise RuntimeError(f"no artifact with both architectures was built: {done.errors}")
            lines.append(f"| {state} | {done.seconds:.1f} | {done.peak_mib:.0f} |")
    return lines
