"""The time and memory of a command, as a user runs it."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from strata_compile.runtime.cpu.host import default_threads

# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
_MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
cpu_seconds = used.ru_utime + used.ru_stime
print(json.dumps([done.returncode, done.stderr, seconds, used.ru_maxrss / 1024, cpu_seconds]))
"""
_LONGEST_START_S = 60
_COMMAND = [sys.executable, "-c", "from strata_compile.cli.main import main; main()"]


@dataclass(frozen=True)
class Run:
    status: int
    errors: str
    seconds: float
    peak_mib: float
    cpu_seconds: float


def run(*arguments: str | Path, **variables: str) -> Run:
    command = [sys.executable, "-c", _MEASURE, *_COMMAND, *map(str, arguments)]
    return Run(*json.loads(subprocess.check_output(command, env=os.environ | variables)))


def first_output_s(*arguments: str) -> float:
    """From the start of its process to its first byte on stdout."""
    began = time.perf_counter()
    with subprocess.Popen([*_COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        (deadline := threading.Timer(_LONGEST_START_S, process.kill)).start()
        first, seconds = process.stdout.read(1), time.perf_counter() - began
        _, errors = process.communicate()
        deadline.cancel()
    if process.returncode or not first:
        raise ChildProcessError(f"status {process.returncode}: {errors.decode(errors='replace')}")
    return seconds


@contextmanager
def two_cores() -> Iterator[None]:
    """For the processes that this thread starts meanwhile. They are two physical cores, if there are two."""
    first, *others = allowed = sorted(os.sched_getaffinity(0))
    try:
        for other in others:
            os.sched_setaffinity(0, {first, other})
            if default_threads() == 2:
                break
        yield
    finally:
        os.sched_setaffinity(0, allowed)
