"""What holds for every plan, checked expert by expert and without the manifest's own checks."""

from collections import Counter
from itertools import pairwise, product
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from strata_compile.formats.manifest_file import dump_manifest, parse_manifest
from strata_compile.formats.scratch import CHUNK_TOKENS, scratch_for
from strata_compile.formats.units import MIB
from strata_compile.planner.plan import PlanOptions, plan
from support.plans import machine_of, profile_of, toy_gpu, toy_model

quickly = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@st.composite
def inputs(draw):
    blob_bytes = draw(st.lists(st.integers(1, 5000), min_size=1, max_size=5))
    experts = draw(st.integers(2, 12))
    model = toy_model(blob_bytes, experts=experts, first_layer=draw(st.integers(0, 2)), dense_bytes=0)
    reserved_bytes = scratch_for(model, CHUNK_TOKENS).total_bytes * 2 + 2 * model.largest_slot_bytes + MIB
    room = st.integers(0, (sum(blob_bytes) + 1000) * experts)
    limit = st.none() | st.integers(0, 30)
    gpu = st.builds(toy_gpu, room, max_experts=limit) | st.builds(
        toy_gpu, memory_bytes=room.map(lambda size: size + reserved_bytes), max_experts=limit
    )
    machine = machine_of(*draw(st.lists(gpu, min_size=1, max_size=3)))
    pair = st.tuples(st.integers(0, len(blob_bytes) - 1), st.integers(0, experts - 1))
    profile = st.none() | st.lists(pair).map(lambda pairs: profile_of(len(blob_bytes), experts, pairs))
    options = PlanOptions(peer_slots=draw(limit), peer_reserve_mib=1, vram_reserve_mib=1)
    return model, machine, draw(profile), options


@quickly
@given(inputs())
def test_an_expert_has_one_owner_and_misses_have_spare_slots(arguments):
    manifest = plan(*arguments)
    model = manifest.model
    owners = Counter(
        (held.layer, expert) for card in manifest.cards for held in card.layers for expert in held.residents
    )
    everything = set(product((layer.index for layer in model.layers), range(model.experts)))
    assert set(owners.values()) <= {1}
    assert set(owners) <= everything
    assert manifest.cards[0].spare_slots == (0 if set(owners) == everything else model.top_k)


@quickly
@given(inputs())
def test_slots_are_aligned_apart_and_within_every_limit(arguments):
    manifest = plan(*arguments)
    for card in manifest.cards:
        gpu = manifest.machine.gpus[card.gpu]
        spans = [(p.offset, p.offset + p.layer.blob_bytes) for p in manifest.places() if p.gpu == card.gpu]
        assert all(start % 256 == 0 and end <= card.arena_bytes for start, end in spans)
        assert all(0 <= start - end < 256 for (_, end), (start, _) in pairwise(spans))
        assert card.arena_bytes <= card.budget_bytes <= gpu.memory_bytes - sum(card.reserves.values())
        assert gpu.expert_budget_bytes in (None, card.budget_bytes)
        limits = (gpu.max_experts, arguments[3].peer_slots if card.role == "peer" else None)
        assert all(limit is None or len(spans) <= limit for limit in limits)


@quickly
@given(inputs())
def test_a_manifest_has_the_same_bytes_each_time_and_reads_back(arguments):
    manifest = plan(*arguments)
    data = dump_manifest(manifest)
    parsed = parse_manifest(data, Path("manifest.json"))
    assert parsed == manifest
    assert dump_manifest(parsed) == dump_manifest(plan(*arguments)) == data
