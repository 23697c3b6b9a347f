"""`probe`'s measuring. The work really runs, on the stand-in, but its times come from a known cost model."""

import uuid
from dataclasses import replace

import numpy as np
import pytest

from strata_compile.cli.measuring import measure as measuring
from strata_compile.cli.measuring.measure import measure
from strata_compile.formats.machines.machine_file import read_machine
from strata_compile.formats.models.generated.synthetic import geometry
from strata_compile.runtime.cuda.transfers import connect, link_timing
from strata_compile.runtime.diagnostics.timing import LayerGraph
from support.command import run
from support.fake_nvml import FakeCard, install_nvml
from support.plans import machine_of
from support.stand_in.device import Device
from support.stand_in.machines import devices_for, gpu

GPUS = tuple(gpu(uuid=f"GPU-{uuid.UUID(int=100 + n)}") for n in range(3))
TRUE = {
    "bandwidth_bytes_per_s": 8 * 10**9,
    "link_bytes_per_s": 5 * 10**8,
    "layer_us": 3.0,
    "miss_us": 7.0,
    "measured": True,
    "multiprocessors": Device.multiprocessors,
    "matrix_ops_per_s": 10**10,
}
HOP_US = 11.0
# 128 pairs and 20 more for each of 16 experts, whose 6,144 weights count three quarters, and their bytes.
PROMPT_US = np.hypot((128 + 20 * 16) * 2 * 6144 * 0.75 / 1e4, 16 * 6528 / 8e3) + 128 * 8 * 96 / 8e3


def modelled_us(manifest, ids):
    """One call."""
    blob_bytes, places = manifest.model.layers[0].blob_bytes, list(manifest.places())
    us = TRUE["layer_us"] + len(ids) * blob_bytes / TRUE["bandwidth_bytes_per_s"] * 1e6
    if misses := {expert for expert in ids if places[expert].gpu is None}:
        us += (
            TRUE["layer_us"] / 2 + TRUE["miss_us"] + len(misses) * blob_bytes / TRUE["link_bytes_per_s"] * 1e6
        )
    rows_us = (1 + len(ids)) * manifest.model.hidden * 4 / TRUE["link_bytes_per_s"] * 1e6
    return us + (HOP_US + rows_us) * any(places[expert].home != manifest.cards[0].gpu for expert in ids)


@pytest.fixture(autouse=True)
def transport_us(monkeypatch):
    """Shrinks the work and replaces the clocks. A test may change the transports' times."""
    small, large = (geometry(64, ffn, 8, [("Q8_0",) * 3], 16) for ffn in (32, 96))
    for name, value in {
        "_SMALL": small,
        "_LARGE": large,
        "_FEW": replace(small, experts=8),
        "_BEYOND_L3": small,
        "_PROMPTED": replace(small),
        "_PROMPT_TOKENS": 16,
        "_PROMPT_CALLS": 2,
        "_RUNS": 1,
    }.items():
        monkeypatch.setattr(measuring, name, value)
    monkeypatch.setattr(measuring._layer_us, "__defaults__", (8, 2))
    monkeypatch.setattr(measuring, "WINDOW", 4000)
    monkeypatch.setattr(link_timing, "_RUNS", 1)
    monkeypatch.setattr(link_timing, "_HOST_BYTES", 4096)
    replay, time_transport, times = LayerGraph.run, link_timing._time, {"peer store": 5.0}

    def modelled_replay(graph, ids):
        replay(graph, ids)
        assert np.isfinite(graph.results()).all()
        if len(ids) == 32:
            return PROMPT_US
        return np.mean([modelled_us(graph._experts.manifest, row) for row in ids])

    def modelled_transport(name, *arguments):
        timing = time_transport(name, *arguments)
        return replace(timing, us=timing.us and times.get(name, 10.0))

    monkeypatch.setattr(LayerGraph, "run", modelled_replay)
    monkeypatch.setattr(link_timing, "_time", modelled_transport)
    return times


def test_probe_writes_the_constants_that_explain_the_times(stand_in, monkeypatch, tmp_path):
    install_nvml(monkeypatch, *(FakeCard(uuid=each.uuid) for each in GPUS[:2]))
    stand_in(devices_for(*GPUS[:2]), peer_access=[(1, 0)])
    assert run("probe", "-o", tmp_path / "machine.toml").status == 0
    assert read_machine(tmp_path / "machine.toml").host.bandwidth_bytes_per_s > 0
    first, second = read_machine(tmp_path / "machine.toml").gpus
    assert first == replace(first, **TRUE, hop_us=HOP_US, peer_access=())
    assert second == replace(second, **TRUE, hop_us=HOP_US, peer_access=(0,))


@pytest.mark.parametrize(("link", "added"), [(6e8, 8e8), (4e8, 7e8), (0, 3e8)])
def test_the_cpu_is_charged_with_what_the_link_loses_beside_it(stand_in, monkeypatch, link, added):
    stand_in(devices_for(GPUS[0]))
    monkeypatch.setattr(measuring, "beside_copies", lambda _card, _work: (8e8, link))
    assert measure(machine_of(GPUS[0])).host.bandwidth_bytes_per_s == added


def test_peer_access_is_vouched_for_only_where_both_its_transports_are_right(stand_in):
    driver = stand_in(devices_for(*reversed(GPUS)), peer_access=True)
    driver.break_link(2, 1, "corrupt", ["kernel"])
    driver.break_link(1, 0, "corrupt", ["memcpy"])
    assert [each.peer_access for each in measure(machine_of(*GPUS)).gpus] == [(2,), (0,), (0, 1)]


def test_peer_access_that_is_slower_than_the_host_is_not_vouched_for(stand_in, transport_us):
    stand_in(devices_for(*GPUS[:2]), peer_access=True)
    transport_us["peer store"] = 20.0
    assert [each.peer_access for each in measure(machine_of(*GPUS[:2])).gpus] == [(), ()]


def test_peer_access_that_never_ends_fails_with_the_way_out(stand_in, monkeypatch):
    monkeypatch.setattr(connect, "DEADLINE_S", 0.01)
    install_nvml(monkeypatch, *(FakeCard(uuid=each.uuid) for each in GPUS[:2]))
    stand_in(devices_for(*GPUS[:2]), peer_access=True).break_link(1, 0, "stall")
    done = run("probe")
    assert (done.status, done.stdout) == (1, "")
    assert "STRATA_SPLIT_P2P=0" in done.stderr


def test_a_card_that_is_hidden_or_full_keeps_its_nominal_figures(stand_in, capsys):
    full = stand_in(devices_for(*GPUS[1:])).devices[0]
    full.taken_bytes = full.memory_bytes
    assert measure(machine_of(*GPUS)).gpus == (*GPUS[:2], replace(GPUS[2], **TRUE))
    notes = " ".join(capsys.readouterr().err.split())
    assert "gpu0 (RTX 3090) keeps its nominal figures. CUDA does not show it" in notes
    assert "gpu1 (RTX 3090) keeps its nominal figures. There is too little memory on RTX 3090" in notes


def test_times_that_make_no_sense_are_not_written_down(stand_in, monkeypatch, capsys):
    stand_in(devices_for(GPUS[0]))
    monkeypatch.setattr(LayerGraph, "run", lambda *_arguments: 10.0)
    assert measure(machine_of(GPUS[0])).gpus == GPUS[:1]
    assert "something else may be using it" in " ".join(capsys.readouterr().err.split())


@pytest.mark.exhaustive
def test_a_first_start_measures_builds_and_answers(talker, stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr("strata_compile.cli.common.cache.cache_folder", lambda: tmp_path)
    install_nvml(monkeypatch, FakeCard(uuid=GPUS[0].uuid))
    stand_in(devices_for(GPUS[0]))
    flags = "--max-experts", "50%", "--raw", "--prompt", "Why?", "--max-tokens", 3
    first, second = (run("generate", talker.path, *flags) for _ in range(2))
    assert first.stdout == second.stdout == talker.text("Why?", 3) + "\n", first.stderr
    assert "Measuring" in first.stderr and "Measuring" not in second.stderr
