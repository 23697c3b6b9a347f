"""The link and the CPU divide a step's misses by their measured costs, and experts may arrive later."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.codegen.spec import choose_spec
from strata_compile.formats.artifact import Artifact
from strata_compile.formats.kernels.slot import slot_matrices, to_slot
from strata_compile.formats.machine import Host
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.runtime.cuda.experts.arguments import CACHE
from strata_compile.runtime.cuda.experts.tables import read_cache
from strata_compile.runtime.diagnostics.reference import relative_errors
from strata_compile.runtime.loading import start
from support.artifacts import ModelInMemory, machine_for

EXPERTS, TOP_K, SLOTS = 40, 3, 12
_LAYERS = [("Q4_0", "Q4_0", "Q4_0"), ("Q8_0", "Q4_0", "F16")]


@pytest.fixture(scope="module")
def generated():
    return ModelInMemory(hidden=128, ffn=64, experts=EXPERTS, top_k=TOP_K, layers=_LAYERS)


def load(generated, backend, path=None, **options):
    """`path` is an older architecture, whose code the card is to run."""
    manifest = generated.plan(2 * SLOTS, cpu_share=0.5, policy="capacity-aware", **options)
    manifest = replace(manifest, settings=replace(manifest.settings, balances=True))
    spec = replace(choose_spec(generated.model, path or generated.arch), arch=generated.arch)
    targets = () if backend == "cpu" else (generated.target(spec),)
    return start(backend, Artifact(manifest, targets), generated.weights, strict=True)


def set_costs(experts, link_us, cpu_us):
    """As if nothing had been measured yet."""
    (runner,) = experts.session.backend.runners.values()
    for layer in runner.layers.values():
        runner.stream.upload(
            layer.cache + CACHE.fields["link_ns"][1], np.array([link_us, cpu_us, 0, 0], np.float32) * 1000
        )
    runner.stream.wait()


class Steps:
    """Calls of these layers in one graph, all on the same ids."""

    def __init__(self, generated, experts, rows, layers=(0,)):
        self._generated, self._layers = generated, layers
        self._x, _, self._routing = generated.tokens(rows)
        self._ids = experts.buffer(np.zeros((rows, TOP_K)), "int32")
        x, routing, *self._results = (
            experts.buffer(each, "float32") for each in (self._x, self._routing, *[self._x] * len(layers))
        )
        with experts.capture() as self._graph:
            for layer, result in zip(layers, self._results, strict=True):
                experts.forward(layer, x, self._ids, routing, out=result)

    def run(self, ids):
        ids = np.array(ids, np.int32).reshape(-1, TOP_K)
        self._ids.write(ids)
        self._graph.replay()
        for layer, result in zip(self._layers, self._results, strict=True):
            expected = self._generated.reference(layer, self._x, ids, self._routing).rounded
            assert relative_errors(result.read(), expected).max() < 0.01


def absent(experts):
    return list(experts.manifest.cards[0].layers[0].on_host)


def test_only_a_share_that_the_planner_chose_is_balanced(generated):
    card = replace(machine_for(SLOTS).gpus[0], link_bytes_per_s=10**8)
    machine = replace(machine_for(host=Host(bandwidth_bytes_per_s=10**8)), gpus=(card,))
    chosen, given = (plan(generated.model, machine, options=PlanOptions(cpu_share=s)) for s in (None, 0.5))
    assert 0 < chosen.settings.cpu_share < 1
    assert (chosen.settings.balances, given.settings.balances) == (True, False)


@pytest.mark.parametrize(
    ("link_us", "cpu_us", "misses", "whole", "split"),
    [
        (60, 30, 1, 0, 1),
        (60, 30, 3, 0, 3),
        (30, 30, 2, 1, 0),
        (240, 30, 3, 0, 1),
        (270, 30, 1, 0, 0),
        (30, 270, 3, 3, 0),
    ],
)
def test_misses_are_divided_so_that_the_layer_ends_soonest(
    generated, card, link_us, cpu_us, misses, whole, split
):
    with load(generated, card, static=True) as experts:
        resident = sorted(set(range(EXPERTS)) - set(absent(experts)))
        set_costs(experts, link_us, cpu_us)
        Steps(generated, experts, 1).run(absent(experts)[:misses] + resident[: TOP_K - misses])
        use = experts.usage()[0]
    assert (use.misses, use.cpu_misses) == (misses, misses - whole)
    assert use.fetched_bytes * 3 == (3 * whole + split) * generated.model.layers[0].blob_bytes


def test_experts_that_become_resident_are_the_links_share_so_none_is_copied_later(generated, card):
    """The link's third could as well be every miss's down, which would leave gate and up to be copied."""
    with load(generated, card) as experts:
        set_costs(experts, 60, 30)
        Steps(generated, experts, 2).run(absent(experts)[:TOP_K] * 2)
        use, (runner,) = experts.usage()[0], experts.session.backend.runners.values()
        cache = read_cache(runner.stream, runner.layers[0])
    assert (use.cpu_misses, use.fetched_bytes) == (4, generated.model.layers[0].blob_bytes)
    assert not cache["later"][0]


def test_a_side_that_is_slower_than_was_thought_loses_work_to_the_other(generated, card):
    """Nothing is fetched in a nanosecond."""
    with load(generated, card, static=True) as experts:
        set_costs(experts, 0.001, 0.02)
        steps, on_cpu = Steps(generated, experts, 1), []
        for _ in range(16):
            steps.run(absent(experts)[:TOP_K])
            on_cpu.append(experts.usage()[0].cpu_misses)
        (runner,) = experts.session.backend.runners.values()
        assert read_cache(runner.stream, runner.layers[0])["link_ns"] > 20
    assert on_cpu[0] == 0 < on_cpu[-1]


def test_an_expert_that_the_cpu_keeps_computing_becomes_resident(generated, card):
    with load(generated, card) as experts:
        steps, ids = Steps(generated, experts, 1), absent(experts)[:TOP_K]
        for _ in range(8):
            set_costs(experts, 10**6, 1)
            steps.run(ids)
        use = experts.usage()[0]
    assert use.cpu_misses == use.misses < 3 * TOP_K
    assert use.fetched_bytes == TOP_K * generated.model.layers[0].blob_bytes


@pytest.mark.parametrize(("rows", "path"), [(1, None), (2, None), (8, None), (1, "sm_86"), (8, "sm_86")])
@pytest.mark.stand_in_sweep(path=[None])
def test_residents_are_the_policys_however_the_misses_are_divided(generated, card, rows, path):
    """A layer that comes twice in the graph has to wait for what its first call admitted."""
    rng, layers = np.random.default_rng(rows), (0, 1, 0)
    with load(generated, card, path) as experts, load(generated, "cpu") as policy:
        sides = [(each, Steps(generated, each, rows, layers)) for each in (experts, policy)]
        x, _, routing = generated.tokens(rows)
        for step in range(24 // rows + 4):
            ids = np.argsort(rng.gumbel(size=(rows, EXPERTS)) + np.arange(EXPERTS) / 12)[:, -TOP_K:]
            set_costs(experts, 30 * 2.0 ** rng.integers(-2, 4), 30)
            for each, steps in sides:
                steps.run(ids) if step % 3 else each.forward(1, x, ids, routing)
        card_usage, policy_usage = ([(u.hits, u.misses) for u in each.usage()] for each in (experts, policy))
        assert card_usage == policy_usage
        for layer in generated.model.layers:
            slots = experts.session.backend.slots(layer)
            assert any(slot.expert >= SLOTS for slot in slots)
            for slot in slots:
                raw = generated.weights.matrices(layer.index, slot.expert)
                expected = to_slot(slot_matrices(generated.model, layer), raw)
                np.testing.assert_array_equal(slot.memory.read(), expected[: layer.blob_bytes])


@pytest.mark.parametrize(("link_us", "thirds"), [(1, 3), (60, 1), (10**6, 0)])
def test_rows_that_miss_the_same_expert_pay_for_it_once(generated, card, link_us, thirds):
    with load(generated, card, static=True) as experts:
        set_costs(experts, link_us, 30)
        Steps(generated, experts, 4).run([np.roll(absent(experts)[:TOP_K], row) for row in range(4)])
        use, backend = experts.usage()[0], experts.session.backend
        cache = read_cache(backend.runners[0].stream, backend.runners[0].layers[0])
    assert use.misses == 4 * TOP_K
    assert use.fetched_bytes == thirds * generated.model.layers[0].blob_bytes
    assert (cache["link_load"], cache["cpu_load"]) == pytest.approx((thirds, TOP_K - thirds), abs=0.1)
