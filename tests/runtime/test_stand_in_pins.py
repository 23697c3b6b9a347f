"""Which experts stay pinned in host memory, and what serves those that cannot be."""

import mmap
import os
import sys
import warnings
from itertools import count, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from strata_compile.codegen.build import build_artifact
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.models import weights
from strata_compile.formats.models.files import model_file
from strata_compile.formats.models.files.watch import Watch
from strata_compile.formats.profiles.profile import Profile
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.runtime import StrataError, load
from strata_compile.runtime.cuda.transfers import pins
from strata_compile.runtime.diagnostics.reference import relative_errors
from strata_compile.runtime.host import system
from support.artifacts import GeneratedModel
from support.stand_in.machines import devices_for, gpu

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:Experts are copied"),
]


class Ranked(GeneratedModel):
    """Two layers of 12 experts, with matrices of several pages, and a profile in which no two are as hot."""

    def __init__(self, folder):
        super().__init__(folder, hidden=256, ffn=128, experts=12, top_k=2, layers=[("Q8_0",) * 3] * 2)
        uses = 1000.0 * (10 + np.random.default_rng(0).permuted(np.arange(24).reshape(12, 2).T, axis=1))
        self.hottest = sorted(product(range(2), range(12)), key=lambda key: -uses[key])
        self.profile = Profile("ranked", 2, 12, np.array(self.hottest), uses)
        self.slot_bytes, self._numbers = self.model.largest_slot_bytes, count()

    def build(self, slots=8, pinnable_bytes=None, **options):
        """The artifact, its residents and its absent experts, each hottest first."""
        machine = Machine(Host(pinnable_bytes=pinnable_bytes), (gpu(slots=slots),))
        manifest = plan(self.model, machine, [self.profile], PlanOptions(**{"cpu_share": 0} | options))
        build_artifact(manifest, folder := self.folder / f"artifact-{next(self._numbers)}")
        absent = {(place.layer.index, place.expert) for place in manifest.places() if place.gpu is None}
        return folder, *([key for key in self.hottest if (key in absent) == side] for side in (False, True))

    def fates(self, experts, keys):
        """Routes a token to each expert in turn, checks the answer, and says how it was served."""
        (x, _, routing), found = self.tokens(1), []
        for layer, expert in keys:
            before, ids = experts.usage()[layer], np.array([[expert, expert]])
            y, after = experts.forward(layer, x, ids, routing), experts.usage()[layer]
            assert relative_errors(y, self.reference(layer, x, ids, routing).rounded).max() < 0.01
            on_cpu, missed = after.cpu_misses > before.cpu_misses, after.misses > before.misses
            found.append("cpu" if on_cpu else "fetched" if missed else "hit")
        return found


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    return Ranked(tmp_path_factory.mktemp("ranked"))


@pytest.fixture
def driver(stand_in):
    return stand_in(devices_for(gpu()))


@pytest.fixture
def own_bytes(ranked, driver):
    """What a load pins besides experts."""
    with load(ranked.build(None)[0]):
        assert not registered(driver)
        return driver.memory.pinned_bytes()


@pytest.fixture(params=["registered", "copied"])
def slack_bytes(request, driver, own_bytes):
    """For each way of pinning, what it may take beyond an expert's slot: the pages at its matrices' ends."""
    driver.devices[0].registers_files = request.param == "registered"
    return 6 * mmap.PAGESIZE if request.param == "registered" else 0


def registered(driver):
    return [each.size for each in driver.memory.live() if each.pages is None]


@pytest.mark.parametrize(
    ("slots", "options", "pinned"),
    [
        (8, {}, 24),
        (8, {"static": True}, 16),
        (20, {"static": True}, 4),
        (None, {}, 0),
        (8, {"cpu_share": 1}, 0),
    ],
    ids=["swapping", "static", "static and nearly resident", "resident", "all misses on the CPU"],
)
def test_only_what_may_be_fetched_stays_pinned(
    ranked, driver, own_bytes, slack_bytes, slots, options, pinned
):
    artifact, residents, absent = ranked.build(slots, **options)
    with load(artifact) as experts:
        beyond_bytes = driver.memory.pinned_bytes() - own_bytes - pinned * ranked.slot_bytes
        assert 0 <= beyond_bytes <= pinned * slack_bytes
        miss = "fetched" if pinned else "cpu"
        assert ranked.fates(experts, residents + absent) == ["hit"] * len(residents) + [miss] * len(absent)
    assert driver.memory.pinned_bytes() == 0


@pytest.mark.parametrize("pinnable", [0, 5])
def test_within_the_machines_limit_the_hottest_absent_experts_are_pinned(ranked, slack_bytes, pinnable):
    artifact, residents, absent = ranked.build(pinnable_bytes=pinnable * ranked.slot_bytes + 1)
    message = f"The CPU will compute {16 - pinnable} experts .* and 8 residents will never be swapped out"
    with pytest.warns(UserWarning, match=message) as caught, load(artifact) as experts:
        assert ranked.fates(experts, absent) == ["fetched"] * pinnable + ["cpu"] * (16 - pinnable)
        assert ranked.fates(experts, residents) == ["hit"] * 8
    assert len(caught) == 1 + (not slack_bytes)


def test_a_driver_that_refuses_beyond_a_total_is_taken_as_far_as_it_goes(
    ranked, driver, own_bytes, slack_bytes, monkeypatch
):
    monkeypatch.setattr(pins, "PIECE_BYTES", 64 * mmap.PAGESIZE if slack_bytes else 2 * ranked.slot_bytes)
    artifact, _, absent = ranked.build(2)
    for kind in (pins.FilePins, pins.CopiedPins):
        monkeypatch.setattr(kind, "loan_bytes", 2 * ranked.slot_bytes)
    driver.pinnable_bytes = own_bytes + 14 * ranked.slot_bytes
    with pytest.warns(UserWarning, match="could be pinned") as caught, load(artifact) as experts:
        fates = ranked.fates(experts, absent)
    pinned = fates.count("fetched")
    assert 10 <= pinned <= 14
    assert fates == ["fetched"] * pinned + ["cpu"] * (22 - pinned)
    assert len(caught) == 1 + (not slack_bytes)
    assert f"The CPU will compute {22 - pinned} experts" in str(caught[-1].message)


def test_a_driver_that_refuses_a_huge_registration_gets_pieces(ranked, driver, monkeypatch):
    """They are smaller than a matrix here, so every fetch reads across a border."""
    monkeypatch.setattr(pins, "PIECE_BYTES", 4 * mmap.PAGESIZE)
    driver.largest_registration_bytes = pins.PIECE_BYTES
    artifact, _, absent = ranked.build()
    with load(artifact) as experts:
        assert sum(registered(driver)) >= 24 * ranked.slot_bytes
        assert ranked.fates(experts, absent) == ["fetched"] * 16


def test_only_pinned_residents_are_evicted_and_the_coldest_are_pinned_first(ranked, driver):
    artifact, residents, absent = ranked.build(pinnable_bytes=18 * ranked.slot_bytes)
    with pytest.warns(UserWarning, match="compute 0 experts .* 6 residents"), load(artifact) as experts:
        assert "cpu" not in ranked.fates(experts, absent * 2)
        assert ranked.fates(experts, residents) == ["hit"] * 6 + ["fetched"] * 2


def test_ram_that_is_nearly_full_is_not_pinned(ranked, driver, monkeypatch):
    ram = psutil.virtual_memory()._replace(available=1 << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    artifact, _, absent = ranked.build()
    with pytest.warns(UserWarning, match="Only 0 MiB"), load(artifact) as experts:
        assert not registered(driver)
        assert ranked.fates(experts, absent) == ["cpu"] * 16


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has tmpfs")
@pytest.mark.parametrize(("kind", "fate"), [("tmpfs", "fetched"), ("ext4", "cpu")])
def test_a_file_on_tmpfs_is_pinned_though_no_ram_is_available(ranked, driver, tmp_path, kind, fate):
    """Its mapping is real, and only what its device is mounted as is made up."""
    mappings = Path("/proc/self/maps").read_text("utf-8").splitlines()
    device = next(line.split()[3] for line in mappings if line.endswith(str(ranked.path.resolve())))
    major, minor = (int(number, 16) for number in device.split(":"))
    (tmp_path / "mounts").write_text(
        f"30 1 {major}:{minor} / /models rw shared:4 - {kind} none rw\n", "ascii"
    )
    artifact, _, absent = ranked.build()
    ram = psutil.virtual_memory()._replace(available=1 << 30)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(psutil, "virtual_memory", lambda: ram)
        patch.setattr(pins, "_MOUNTS", tmp_path / "mounts")
        with load(artifact) as experts:
            assert ranked.fates(experts, absent[:2]) == [fate] * 2


def test_a_driver_that_offers_to_register_files_and_then_refuses_gets_copies(ranked, driver):
    driver.largest_registration_bytes = 0
    artifact, _, absent = ranked.build()
    with (
        pytest.warns(UserWarning, match="copied .* would not pin .*INVALID_VALUE"),
        load(artifact) as experts,
    ):
        assert ranked.fates(experts, absent) == ["fetched"] * 16


def test_windows_copies_what_its_budget_allows_without_pread_or_madvise(ranked, driver, monkeypatch):
    artifact, residents, absent = ranked.build()
    driver.devices[0].registers_files = False
    ram = psutil.virtual_memory()._replace(total=((4 << 30) + 10 * ranked.slot_bytes) * 16 // 7 + 1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    for module in (system, weights, model_file):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    for module, name in ((os, "pread"), (os, "preadv"), (mmap, "MADV_DONTNEED")):
        monkeypatch.delattr(module, name, raising=False)
    with pytest.warns(UserWarning) as caught, load(artifact) as experts:
        assert ranked.fates(experts, absent + residents) == ["fetched"] * 10 + ["cpu"] * 6 + ["hit"] * 8
    copied, partly = (str(each.message) for each in caught)
    assert "the driver cannot pin a file's mapping" in copied
    assert "The CPU will compute 6 experts" in partly


def test_whichever_registration_fails_nothing_stays_pinned(ranked, driver):
    """The stand-in also refuses a page that is registered twice, and the batches of two layers share one."""
    artifact, _, absent = ranked.build()
    with load(artifact):
        registrations, outcomes = driver.registrations, set()
    for number in range(registrations):
        driver.failing_registration = driver.registrations + number
        with warnings.catch_warnings(record=True, action="always") as caught, load(artifact) as experts:
            assert ranked.fates(experts, absent[:1]) == ["fetched"]
            said = " ".join(str(each.message) for each in caught)
            outcomes.add("copied" if "copied" in said else "partly pinned" if said else "in smaller pieces")
        assert driver.leaks() == [], number
    assert outcomes == {"copied", "in smaller pieces"}


def test_a_load_that_fails_after_pinning_unpins(ranked, driver, slack_bytes, monkeypatch):
    monkeypatch.setenv("STRATA_CPU_THREADS", "many")
    with pytest.raises(StrataError, match="STRATA_CPU_THREADS"):
        load(ranked.build(cpu_share=0.5)[0])
    assert driver.leaks() == []


def test_the_cpu_reads_the_pinned_copies_and_not_the_file(tmp_path, driver, monkeypatch):
    driver.devices[0].registers_files = False
    own = Ranked(tmp_path)
    artifact, _, absent = own.build(cpu_share=0.5, static=True)
    (x, _, routing), (layer, expert) = own.tokens(1), absent[0]
    ids = np.array([[expert, expert]])
    expected = own.reference(layer, x, ids, routing).rounded
    with load(artifact) as experts:
        monkeypatch.setattr(Watch, "check", lambda _self: None)  # it would refuse the new bytes
        with own.path.open("r+b") as file:
            file.write(bytes(own.path.stat().st_size))
        for _ in range(2):
            assert relative_errors(experts.forward(layer, x, ids, routing), expected).max() < 0.01
        assert experts.usage()[layer].cpu_misses == 2
