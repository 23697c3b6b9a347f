"""Predicted speeds against those of benchmarks/README.md, and against what must hold on any card."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest

from benchmarks.versus import models, other_models, sinkhorn_models
from benchmarks.versus.file import RandomFile
from strata_compile.families.whole_model import read_whole_model, with_draft
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.operators import Attend
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.manifest_file import dump_manifest, parse_manifest
from strata_compile.formats.plans.cluster import Cluster, Network
from strata_compile.formats.units import GIB, MIB
from strata_compile.planner.cluster.split import plan_cluster
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.planner.search.mtp import plan_for_the_faster
from strata_compile.planner.timing.simulate import simulate
from strata_compile.planner.timing.speed import predict_speed, turn_us
from support.graphs import RandomModel
from support.plans import machine_of, skewed_tokens, toy_gpu, toy_model, trace_of

NOMINAL = find_gpu("H200")
# The median of three probes, each on another machine.
PROBED = replace(
    NOMINAL, bandwidth_bytes_per_s=4170 * 10**9, link_bytes_per_s=50 * 10**9, layer_us=3.8, miss_us=5.2,
    matrix_ops_per_s=183 * 10**12, measured=True,
)  # fmt: skip
SHAPE = RandomModel(
    hidden=2048, heads=32, kv_heads=4, head_dim=128, vocabulary=32_000, windows=(None,) * 12, experts=64,
    top_k=8, ffn=768, expert_types=("Q4_K",) * 3, types=("Q4_K",) * 6,
)  # fmt: skip
MODEL, CARD = replace(SHAPE.model, graph=SHAPE.graph), find_gpu("RTX 3060")
EXPERTS_BYTES = 12 * 64 * MODEL.largest_slot_bytes


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    @cache
    def headers(name):
        module = next(each for each in (models, other_models, sinkhorn_models) if hasattr(each, name))
        file = RandomFile(getattr(module, name)(), tmp_path_factory.mktemp(name))
        model = read_whole_model(str(file.path))
        for path in file.paths:
            path.unlink()
        return model

    return headers


def speed(*gpus, model=MODEL, host=None, **options):
    return plan(model, Machine(host or Host(), gpus), options=PlanOptions(**options)).prediction.speed


@pytest.mark.parametrize(
    ("name", "gib", "decodes", "prompts"),
    [
        ("qwen3", 140, {296: 840.3, 4140: 715.0, 32_812: 479.2}, {4096: 25_747, 32_768: 14_054}),
        ("qwen3", 12, {296: 330.6, 4140: 304.1}, {4096: 20_650}),
        ("qwen36", 140, {296: 684.7}, {4096: 27_894}),
        ("gpt_oss", 140, {296: 762.8, 4140: 730.5}, {4096: 32_007}),
        ("flash_next_mixed", 140, {296: 373.5, 32_812: 347.5}, {4096: 11_899, 32_768: 11_687}),
        ("flash_next_mixed", 12, {296: 161.6, 16_428: 165.1}, {16_384: 10_761}),
        ("flash_next_mixed", 24, {296: 243.7, 16_428: 225.6}, {16_384: 11_755}),
        ("gemma4", 140, {296: 566.1, 4140: 528.5}, {4096: 24_685}),
        ("glm_flash", 140, {296: 496.7, 4140: 407.6}, {4096: 14_672}),
        ("glm5", 140, {296: 1533, 4140: 1378}, {4096: 57_698}),
        ("glm_air", 140, {296: 738.8, 4140: 679.8}, {4096: 21_278}),
        ("minimax", 140, {296: 1066, 4140: 1122}, {4096: 41_666}),
        ("laguna", 140, {296: 700.8, 4140: 738.6}, {4096: 26_976}),
        ("step", 140, {296: 996.9, 4140: 905.3}, {4096: 29_300}),
        ("nemotron", 140, {296: 645.8, 4140: 631.2}, {4096: 20_905}),
    ],
)
@pytest.mark.sweep(name=["qwen3", "gpt_oss"])
def test_an_h200_is_within_a_fifth_once_probed_and_within_the_range_before(
    generated, name, gib, decodes, prompts
):
    for gpu, host in ((PROBED, Host(bandwidth_bytes_per_s=69 * 10**9)), (NOMINAL, Host())):
        machine = Machine(host, (replace(gpu, memory_bytes=gib * GIB),))
        manifest = plan(generated(name), machine, options=PlanOptions(context=max(prompts) + 256))
        pairs = [(predict_speed(manifest, context=n).decode, each) for n, each in decodes.items()]
        pairs += [(predict_speed(manifest, prompt_tokens=n).prompt, each) for n, each in prompts.items()]
        assert manifest.prediction.speed.nominal == (gpu is NOMINAL)
        for rate, measured in pairs:
            assert rate.low < measured < rate.high
            assert gpu is NOMINAL or rate.tokens_per_s == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("most", [None, 300])
def test_a_stored_plan_is_predicted_again_as_it_was(most):
    manifest = plan(MODEL, machine_of(replace(CARD, max_experts=most)))
    planned, stored = manifest.prediction.speed, parse_manifest(dump_manifest(manifest), "manifest.json")
    again = predict_speed(stored)
    assert stored.prediction == manifest.prediction
    assert again.decode.tokens_per_s == pytest.approx(planned.decode.tokens_per_s, rel=0.005)
    assert again.prompt == planned.prompt
    assert planned.decode.tokens_per_s == pytest.approx(1e6 / manifest.prediction.times.token_us, rel=1e-4)
    assert [sum(rate.limits.values()) for rate in (again.decode, again.prompt)] == pytest.approx(
        [1, 1], abs=0.005
    )


def test_a_measured_miss_rate_and_other_figures_can_be_given():
    manifest = plan(MODEL, machine_of(card := replace(CARD, max_experts=300)))
    slow = machine_of(replace(card, link_bytes_per_s=10**9))
    token_us = 1e6 / predict_speed(manifest, slow, miss_rate=0.5).decode.tokens_per_s
    assert token_us == pytest.approx(0.5 * 8 * 12 * MODEL.largest_slot_bytes / 1e3, rel=0.03)


def test_a_model_without_a_graph_has_no_speed():
    manifest = plan(toy_model(), machine_of(toy_gpu()))
    assert manifest.prediction.speed is predict_speed(manifest) is None


@pytest.mark.parametrize(("kv_type", "bits"), [("f16", 16), ("q8_0", 8.5), ("q4_0", 4.5)])
def test_a_long_context_adds_the_time_to_read_its_cache(kv_type, bits):
    only_memory = replace(CARD, measured=True, multiprocessors=10**6)
    short, long = (speed(only_memory, context=n, kv_type=kv_type).decode.tokens_per_s for n in (0, 32_768))
    assert 1 / long - 1 / short == pytest.approx(12 * 32_768 * 1024 * bits / 8 / 360e9, rel=0.001)


def test_a_sliding_window_stops_attention_from_growing():
    shape = replace(SHAPE, windows=(128,) * 12)
    assert all(each.sliding_window for each in shape.graph.operators if isinstance(each, Attend))
    short, long = (speed(CARD, model=replace(MODEL, graph=shape.graph), context=n) for n in (4096, 65_536))
    assert long.decode == short.decode
    assert long.prompt.tokens_per_s == pytest.approx(short.prompt.tokens_per_s, rel=0.01)


def test_a_prompt_over_a_slow_link_streams_the_absent_experts_for_each_chunk():
    card = replace(CARD, max_experts=0, link_bytes_per_s=10**8)
    manifest = plan(MODEL, machine_of(card), options=PlanOptions(context=16_384))
    prompt = manifest.prediction.speed.prompt
    assert next(iter(prompt.limits)) == "link"
    assert prompt.tokens_per_s == pytest.approx(
        manifest.settings.chunk_tokens * 1e8 / EXPERTS_BYTES, rel=0.02
    )


def test_the_chunks_of_a_long_prompt_keep_two_stages_busy():
    one, two = speed(CARD, context=65_536), speed(CARD, CARD, context=65_536)
    assert 1.7 < two.prompt.tokens_per_s / one.prompt.tokens_per_s < 2
    assert two.decode.tokens_per_s < one.decode.tokens_per_s  # so `fastest` took the split for its prompts


def test_a_stage_with_half_the_multiprocessors_gets_a_third_of_the_layers():
    cards = [replace(CARD, multiprocessors=count) for count in (14, 28)]
    assert speed(*cards, context=65_536, layout="split") == speed(*cards, context=65_536, layer_split=(4,))


def test_experts_that_the_ram_cannot_hold_come_from_the_disk():
    card = replace(CARD, max_experts=0)
    roomy, tight = (speed(card, host=Host(ram_bytes=size)) for size in (64 * GIB, EXPERTS_BYTES // 2))
    assert "disk" not in roomy.decode.limits
    assert next(iter(tight.decode.limits)) == "disk"
    assert tight.decode.high < roomy.decode.low and tight.prompt.high < roomy.prompt.low


def drafting():
    shape = replace(SHAPE, draft=True)
    return replace(shape.model, graph=shape.graph)


def test_an_mtp_layer_costs_a_plain_token_little_and_its_drafts_pay():
    without, with_it = speed(CARD), speed(CARD, model=drafting())
    assert 1 - 0.5 / 12 < with_it.undrafted_tokens_per_s / without.decode.tokens_per_s < 1
    assert (without.drafts, with_it.drafts > 0) == (0, True)
    assert 1 < with_it.decode.tokens_per_s / without.decode.tokens_per_s < 1 / (1 - 0.7)


def test_an_mtp_layer_starts_with_half_of_another_layers_slots():
    (card,) = plan(drafting(), machine_of(replace(CARD, max_experts=250))).cards
    assert [len(layer.residents) for layer in card.layers] == [20] * 12 + [10]


def test_no_drafts_are_counted_on_where_misses_take_all_the_time():
    slow = speed(replace(CARD, max_experts=0, link_bytes_per_s=10**9), model=drafting())
    assert (slow.drafts, slow.decode.tokens_per_s) == (0, slow.undrafted_tokens_per_s)


def with_or_without(model, machine, **options):
    return plan_for_the_faster(model, model.trunk, lambda _: machine, [], PlanOptions(**options))


@pytest.mark.exhaustive
def test_flash_nexts_mtp_layer_is_planned_where_it_gained_on_an_h200(tmp_path_factory):
    recipes = models.flash_next_mixed(), models.flash_next_draft()
    files = [RandomFile(recipe, tmp_path_factory.mktemp("flash")) for recipe in recipes]
    model = with_draft(read_whole_model(str(files[0].path)), str(files[1].path), required=True)
    for path in (path for file in files for path in file.paths):
        path.unlink()
    host = Host(bandwidth_bytes_per_s=60 * 10**9)
    roomy, tight = (Machine(host, (replace(PROBED, memory_bytes=gib * GIB),)) for gib in (140, 12))
    # It decoded 451 and 566 tokens a second with an acceptance of 0.62 and 0.78.
    assert 451 < predict_speed(with_or_without(model, roomy), context=296).decode.tokens_per_s < 566
    assert plan(model, tight).prediction.speed.drafts == 0
    assert with_or_without(model, tight).model.draft is None


@pytest.mark.parametrize(
    ("cards", "options", "is_planned"),
    [
        ([CARD], {}, True),
        ([CARD] * 2, {"layer_split": (5,)}, True),
        ([replace(CARD, max_experts=300, link_bytes_per_s=10**9)], {}, False),
        ([replace(CARD, max_experts=100, link_bytes_per_s=10**9)] * 3, {"layout": "split"}, False),
        ([replace(CARD, max_experts=200, link_bytes_per_s=10**9)] * 2, {"layout": "peer"}, False),
    ],
)
def test_of_the_plans_with_and_without_an_mtp_layer_the_faster_is_taken(cards, options, is_planned):
    model, machine = drafting(), machine_of(*cards)
    both = [plan(each, machine, options=PlanOptions(**options)) for each in (model, model.trunk)]
    speeds = [each.prediction.speed for each in both]
    with_us, without_us = (turn_us(each.decode.tokens_per_s, each.prompt.tokens_per_s) for each in speeds)
    taken = with_or_without(model, machine, **options)
    assert (with_us < without_us) == is_planned
    assert taken.cards == both[not is_planned].cards
    assert ("is planned" if is_planned else "is left out") in taken.prediction.assumptions[0]


def test_an_mtp_layer_that_is_given_a_stage_is_planned():
    assert with_or_without(drafting(), machine_of(CARD, CARD), layer_split=(12,)).model.draft


@pytest.mark.exhaustive
def test_an_mtp_layer_that_has_no_room_is_left_out():
    model = drafting()
    card = plan(model.trunk, machine_of(replace(CARD, max_experts=0))).cards[0]
    least = next(
        machine
        for size in range(1000 * MIB, sum(card.reserves.values()) + MIB, 4 * MIB)
        if fits(model.trunk, machine := machine_of(replace(CARD, memory_bytes=size)))
    )
    assert not fits(model, least)
    assert "no room" in with_or_without(model, least).prediction.assumptions[0]


def fits(model, machine):
    with suppress(InputError):
        return bool(plan(model, machine))
    return False


def test_a_replay_leaves_the_mtp_layer_out():
    machine, trace = machine_of(replace(CARD, max_experts=0)), trace_of(MODEL, skewed_tokens(MODEL, 20))
    without, with_it = (simulate(plan(model, machine), trace) for model in (MODEL, drafting()))
    assert with_it.loads == without.loads
    assert with_it.loads[0].misses == 20 * 12 * 8
    assert with_it.draft_us == pytest.approx(with_it.times.expert_us / 12, rel=0.001)


def test_a_clusters_token_takes_all_hosts_and_its_prompt_the_slowest_of_them_and_the_network():
    def planned(bytes_per_s):
        hosts = dict.fromkeys("ab", machine_of(replace(CARD, max_experts=6 * 64, link_bytes_per_s=10**8)))
        return plan_cluster(
            MODEL, Cluster(hosts, Network(bytes_per_s, 50.0)), [], PlanOptions(context=32_768)
        )

    fast, slow, alone = planned(10**11), planned(10**6), speed(CARD, context=32_768)
    assert len(fast.manifests) == len(slow.manifests) == 2
    assert fast.speed.decode.tokens_per_s == pytest.approx(1e6 / fast.token_us, rel=0.001)
    assert 1.6 < fast.speed.prompt.tokens_per_s / alone.prompt.tokens_per_s < 2
    assert slow.speed.prompt.tokens_per_s == pytest.approx(10**6 / (4 * 2048), rel=0.02)
    assert next(iter(slow.speed.prompt.limits)) == "network"
