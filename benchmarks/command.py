"""The time and memory of a command, as a user runs it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
_MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
seconds, peak_kib = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([done.returncode, done.stderr, seconds, peak_kib / 1024]))
"""
_COMMAND = [sys.executable, "-c", "from strata_compile.cli.main import main; main()"]


@dataclass(frozen=True)
class Run:
    status: int
    errors: str
    seconds: float
    peak_mib: float


def run(*arguments: str | Path, **variables: str) -> Run:
    command = [sys.executable, "-c", _MEASURE, *_COMMAND, *map(str, arguments)]
    return Run(*json.loads(subprocess.check_output(command, env=os.environ | variables)))
