"""A trace costs about its file's size in memory. Each test compares two lengths, so fixed costs cancel."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from strata_compile.formats.disk.files import write_file
from strata_compile.formats.manifest_file import dump_manifest
from strata_compile.formats.profiles import profile_file
from strata_compile.formats.profiles.profile import read_profile
from strata_compile.formats.profiles.readers import csv_text
from strata_compile.planner.advice.outlook import outlook
from strata_compile.planner.plan import plan
from strata_compile.planner.routing import tokens, workload
from support.command import run
from support.plans import machine_of, skewed_tokens, toy_gpu, toy_model
from support.profile_files import TRACE_WRITERS, npy

MODEL = toy_model([1000] * 24, experts=64, top_k=8)
MACHINE = machine_of(toy_gpu())
IDS = skewed_tokens(MODEL, 512).swapaxes(0, 1)


@pytest.fixture(autouse=True)
def _as_if_long(monkeypatch):
    monkeypatch.setattr(profile_file, "_HELD_BYTES", 4)
    monkeypatch.setattr(csv_text, "_PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(tokens, "_MOST_TOKENS", 32)
    monkeypatch.setattr(workload, "_TRACE_IDS", 50_000)


def growth(use, folder: Path, write, repeats):
    """The bytes allocated at once for each further byte of the file."""
    peaks, sizes = [], []
    for count in (repeats, 2 * repeats):
        sizes.append((folder / "trace").write_bytes(write(np.tile(IDS, (count, 1, 1)))))
        tracemalloc.start()
        try:
            use(folder / "trace")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])


@pytest.mark.parametrize(
    ("form", "repeats"),
    [("npy", 16), ("dump", 3), ("MCT1", 3), ("wide CSV", 6), ("long CSV without slots", 3)],
)
@pytest.mark.sweep(form=["npy", "dump"])
def test_reading(tmp_path, form, repeats):
    def read(path):
        profile = read_profile(path)
        assert profile.counts.sum() == profile.tokens * 24 * 8
        assert profile.trace[23][-512:].tolist() == IDS[:, 23].tolist()

    assert growth(read, tmp_path, TRACE_WRITERS[form], repeats) < 1.25


def succeeds(*arguments):
    outcome = run(*arguments)
    assert outcome.status == 0, outcome.stderr


@pytest.mark.parametrize("command", ["plan", "explain", "simulate", "show", "merge"])
def test_using(tmp_path, command):
    manifest = plan(MODEL, MACHINE)
    write_file(tmp_path / "plan.json", dump_manifest(manifest))
    use = {
        "plan": lambda path: plan(MODEL, MACHINE, [read_profile(path)]),
        "explain": lambda path: outlook(manifest, read_profile(path)),
        "simulate": lambda path: succeeds("simulate", tmp_path / "plan.json", "--trace", path),
        "show": lambda path: succeeds("profile", "show", path),
        "merge": lambda path: succeeds("profile", "merge", path, "-o", tmp_path / "merged.json"),
    }[command]
    assert growth(use, tmp_path, npy, 16) < 1.25


@pytest.mark.parametrize("form", TRACE_WRITERS)
def test_ids_that_outgrow_their_type_late_keep_their_values(tmp_path, form):
    ids = np.concatenate([IDS, IDS[:1] + 100] * 2)
    (tmp_path / "trace").write_bytes(gzip.compress(TRACE_WRITERS[form](ids), 1))
    np.testing.assert_array_equal(np.stack(list(read_profile(tmp_path / "trace").trace.values()), 1), ids)
