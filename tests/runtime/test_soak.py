"""Long runs on a GPU. The stand-in runs the same code a few times, to show that the tests themselves work."""

import gc
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from cuda.bindings import driver as cu

from strata_compile.formats.artifact import read_artifact
from strata_compile.runtime import load
from strata_compile.runtime.cuda.device.cards import visible_cards
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.diagnostics.timing import LayerGraph
from support.artifacts import GeneratedModel
from support.calls import assert_right
from support.layouts import Chain, artifact_of, three_layers
from support.stand_in.machines import devices_like_the_card_at_hand

ON_A_GPU = [pytest.mark.gpu, pytest.mark.alone]
SCRIPT = Path(__file__).with_name("sanitized.py")
RSS_NOISE_BYTES = 48 << 20  # of the allocators. Keeping the model's pages would add 1 MiB a load


@dataclass(frozen=True)
class Counts:
    loads: int
    calls: int
    calls_a_graph: int


@pytest.fixture(params=[pytest.param("cuda", marks=ON_A_GPU), "stand-in"])
def driver(request, stand_in):
    return stand_in(devices_like_the_card_at_hand(1)) if request.param == "stand-in" else None


@pytest.fixture
def counts(driver):
    return Counts(4, 100, 10) if driver else Counts(200, 1_000_000, 500)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Small experts, since the link's time would be most of a call's."""
    layers = [("Q8_0",) * 3] * 2
    return GeneratedModel(
        tmp_path_factory.mktemp("soak"), hidden=256, ffn=128, experts=16, top_k=3, layers=layers
    )


@pytest.fixture
def pinned(driver, monkeypatch):
    """The addresses that are pinned now. CUDA does not say, so its calls are watched."""
    addresses = set()

    def watch(name, note):
        function = getattr(cu, name)

        def watched(*arguments):
            status, *values = result = function(*arguments)
            if status == cu.CUresult.CUDA_SUCCESS:
                note(int((*values, *arguments)[0]))
            return result

        monkeypatch.setattr(cu, name, watched)

    for pin, unpin in (("cuMemHostAlloc", "cuMemFreeHost"), ("cuMemHostRegister", "cuMemHostUnregister")):
        watch(pin, addresses.add)
        watch(unpin, addresses.discard)
    return addresses


def test_loads_and_closes_leak_nothing(model, driver, counts, pinned):
    plans = [(), {}], [(10,), {"cpu_share": 0}], [(10,), {"cpu_share": 0.5}], [(10,), {"static": True}]
    artifacts, process = [model.artifact(*slots, **options) for slots, options in plans], psutil.Process()

    def in_use(context):
        return {
            "card bytes": -context.free_bytes(),
            "pinned pieces": len(pinned),
            "threads": process.num_threads(),
            "files": process.num_handles() if sys.platform == "win32" else process.num_fds(),
        }

    def use(artifact, context):
        with load(artifact, backend="cuda", strict=True) as experts:
            arrays = model.tokens(2)
            assert_right(experts.forward(0, *arrays), model.reference(0, *arrays))
            assert np.isfinite(experts.forward(1, *model.tokens(9))).all()
            assert np.isfinite(Chain(experts, 1, "float32").run(*model.tokens(1))).all()
            return in_use(context)

    def at_rest(context):
        gc.collect()
        if driver:
            driver.memory.forget_freed()
        time.sleep(0.2)  # a thread that has been joined takes a moment to leave the system's list
        return in_use(context), process.memory_info().rss

    with closing(Context(visible_cards()[0])) as context:  # as in a program that uses CUDA itself
        at_work = [use(artifact, context) for artifact in artifacts]  # which also compiles and imports
        before, rss_before = at_rest(context)
        assert all(max(each[name] for each in at_work) > before[name] for name in before), "a gauge is blind"
        for number in range(counts.loads):
            use(artifacts[number % len(artifacts)], context)
        after, rss_after = at_rest(context)
    assert {name: after[name] - before[name] for name in before if after[name] > before[name]} == {}
    assert not pinned and rss_after - rss_before < RSS_NOISE_BYTES


def test_every_call_under_constant_eviction_has_the_resident_bits(model, counts):
    """Layers come in random order, so a call often refills a slot that the one before it has just read."""
    rng, (experts_a_layer, top_k) = np.random.default_rng(0), (model.model.experts, model.model.top_k)
    layers = rng.integers(0, 2, counts.calls_a_graph).tolist()
    with (
        load(model.artifact(10, cpu_share=0), backend="cuda", strict=True) as swapping,
        load(model.artifact(), backend="cuda", strict=True) as resident,
    ):

        def residents():
            backend = swapping.session.backend
            return [{slot.expert for slot in backend.slots(layer)} for layer in model.model.layers]

        first_residents, pairs = residents(), 0
        for tokens, calls in ((1, counts.calls * 9 // 10), (3, counts.calls // 10)):
            x, _, routing = model.tokens(tokens)
            graphs = [LayerGraph(each, layers, x, routing) for each in (swapping, resident)]
            everyone = np.tile(np.arange(experts_a_layer, dtype=np.int32), (len(layers) * tokens, 1))
            for done in range(0, calls, len(layers)):
                ids = rng.permuted(everyone, axis=1)[:, :top_k]
                for graph in graphs:
                    graph.run(ids)
                y, expected = (graph.results() for graph in graphs)
                wrong = np.flatnonzero((y.view(np.uint32) != expected.view(np.uint32)).any(axis=1))
                assert not len(wrong), f"call {done + wrong[0] // tokens:,} of {tokens} tokens is wrong"
                assert np.isfinite(y).all()
            assert_right(y[:tokens], model.reference(layers[0], x, ids[:tokens], routing))
            pairs += calls * tokens * top_k

        hits, misses = np.sum([(use.hits, use.misses) for use in swapping.usage()], axis=0)
        assert hits + misses == pairs and misses > hits > 0
        assert residents() != first_residents


def for_the_script(generated):
    alone = [generated.artifact(), *(generated.artifact(15, cpu_share=share) for share in (0, 0.5))]
    return alone + [artifact_of(generated, layout) for layout in ("pair with misses", "split")]


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("tool", "shares", "verdict"),
    [
        ("memcheck", "all,all", "ERROR SUMMARY: 0 errors"),
        # It loses track of the launches in a graph that spans two contexts, unless they are green.
        ("racecheck", "64,32", "RACECHECK SUMMARY: 0 hazards"),
    ],
    ids=["memcheck", "racecheck"],
)
def test_compute_sanitizer_finds_nothing(tmp_path, tool, shares, verdict):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (
        sanitizer := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    ):
        pytest.skip("compute-sanitizer is not installed: it comes with the CUDA toolkit")
    artifacts = for_the_script(three_layers(tmp_path))
    # The bindings probe for functions that a driver may lack, and the runtime checks every status itself.
    options = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    paths = os.pathsep.join(filter(None, [str(SCRIPT.parents[1]), os.environ.get("PYTHONPATH")]))
    ended = subprocess.run(
        [sanitizer, *options, sys.executable, SCRIPT, *artifacts],
        env=os.environ | {"PYTHONPATH": paths, "STRATA_SHARE_CARD": shares, "STRATA_SPLIT_P2P": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=1800,
    )
    for line in ended.stdout.splitlines():
        if "Device not supported" in line or "Failed to initialize" in line:
            pytest.skip(f"compute-sanitizer refuses this device: {line.strip('= ')}")
    assert ended.returncode == 0 and verdict in ended.stdout, ended.stdout[-8000:]
    assert ended.stdout.count("right: ") >= len(artifacts) - 2  # the CPU's share alone may be late


def role(kernel):
    return re.split(r"_\d", kernel.name)[0]


@pytest.mark.exhaustive
def test_the_sanitizers_script_reaches_every_kernel_of_a_layer(tmp_path, stand_in, capsys):
    shape = {"hidden": 64, "ffn": 32, "experts": 12, "top_k": 3, "layers": [("Q8_0",) * 3] * 3}
    artifacts = for_the_script(GeneratedModel(tmp_path, **shape))
    driver = stand_in(devices_like_the_card_at_hand(2))
    launched = set()
    driver.before_kernel = lambda launch: launched.add(role(launch.kernel))
    runpy.run_path(str(SCRIPT))["main"](*artifacts)
    assert capsys.readouterr().out.count("right: ") == len(artifacts) - 1
    kernels = read_artifact(artifacts[0]).targets[0].launches.kernels
    assert set(map(role, kernels)) - launched == {"ask_cpu"}  # which takes experts that cannot be pinned
