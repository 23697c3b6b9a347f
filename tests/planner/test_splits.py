"""The planner's own choice against every `--layer-split` that a user could give."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.plans.cluster import Cluster, Network
from strata_compile.formats.units import GIB
from strata_compile.planner.cluster.split import plan_cluster
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from support.large_models import glm_4_7, qwen3_30b
from support.plans import machine_of
from support.random_problems import SEEDS, random_problem, with_a_graph, with_little_ram

CARD_TOLL = 0.005  # of the expert time, which docs/planning.md asks each card to save
NETWORK = Network(10**9, 100.0)


def turn_us(manifest):
    if speed := manifest.prediction.speed:
        return 1e6 / speed.decode.tokens_per_s + 8e6 / speed.prompt.tokens_per_s
    return manifest.prediction.times.token_us


def assert_no_slower(chosen, given):
    times, cards = given.prediction.times, max(len(given.cards) - len(chosen.cards), 1)
    assert turn_us(chosen) <= turn_us(given) + CARD_TOLL * cards * times.expert_us


def splits_that_fit(model, machine, profiles, options):
    for stages in range(2, len(machine.gpus) + 1):
        for starts in combinations(range(1, model.layer_count), stages - 1):
            with suppress(InputError):
                yield plan(model, machine, profiles, replace(options, layer_split=starts))


@pytest.mark.parametrize(
    ("model_in", "names", "context", "starts"),
    [
        (qwen3_30b, ["RTX 4080"] * 2, 131_072, (24,)),
        (glm_4_7, ["RTX 3090"] * 2, 16_384, (46,)),
        (glm_4_7, ["RTX 3090", "RTX 3090", "RTX 3060"], 4096, (43, 86)),
    ],
)
def test_a_model_that_only_a_split_holds_gets_every_card_and_the_whole_chunk(
    tmp_path, model_in, names, context, starts
):
    model, machine = model_in(tmp_path), machine_of(*map(find_gpu, names))
    given = plan(model, machine, options=PlanOptions(context=context, layer_split=starts))
    chosen = plan(model, machine, options=PlanOptions(context=context))
    assert len(chosen.cards) == len(names)
    assert chosen.settings.chunk_tokens == given.settings.chunk_tokens >= 2048
    assert_no_slower(chosen, given)


def test_a_clusters_host_splits_its_layers_among_its_cards(tmp_path):
    model, machine = qwen3_30b(tmp_path), machine_of(*[find_gpu("RTX 4080")] * 2)
    found = plan_cluster(model, Cluster({"a": machine}, NETWORK), [], PlanOptions(context=131_072))
    given = plan(model, machine, options=PlanOptions(context=131_072, layer_split=(24,)))
    assert_no_slower(found.manifests["a"], given)


def test_a_cluster_does_not_cut_a_chunk_to_crowd_layers_onto_its_faster_host(tmp_path):
    gpu = find_gpu("RTX 3090")
    hosts = {"fast": machine_of(gpu), "slow": machine_of(replace(gpu, link_bytes_per_s=6 * 10**9))}
    found = plan_cluster(glm_4_7(tmp_path), Cluster(hosts, NETWORK), [], PlanOptions())
    assert [manifest.settings.chunk_tokens for manifest in found.manifests.values()] == [2048, 2048]


def test_a_cluster_cuts_a_chunk_where_nothing_fits_otherwise(tmp_path):
    model, machine = qwen3_30b(tmp_path), machine_of(find_gpu("RTX 4080"))
    options = PlanOptions(context=100_000)
    (manifest,) = plan_cluster(model, Cluster({"a": machine}, NETWORK), [], options).manifests.values()
    assert replace(manifest, part=None) == plan(model, machine, options=options)
    assert manifest.settings.chunk_tokens == 512


@pytest.mark.parametrize("seed", SEEDS)
def test_a_split_that_fits_to_the_byte_is_found(seed):
    """Other programs take all that one split can spare."""
    model, machine, profiles, options = random_problem(seed)
    starts = np.random.default_rng(seed).choice(range(1, model.layer_count), len(machine.gpus) - 1, False)
    fixed = replace(options, layer_split=tuple(sorted(starts.tolist())))
    roomy = [replace(gpu, memory_bytes=4 * gpu.memory_bytes + 32 * GIB) for gpu in machine.gpus]
    full = []
    for card in plan(model, replace(machine, gpus=tuple(roomy)), profiles, fixed).cards:
        lacks_slots = bool(card.layers) * model.top_k - card.spare_slots  # it will need them for misses
        spare_bytes = card.budget_bytes - lacks_slots * model.largest_slot_bytes
        full.append(replace(roomy[card.gpu], in_use_bytes=roomy[card.gpu].in_use_bytes + spare_bytes))
    machine = replace(machine, gpus=tuple(full))
    given = plan(model, machine, profiles, fixed)
    chosen = plan(model, machine, profiles, replace(options, layout="split"))
    assert chosen.settings.chunk_tokens == given.settings.chunk_tokens == 4096


def test_with_every_miss_left_to_the_cpu_the_limit_on_pinning_leaves_no_card_out():
    *problem, options = with_a_graph(111)
    chosen = plan(*problem, replace(options, cpu_share=1))
    assert (len(chosen.cards), chosen.prediction.warnings) == (2, ())


def test_a_split_that_keeps_within_the_limit_on_pinning_by_its_own_share_is_chosen():
    chosen = plan(*with_a_graph(111))
    assert (len(chosen.cards), chosen.settings.cpu_share, chosen.prediction.warnings) == (2, 1, ())


def test_a_split_that_gains_from_how_whole_experts_fall_to_the_cpu_is_found():
    """With a share of a half, two misses keep the CPU and a fast link busy at once."""
    *problem, options = with_a_graph(89)
    given = plan(*problem, replace(options, layer_split=(5, 6)))
    assert given.settings.cpu_share == 0.5
    assert_no_slower(plan(*problem, options), given)


def overflows(manifest):
    return any(each.startswith("The host's experts") for each in manifest.prediction.warnings)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("drawn", [random_problem, with_little_ram, with_a_graph])
def test_if_any_split_fits_the_planner_finds_a_plan_that_is_no_slower(drawn, seed):
    """A split loses whatever its time only if its chunk is smaller, or if it alone overflows the host. The
    plan alone may overflow it only if that makes it a quarter faster."""
    problem = drawn(seed)
    splits = list(splits_that_fit(*problem))
    try:
        chosen = plan(*problem)
    except InputError:
        assert not splits
        return
    for given in splits:
        if given.settings.chunk_tokens >= chosen.settings.chunk_tokens:
            if overflows(chosen) > overflows(given):
                assert 1.25 * turn_us(chosen) <= turn_us(given)
            if overflows(chosen) == overflows(given):
                assert_no_slower(chosen, given)
