"""What the default policy makes of machines that people have."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.units import GIB, MIB
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from support.plans import held, machine_of, profile_of, skewed_tokens, toy_gpu, toy_model, trace_of
from support.real_data import DATA

ROOT = Path(__file__).parents[2]
TRACES = DATA / "traces"


def sized(expert_gib, layers=12, experts=32, dense_gib=2):
    """A model whose experts take that much in all."""
    blob_bytes = int(expert_gib * GIB) // (layers * experts)
    model = toy_model([blob_bytes] * layers, experts=experts, top_k=4, dense_bytes=dense_gib * GIB)
    return replace(model, hidden=4096)


def free_bytes(card):
    return card.budget_bytes - card.arena_bytes


def test_four_cards_are_all_filled_each_to_its_own_budget():
    model = sized(150, layers=24, experts=128)
    manifest = plan(model, machine_of(*[find_gpu("RTX 3090")] * 4))
    assert sorted(card.gpu for card in manifest.cards) == [0, 1, 2, 3]
    for card in manifest.cards:
        assert card.arena_bytes + sum(card.reserves.values()) <= 24 * GIB
        assert 0 <= free_bytes(card) < model.largest_slot_bytes


@pytest.mark.exhaustive
def test_a_split_point_is_chosen_in_bytes_together_with_the_residents():
    model = toy_model([160 * MIB] * 8 + [40 * MIB] * 16, experts=48, top_k=4, dense_bytes=2 * GIB)
    machine = machine_of(*[find_gpu("RTX 3090")] * 2)
    profiles = [trace_of(model, skewed_tokens(model, 300))]
    chosen = plan(model, machine, profiles, PlanOptions(layout="split"))
    times_us = {
        start: plan(model, machine, profiles, PlanOptions(layer_split=(start,))).prediction.times.token_us
        for start in (4, 5, 6, 7, 8, 12)
    }
    assert 0.45 < sum(card.arena_bytes for card in chosen.cards) / (90 * GIB) < 0.55
    assert all(free_bytes(card) < model.largest_slot_bytes for card in chosen.cards)
    assert chosen.prediction.times.token_us <= min(times_us.values()) * 1.002 < 0.95 * times_us[12]


def test_the_small_fast_card_is_the_primary_and_holds_the_hotter_experts():
    model = sized(24)
    manifest = plan(
        model, machine_of(find_gpu("P40"), find_gpu("RTX 3070")), [trace_of(model, skewed_tokens(model, 500))]
    )
    heat = {0: [], 1: []}
    for place in manifest.places():
        heat[place.gpu].append(manifest.heat[place.layer.index][place.expert])
    assert [(card.gpu, card.role) for card in manifest.cards] == [(1, "primary"), (0, "peer")]
    assert np.mean(heat[1]) > 2 * np.mean(heat[0])


def test_a_slow_card_on_a_narrow_link_is_left_out_with_the_reason():
    slow = replace(find_gpu("GTX 1070"), link_bytes_per_s=200 * 10**6)
    manifest = plan(sized(30, experts=256), machine_of(find_gpu("RTX 4090"), slow, find_gpu("RTX 3090")))
    assert [card.gpu for card in manifest.cards] == [0, 2]
    (idle,) = manifest.prediction.left_out
    assert (idle.gpu, "a token slower" in idle.reason) == (1, True)


def test_a_narrow_link_fetches_no_misses_but_its_card_holds_experts():
    narrow = replace(find_gpu("RTX 3090"), link_bytes_per_s=10**9)
    manifest = plan(sized(80), machine_of(find_gpu("RTX 3090"), narrow))
    (card,) = (card for card in manifest.cards if card.gpu == 1)
    assert (held(card) > 90, card.spare_slots) == (True, 0)


@pytest.mark.parametrize("layout", ["auto", "split"])
@pytest.mark.exhaustive
def test_the_order_of_the_cards_only_renumbers_the_plan(layout):
    model = sized(40, layers=6, experts=16)
    profiles, plans = [trace_of(model, skewed_tokens(model, 200))], []
    for gpus in permutations(map(find_gpu, ["RTX 3060", "RTX 4070", "RTX 4070 Super"])):
        manifest = plan(model, machine_of(*gpus), profiles, PlanOptions(layout=layout))
        plans.append([(gpus[card.gpu].name, replace(card, gpu=0)) for card in manifest.cards])
    assert len(plans[0]) == 3
    assert all(other == plans[0] for other in plans)


@pytest.mark.parametrize("policy", ["fastest", "capacity-aware"])
def test_the_unranked_tail_fills_the_slots_that_the_ranks_leave(policy):
    ranked = [(layer, 31 - layer) for layer in range(12)]
    machine = machine_of(toy_gpu(max_experts=100), toy_gpu(max_experts=100))
    manifest = plan(sized(3), machine, [profile_of(12, 32, ranked)], PlanOptions(policy))
    assert list(map(held, manifest.cards)) == [100, 100]
    assert set(ranked) <= {(p.layer.index, p.expert) for p in manifest.places() if p.gpu is not None}


def test_experts_that_a_short_trace_never_shows_are_kept_on_cards_too():
    model = sized(3)
    machine = machine_of(toy_gpu(max_experts=200), toy_gpu(max_experts=200))
    manifest = plan(model, machine, [trace_of(model, skewed_tokens(model, 3))])
    assert sum(map(held, manifest.cards)) == 12 * 32


@pytest.mark.parametrize("profiles", [[], [profile_of(4, 64, [])]])
def test_without_ranks_every_card_is_spread_evenly_over_the_layers(profiles):
    model = toy_model([MIB, 2 * MIB, MIB, 2 * MIB], experts=64, top_k=4)
    manifest = plan(
        model, machine_of(toy_gpu(125 * MIB), toy_gpu(63 * MIB)), profiles, PlanOptions(static=True)
    )
    assert (len(manifest.cards), manifest.heat, manifest.prediction.basis) == (2, (), "uniform")
    for card in manifest.cards:
        assert np.ptp([len(layer.residents) for layer in card.layers]) <= 2  # small slots fill the last gap
    assert manifest.prediction.miss_rate == pytest.approx(1 - sum(map(held, manifest.cards)) / 256, abs=1e-6)


def test_experts_that_are_used_together_go_to_different_cards():
    model = toy_model([64 * MIB], experts=8)
    pairs = [(0, 2), (1, 3), (4, 6), (5, 7)]  # equally hot, so only the tokens can tell
    manifest = plan(model, machine_of(toy_gpu(), toy_gpu()), [trace_of(model, [pairs * 50])])
    owners = [place.gpu for place in manifest.places()]
    assert all(owners[one] != owners[other] for one, other in pairs)


def test_where_hops_cost_more_than_experts_few_layers_pay_for_them():
    model = toy_model([1024] * 10, experts=64, top_k=4)
    machine = machine_of(toy_gpu(max_experts=520), toy_gpu(max_experts=520))
    manifest = plan(model, machine, [trace_of(model, skewed_tokens(model, 300))], PlanOptions(layout="peer"))
    assert (manifest.prediction.miss_rate, len(manifest.cards[1].layers)) == (0, 2)


@pytest.mark.exhaustive
def test_eight_unequal_cards_beat_every_alternative():
    names = ["P40", "T4", "RTX 3060", "RTX 3070", "RTX 3090", "RTX 4060", "RTX 5080", "V100"]
    manifest = plan(sized(200, layers=8, experts=64), machine_of(*map(find_gpu, names)))
    prediction = manifest.prediction
    assert len(manifest.cards) == 8
    assert {other.layout for other in prediction.alternatives} == {"single", "peer", "split"}
    assert prediction.bound_us < prediction.times.token_us < prediction.alternatives[0].token_us


@pytest.mark.skipif(not TRACES.is_dir(), reason="needs the traces")
@pytest.mark.parametrize(("index", "cases"), [(0, 3), (1, 1)])
def test_real_traces_meet_the_benchmarks_targets(monkeypatch, index, cases):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.placement import CASES, MODELS, halves, owners_in, planned, score_us

    model = MODELS[index]
    seen, scored = halves(TRACES, model)
    for cards in CASES[:cases]:
        plans = (planned(model, cards, seen, policy) for policy in ("capacity-aware", "fastest"))
        rule_us, fastest_us = (score_us(model, cards, owners_in(manifest), scored) for manifest in plans)
        assert rule_us / fastest_us >= cards.target
