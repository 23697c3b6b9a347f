"""Misses on several cards at once, and a CPU that does not answer."""

import threading
import zlib

import numpy as np
import pytest

from strata_compile.formats.artifact import read_artifact
from strata_compile.runtime import StrataError, load
from strata_compile.runtime.cpu.experts import watcher
from strata_compile.runtime.cpu.threads import work_sharing
from strata_compile.runtime.diagnostics.reference import relative_errors
from support.layouts import Chain
from support.stand_in import launches
from support.stand_in.machines import devices_for, gpu
from support.stand_in.memory import raw_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# The first two reach each other directly, and the third is reached through the host. The links are
# slow, or the planner would leave all misses of such small experts to one card.
GPUS = [
    gpu(name, slots, peer_access=reached, link_bytes_per_s=10**7)
    for name, slots, reached in [("RTX 3090", 12, (1,)), ("RTX 4090", 12, (0,)), ("RTX 5080", 10, ())]
]
LAYOUTS = {"peer": {"layout": "peer"}, "split": {"layout": "split", "layer_split": (3, 6)}}


@pytest.fixture
def driver(stand_in):
    return stand_in(devices_for(*GPUS), peer_access=[(0, 1), (1, 0)])


def note_fills(driver, gate_bytes):
    """For each device, the CRC-32 of the gate of every expert that `fill` is given from now on."""
    filled = {device: [] for device in driver.devices}

    def note(launch):
        if launch.kernel.name.startswith("fill"):
            jobs, first, most, *_ = (int.from_bytes(each, "little") for each in launch.arguments)
            (count,) = launch.access.read(jobs, 4).view(np.int32).tolist()
            gates = launch.access.read(jobs + 8, 32 * count).view(np.uint64)[::4][first : first + most]
            filled[launch.access.device] += [zlib.crc32(raw_bytes(at, gate_bytes)) for at in gates.tolist()]

    driver.before_kernel = note
    return filled


def workload(tiny, experts):
    """Windows and a chunk, by plain calls and then by replays."""
    for seed, tokens in enumerate((1, 1, 9, 2, 1)):
        arguments = tiny.tokens(tokens, seed)
        for layer in experts.layers:
            y, expected = experts.forward(layer, *arguments), tiny.reference(layer, *arguments).rounded
            assert relative_errors(y, expected).max() < 0.01
    chain = Chain(experts, 1, "float32")
    for seed in range(5, 9):
        assert np.isfinite(chain.run(*tiny.tokens(1, seed))).all()
    experts.check()


@pytest.mark.parametrize("cpu_share", [0, 0.4])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep(cpu_share=[0.4])
def test_every_card_follows_the_policy_and_fetches_only_its_own(tiny, driver, layout, cpu_share):
    artifact = tiny.artifact_for(*GPUS, cpu_share=cpu_share, **LAYOUTS[layout])
    with load(artifact, backend="cuda") as experts, load(artifact, backend="cpu") as policy:
        filled = note_fills(driver, len(tiny.weights.matrices(0, 0)[0]))
        workload(tiny, experts)
        workload(tiny, policy)
        usage = experts.usage()
        assert usage == policy.usage()

    homes = {
        zlib.crc32(tiny.weights.matrices(place.layer.index, place.expert)[0]): place.home
        for place in read_artifact(artifact).manifest.places()
    }
    for position, device in enumerate(driver.devices):
        own = [use for use in usage if use.gpu == position]
        assert {homes[gate] for gate in filled[device]} == {position}
        assert sum(use.fetched_bytes for use in own) == len(filled[device]) * tiny.model.layers[0].blob_bytes
        assert any(use.cpu_misses for use in own) == bool(cpu_share)


def test_one_card_that_cannot_register_files_makes_all_use_copies(tiny, driver):
    driver.devices[2].registers_files = False
    with (
        pytest.warns(UserWarning, match="Experts are copied"),
        load(tiny.artifact_for(*GPUS, layout="peer", cpu_share=0)) as experts,
    ):
        tiny.answers(experts)
        assert {use.gpu for use in experts.usage() if use.fetched_bytes} == {0, 1, 2}


@pytest.fixture
def all_on_the_cpu(tiny, driver, monkeypatch):
    monkeypatch.setattr(launches, "CLOCK_RATE", 300)
    monkeypatch.setenv("STRATA_CPU_THREADS", "3")
    return tiny.artifact_for(gpu(slots=0), cpu_share=1)


@pytest.mark.parametrize(
    ("role", "module", "name"), [("worker", work_sharing, "work"), ("watcher", watcher, "watch")]
)
def test_a_dead_thread_of_the_pool_is_an_error_not_a_hang(
    tiny, all_on_the_cpu, monkeypatch, role, module, name
):
    job, loaded = getattr(module, name), threading.Event()

    def dying(*arguments):
        if threading.current_thread().name != f"strata-cpu-{role}":  # the pool's rehearsal
            return job(*arguments)
        loaded.wait(30)
        raise MemoryError("no room")

    dying.overloads = True  # so that the pool takes it for compiled
    monkeypatch.setattr(module, name, dying)
    others, message = set(threading.enumerate()), f"{role} has died: no room"
    with load(all_on_the_cpu) as experts:
        loaded.set()
        for thread in set(threading.enumerate()) - others:
            thread.join(30)
        with pytest.raises(StrataError, match=message):
            experts.forward(0, *tiny.tokens(1))
        assert np.isnan(Chain(experts, 1, "float32").run(*tiny.tokens(1))).all()
        with pytest.raises(StrataError, match=message):
            experts.check()
