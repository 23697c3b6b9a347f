"""The time and memory of `build` for Flash-Next on two architectures, as a user runs it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from strata_compile.formats.artifact import read_artifact

# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
_COMMAND = [sys.executable, "-c", "from strata_compile.cli.main import main; main()"]
_ARGUMENTS = ["build", "qwen3.8-flash-next-q2_0", "--gpu", "RTX 5080", "--gpu", "RTX 3090"]


def report() -> list[str]:
    lines = ["| cache | seconds | peak MiB |", "|---|--:|--:|"]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"STRATA_CACHE_DIR": str(Path(scratch, "cache"))}
        for state in ("cold", "warm"):
            command = [sys.executable, "-c", _MEASURE, *_COMMAND, *_ARGUMENTS, "-o", Path(scratch, state)]
            seconds, peak_mib = map(float, subprocess.check_output(command, env=environment).split())
            if len(read_artifact(Path(scratch, state)).targets) != 2:
                raise RuntimeError("the artifact lacks an architecture")
            lines.append(f"| {state} | {seconds:.1f} | {peak_mib:.0f} |")
    return lines
