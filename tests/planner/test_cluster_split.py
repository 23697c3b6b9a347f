from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.model import DenseParts, DenseWeights
from strata_compile.formats.plans.cluster import Cluster, Network, model_part
from strata_compile.formats.plans.dense_estimates import dense_bytes
from strata_compile.formats.units import MIB
from strata_compile.planner.cluster.split import plan_cluster
from strata_compile.planner.options import PlanOptions, Reserve
from strata_compile.planner.plan import plan
from support.plans import machine_of, skewed_tokens, toy_gpu, toy_model, trace_of

MODEL = toy_model([MIB, 2 * MIB, MIB, MIB, 2 * MIB, MIB], dense_bytes=60 * MIB)
FAST, SLOW = Network(100 * 10**9, 5.0), Network(10**8, 5000.0)
OPTIONS = PlanOptions()


def brute_force_us(cluster):
    """Every choice of hosts and of split points, each range planned."""
    spans = [range(*span) for span in combinations(range(7), 2)]
    times = {
        (name, span): plan(model_part(MODEL, span), machine).prediction.times.token_us
        for name, machine in cluster.hosts.items()
        for span in spans
    }
    us_a_value = 4e6 / cluster.network.bandwidth_bytes_per_s
    for count in range(1, len(cluster.hosts) + 1):
        values = (count - 1) * MODEL.hidden + 2**17
        network_us = (count > 1) * (count * cluster.network.latency_us + values * us_a_value)
        for names in combinations(cluster.hosts, count):
            for cuts in combinations(range(1, 6), count - 1):
                ranges = (range(*span) for span in pairwise((0, *cuts, 6)))
                yield network_us + sum(times[key] for key in zip(names, ranges, strict=True))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep(seed=[0])
def test_the_split_is_brute_forces(seed):
    rng = np.random.default_rng(seed)
    hosts = {
        name: machine_of(toy_gpu(int(rng.integers(8, 40)) * MIB, gb_per_s=rng.integers(200, 1000)))
        for name in "abc"
    }
    cluster = Cluster(hosts, FAST)
    found = plan_cluster(MODEL, cluster, [], OPTIONS)
    assert len(found.manifests) > 1
    assert found.token_us == pytest.approx(min(brute_force_us(cluster)), abs=0.01)


def test_a_slow_network_leaves_a_host_out():
    hosts = {"small": machine_of(toy_gpu(24 * MIB)), "large": machine_of(toy_gpu(40 * MIB))}
    assert list(plan_cluster(MODEL, Cluster(hosts, FAST), [], OPTIONS).manifests) == ["small", "large"]
    alone = plan_cluster(MODEL, Cluster(hosts, SLOW), [], OPTIONS)
    assert replace(alone.manifests["large"], part=None) == plan(MODEL, hosts["large"])
    assert alone.network_us == 0
    assert "a token slower" in alone.left_out["small"]


def test_a_host_that_fits_no_layer_is_left_out():
    hosts = {"tiny": machine_of(toy_gpu(memory_bytes=MIB)), "large": machine_of(toy_gpu())}
    assert "short" in plan_cluster(MODEL, Cluster(hosts, FAST), [], OPTIONS).left_out["tiny"]


def test_ram_is_a_limit_however_slow_the_network():
    host = Machine(Host(ram_bytes=32 * MIB), (toy_gpu(0),))
    found = plan_cluster(MODEL, Cluster({"a": host, "b": host}, SLOW), [], OPTIONS)
    assert [each.part.layers for each in found.manifests.values()] == [range(3), range(3, 6)]
    with pytest.raises(InputError, match=r"a: with layers .* of RAM, and it has 32\.0 MiB"):
        plan_cluster(MODEL, Cluster({"a": host}, SLOW), [], OPTIONS)


def test_each_host_gets_its_layers_of_the_trace_and_the_first_the_reserve():
    model = toy_model([MIB] * 4, first_layer=1, dense_bytes=MIB)
    ids, host = skewed_tokens(model, 256), machine_of(toy_gpu(10 * MIB))
    options = PlanOptions(reserves=(Reserve("draft", MIB),))
    found = plan_cluster(model, Cluster({"a": host, "b": host}, FAST), [trace_of(model, ids)], options)
    heat = [list(row) for manifest in found.manifests.values() for row in manifest.heat]
    assert heat == [(np.bincount(layer.ravel(), minlength=8) * 256).tolist() for layer in ids]
    assert ["draft" in each.cards[0].reserves for each in found.manifests.values()] == [True, False]


@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_is_the_first_hosts_and_the_head_the_lasts(tied):
    layer, embedding, head = (DenseWeights(size, 0) for size in (1, 100, 1000))
    model = replace(MODEL, dense=DenseParts((layer,) * 6, embedding, head, DenseWeights(0, 0), tied))
    held = [dense_bytes(model_part(model, range(first, first + 2)), range(2)) for first in (0, 2, 4)]
    assert held == [102, 2, 1002 + 100 * tied]
