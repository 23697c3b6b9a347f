"""A card that the plan leaves out changes nothing."""

import re
from dataclasses import replace

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Gpu, Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.plans.cluster import Cluster, Network
from strata_compile.formats.units import GIB
from strata_compile.planner.cluster.split import plan_cluster
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from support.large_models import glm_4_7, qwen3_30b
from support.plans import machine_of, toy_gpu
from support.random_problems import SEEDS, random_problem

DISPLAY = Gpu("GT 1030", "sm_61", 2 * GIB, 48 * 10**9, 3 * 10**9)
LARGE_AND_SLOW = toy_gpu(memory_bytes=48 * GIB, gb_per_s=1, link_gb_per_s=0.01)


def what_runs(manifest):
    """Without the cards' numbers, and what the plan says of other plans."""
    cards = [(manifest.machine.gpus[card.gpu], replace(card, gpu=0)) for card in manifest.cards]
    prediction = manifest.prediction
    return manifest.settings, cards, prediction.miss_rate, prediction.times.token_us, prediction.warnings


@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "single"}, {"policy": "capacity-aware", "layout": "single"}, {"policy": "legacy"}],
)
def test_a_display_card_does_not_shrink_the_chunk(tmp_path, options):
    model, gpu = qwen3_30b(tmp_path), find_gpu("RTX 5090")
    alone, beside = (
        plan(model, machine_of(*gpus), options=PlanOptions(**options)) for gpus in ([gpu], [gpu, DISPLAY])
    )
    assert what_runs(beside) == what_runs(alone)
    assert beside.settings.chunk_tokens == 4096
    assert [idle.gpu for idle in beside.prediction.left_out] == [1]


def test_a_display_card_does_not_put_another_card_out_of_work(tmp_path):
    """With the display card's small chunk, the two large cards would do."""
    model, gpus = glm_4_7(tmp_path), [find_gpu(name) for name in ("RTX 3090", "RTX 3090", "RTX 3060")]
    beside = plan(model, machine_of(DISPLAY, *gpus))
    assert what_runs(beside) == what_runs(plan(model, machine_of(*gpus)))
    assert (len(beside.cards), beside.settings.chunk_tokens) == (3, 2048)


def test_a_large_idle_card_does_not_enlarge_the_chunk(tmp_path):
    model, gpu = qwen3_30b(tmp_path), find_gpu("RTX 3070")
    assert what_runs(plan(model, machine_of(LARGE_AND_SLOW, gpu))) == what_runs(plan(model, machine_of(gpu)))


def test_an_idle_card_does_not_change_a_clusters_plan(tmp_path):
    model = qwen3_30b(tmp_path)

    def planned(*more):
        hosts = {"a": machine_of(find_gpu("RTX 3060"), *more), "b": machine_of(find_gpu("RTX 3070"))}
        found = plan_cluster(model, Cluster(hosts, Network(10**9, 100.0)), [], PlanOptions())
        return [what_runs(manifest) for manifest in found.manifests.values()]

    assert planned(LARGE_AND_SLOW) == planned()


@pytest.mark.parametrize(
    ("host", "reason"),
    [
        (
            Host(ram_bytes=64 * GIB, system="wsl"),
            r"pin 1\d\.\d GiB of host memory, and Windows .* 8\.00 GiB$",
        ),
        (Host(ram_bytes=64 * GIB, system="linux"), None),
    ],
)
def test_a_faster_card_that_windows_cannot_pin_for_is_left_out_with_the_limit(tmp_path, host, reason):
    machine = Machine(host, (find_gpu("RTX 2060 Super"), find_gpu("RTX 2060")))
    left_out = plan(qwen3_30b(tmp_path), machine).prediction.left_out
    assert [bool(re.search(reason, idle.reason)) for idle in left_out] == [True] * bool(reason)


def planned_without(position, model, machine, profiles, options):
    reserves = tuple(
        each if each.gpu is None else replace(each, gpu=each.gpu - (each.gpu > position))
        for each in options.reserves
        if each.gpu != position
    )
    gpus = machine.gpus[:position] + machine.gpus[position + 1 :]
    return plan(model, replace(machine, gpus=gpus), profiles, replace(options, reserves=reserves))


@pytest.mark.parametrize("seed", SEEDS)
def test_taking_out_a_card_that_is_left_out_gives_the_same_plan(seed):
    model, machine, profiles, options = random_problem(seed)
    memory_gib, link_gb_per_s = (1, 2, 3, 48)[seed // 4 % 4], (0.05, 0.5, 3)[seed % 3]
    poor = toy_gpu(memory_bytes=memory_gib * GIB, gb_per_s=20, link_gb_per_s=link_gb_per_s)
    problem = model, replace(machine, gpus=(*machine.gpus, poor)), profiles, options
    try:
        manifest = plan(*problem)
    except InputError:
        with pytest.raises(InputError):
            plan(model, machine, profiles, options)
        return
    for idle in manifest.prediction.left_out:
        assert what_runs(planned_without(idle.gpu, *problem)) == what_runs(manifest)
