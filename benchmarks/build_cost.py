"""The time and memory of `build` on two cores, with an empty cache and then again."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import run, two_cores
from benchmarks.versus import models
from benchmarks.versus.file import RandomFile
from strata_compile.formats.artifact import read_artifact


def report() -> Iterator[str]:
    yield "| model | cards | cache | seconds | CPU seconds | peak MiB |\n|---|---|---|--:|--:|--:|"
    with tempfile.TemporaryDirectory() as scratch:
        headers = RandomFile(models.qwen3(), Path(scratch)).path  # its weights are holes
        yield from _rows("Qwen3-30B Q4_K_M", str(headers), ["RTX 3090"], whole=True)
    yield from _rows("Flash-Next Q2_0", "qwen3.8-flash-next-q2_0", ["RTX 5080", "RTX 3090"], whole=False)


def _rows(name: str, source: str, cards: list[str], *, whole: bool) -> Iterator[str]:
    flags = [word for card in cards for word in ("--gpu", card)]
    with tempfile.TemporaryDirectory() as scratch:
        for state in ("cold", "warm"):
            folder, cache = Path(scratch, state), str(Path(scratch, "cache"))
            with two_cores():
                done = run("build", source, *flags, "-o", folder, STRATA_CACHE_DIR=cache)
            targets = () if done.status else read_artifact(folder).targets
            if [target.program is not None for target in targets] != [whole] * len(cards):
                raise RuntimeError(f"no artifact with all of its kernels was built: {done.errors}")
            figures = f"{done.seconds:.1f} | {done.cpu_seconds:.1f} | {done.peak_mib:.0f}"
            yield f"| {name} | {', '.join(cards)} | {state} | {figures} |"
