"""The time and memory of `build` on two cores, with an empty cache and then again."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.command import run, two_cores
from benchmarks.versus import models
from benchmarks.versus.file import RandomFile
from strata_compile.formats.artifact import read_artifact

_GENERATED = {"Qwen3-30B Q4_K_M": models.qwen3, "Flash-Next Q2_0, mixed types": models.flash_next_mixed}
_BUILT_IN = "Flash-Next Q2_0, experts alone"


def report(only: Sequence[str] = ()) -> Iterator[str]:
    def wanted(name: str) -> bool:
        return not only or any(word.lower() in name.lower() for word in only)

    yield "| model | cards | cache | seconds | CPU seconds | peak MiB |\n|---|---|---|--:|--:|--:|"
    for name in filter(wanted, _GENERATED):
        with tempfile.TemporaryDirectory() as scratch:
            headers = RandomFile(_GENERATED[name](), Path(scratch)).path  # its weights are holes
            yield from _rows(name, str(headers), ["RTX 3090"], whole=True)
    if wanted(_BUILT_IN):
        yield from _rows(_BUILT_IN, "qwen3.8-flash-next-q2_0", ["RTX 5080", "RTX 3090"], whole=False)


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
