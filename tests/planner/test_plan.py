from dataclasses import replace

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Host
from strata_compile.formats.scratch import CHUNK_TOKENS, handoff_bytes, scratch_for
from strata_compile.formats.units import GIB, MIB
from strata_compile.planner.plan import PlanOptions, plan
from support.plans import machine_of, profile_of, toy_gpu, toy_model

MODEL = toy_model()  # 8 experts in each of three layers, with slots of 1, 2 and 1 KiB
ALL_BYTES = 32 * 1024
SCRATCH_BYTES = scratch_for(MODEL, CHUNK_TOKENS).total_bytes
FIXED_BYTES = GIB + SCRATCH_BYTES + 700 * MIB


def held(card):
    return sum(len(layer.residents) for layer in card.layers)


def assumed(manifest):
    return " ".join(manifest.prediction.assumptions)


def test_a_budget_is_the_memory_less_each_named_reserve():
    primary, peer = plan(MODEL, machine_of(toy_gpu(), toy_gpu())).cards
    both = {"scratch": SCRATCH_BYTES, "hand-off": handoff_bytes(MODEL, CHUNK_TOKENS)}
    assert primary.reserves == {"dense weights": GIB, **both, "margin": 700 * MIB}
    assert peer.reserves == {**both, "margin": 600 * MIB}
    assert [card.budget_bytes + sum(card.reserves.values()) for card in (primary, peer)] == [8 * GIB] * 2


def test_the_margins_can_be_set():
    options = PlanOptions(vram_reserve_mib=0, peer_reserve_mib=50)
    cards = plan(MODEL, machine_of(toy_gpu(), toy_gpu()), options=options).cards
    assert [card.reserves["margin"] for card in cards] == [0, 50 * MIB]


def test_a_model_that_just_fits_has_no_spare_slots():
    manifest = plan(MODEL, machine_of(toy_gpu(memory_bytes=FIXED_BYTES + ALL_BYTES)))
    (card,) = manifest.cards
    assert (held(card), card.spare_slots, manifest.prediction.miss_rate) == (24, 0, 0)
    assert [(layer.layer, layer.offset) for layer in card.layers] == [(0, 0), (1, 8192), (2, 24576)]


def test_one_byte_less_brings_spare_slots_out_of_the_budget():
    (card,) = plan(MODEL, machine_of(toy_gpu(memory_bytes=FIXED_BYTES + ALL_BYTES - 1))).cards
    assert (card.spare_slots, card.reserves["spare slots"]) == (2, 4096)
    assert card.budget_bytes == ALL_BYTES - 1 - 4096


def test_an_expert_budget_is_exact_with_spare_slots_on_top():
    (card,) = plan(MODEL, machine_of(toy_gpu(8192, memory_bytes=8192 + SCRATCH_BYTES + 4096))).cards
    assert (card.budget_bytes, card.arena_bytes) == (8192, 8192)
    assert card.reserves == {"scratch": SCRATCH_BYTES, "spare slots": 4096}


def test_an_expert_budget_beyond_the_memory_is_refused():
    with pytest.raises(InputError, match=r"(?s)gpu0 \(Toy\) is 1 B short.*expert_budget.*spare slots"):
        plan(MODEL, machine_of(toy_gpu(8193, memory_bytes=8192 + SCRATCH_BYTES + 4096)))


def test_reserves_beyond_the_memory_are_listed_by_item():
    with pytest.raises(InputError, match=r"(?s)700 MiB short.*dense weights +1.00 GiB.*margin +700 MiB"):
        plan(MODEL, machine_of(toy_gpu(memory_bytes=GIB)))


def test_no_residents_is_a_valid_plan():
    manifest = plan(MODEL, machine_of(toy_gpu(0)))
    (card,) = manifest.cards
    assert (held(card), card.arena_bytes, card.spare_slots, manifest.prediction.miss_rate) == (0, 0, 2, 1)


@pytest.mark.parametrize(("max_experts", "peer_slots"), [(3, None), (None, 3), (3, 5), (5, 3)])
def test_the_lower_slot_limit_holds(max_experts, peer_slots):
    machine = machine_of(toy_gpu(max_experts=4), toy_gpu(max_experts=max_experts))
    cards = plan(MODEL, machine, options=PlanOptions(peer_slots=peer_slots)).cards
    assert [(card.slot_limit, held(card)) for card in cards] == [(4, 4), (3, 3)]


def test_of_three_cards_one_is_left_out_and_named():
    machine = machine_of(toy_gpu(), toy_gpu(), toy_gpu())
    default, chosen = plan(MODEL, machine), plan(MODEL, machine, options=PlanOptions(peer_device=2))
    assert [[card.gpu for card in manifest.cards] for manifest in (default, chosen)] == [[0, 1], [0, 2]]
    assert "gpu2 (Toy) is left out" in assumed(default)
    assert "gpu1 (Toy) is left out" in assumed(chosen)


def test_a_peer_without_experts_is_not_needed():
    manifest = plan(MODEL, machine_of(toy_gpu(), toy_gpu()), options=PlanOptions(peer_slots=0))
    assert (manifest.settings.layout, len(manifest.cards)) == ("single", 1)
    assert "gives it no expert" in assumed(manifest)


@pytest.mark.parametrize(("cards", "peer_device"), [(1, 1), (2, 0), (2, 2)])
def test_the_peer_must_be_another_card(cards, peer_device):
    with pytest.raises(InputError, match="--peer-device"):
        plan(MODEL, machine_of(*[toy_gpu()] * cards), options=PlanOptions(peer_device=peer_device))


@pytest.mark.parametrize("profile", [None, profile_of(3, 8, [])])
def test_without_ranks_routing_is_uniform_and_layers_share_evenly(profile):
    manifest = plan(MODEL, machine_of(toy_gpu(8192)), profile)
    assert [layer.residents for layer in manifest.cards[0].layers] == [(0, 1)] * 3
    assert manifest.prediction.miss_rate == 0.75
    assert "equally often" in assumed(manifest)


def test_with_ranks_the_miss_rate_follows_their_heat():
    model = toy_model(first_layer=1)
    manifest = plan(model, machine_of(toy_gpu(max_experts=1)), profile_of(4, 8, [(3, 5), (0, 0), (1, 4)]))
    assert [(layer.layer, layer.residents) for layer in manifest.cards[0].layers][2:] == [(3, (5,))]
    assert manifest.prediction.miss_rate == pytest.approx(2**-0.5 / (1 + 2**-0.5), abs=1e-6)
    assert "only 2 of 24 experts" in assumed(manifest)
    assert "ignores 1 of the profile's ranks" in assumed(manifest)


def test_too_little_ram_is_pointed_out():
    machine = replace(machine_of(toy_gpu(0)), host=Host(ram_bytes=1024))
    assert "more than its 1.00 KiB of RAM" in assumed(plan(MODEL, machine))


def test_an_empty_model_is_refused():
    with pytest.raises(InputError, match="no routed experts"):
        plan(toy_model([]), machine_of(toy_gpu()))
