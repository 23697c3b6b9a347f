"""The CPU time and memory of `simulate` on a long trace, from Strata's binary file and from CSV."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

_TOKENS, _LAYERS, _EXPERTS, _TOP_K = 100_000, 48, 512, 10
_DISTINCT_TOKENS = 5_000  # repeated, since drawing and formatting them all takes longer than the benchmark
# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
_COMMAND = [sys.executable, "-c", "from strata_compile.cli.main import main; main()"]
_PLAN = ["plan", "qwen3.8-flash-next-q2_0", "--gpu", "RTX 3090"]


def _skewed_ids() -> np.ndarray:
    """[tokens × layers, top_k]. Adding Gumbel noise and taking the largest draws without replacement."""
    random = np.random.default_rng(0)
    layers = []
    for _ in range(_LAYERS):
        scores = random.gumbel(size=(_DISTINCT_TOKENS, _EXPERTS)) - np.log(random.permutation(_EXPERTS) + 10)
        layers.append(np.argpartition(scores, -_TOP_K)[:, -_TOP_K:].astype("<i4"))
    return np.stack(layers, axis=1).reshape(-1, _TOP_K)


def _write_traces(binary: Path, csv: Path) -> None:
    ids = _skewed_ids()
    pos, layer = np.divmod(np.arange(len(ids)), _LAYERS)
    weights = np.full(ids.shape, 1 / _TOP_K, "<f4").view("<i4")
    records = np.column_stack([layer, np.full(len(ids), _TOP_K), ids, weights]).astype("<i4")
    rows = [",".join(map(str, row)) + "\n" for row in np.column_stack([pos, layer, ids]).tolist()]
    with binary.open("wb") as dump, csv.open("w") as table:
        table.write(f"seq,pos,layer,{','.join(f'e{slot}' for slot in range(_TOP_K))}\n")
        for seq in range(_TOKENS // _DISTINCT_TOKENS):
            dump.write(records.tobytes())
            table.write(f"{seq}," + f"{seq},".join(rows))


def report() -> list[str]:
    lines = ["| trace | file MiB | CPU seconds | peak MiB |", "|---|--:|--:|--:|"]
    with tempfile.TemporaryDirectory() as scratch:
        manifest, binary, csv = (Path(scratch, name) for name in ("plan.json", "trace.bin", "trace.csv"))
        subprocess.run([*_COMMAND, *_PLAN, "-o", manifest], check=True, capture_output=True)
        _write_traces(binary, csv)
        for name, trace in (("`--dump-routing`", binary), ("wide CSV", csv)):
            command = [sys.executable, "-c", _MEASURE, *_COMMAND, "simulate", manifest, "--trace", trace]
            seconds, peak_mib = map(float, subprocess.check_output(command).split())
            lines.append(f"| {name} | {trace.stat().st_size / 2**20:.0f} | {seconds:.1f} | {peak_mib:.0f} |")
    return lines
