"""A model with a graph is planned by its program's memory plan."""

from dataclasses import replace

import pytest

from strata_compile.formats.graph.memory import stage_reserves
from strata_compile.formats.graph.weights import host_bytes
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.machines.cluster_file import read_cluster
from strata_compile.formats.machines.machine_file import parse_machine
from strata_compile.formats.units import GIB, MIB
from strata_compile.planner.cluster.split import plan_cluster
from strata_compile.planner.engines.ktransformers import plan_for_ktransformers
from strata_compile.planner.engines.llama_cpp import plan_for_llama_cpp
from strata_compile.planner.engines.room import Premises
from strata_compile.planner.memory.budgets import empty_card, stage_budgets
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.placement import Assignment
from strata_compile.planner.plan import plan
from strata_compile.planner.problem import Problem
from strata_compile.planner.routing.workload import workload_of
from support import large_models
from support.graphs import DELTA, RandomModel

QWEN3_30B = RandomModel(
    hidden=2048, heads=32, kv_heads=4, head_dim=128, vocabulary=151_936, windows=(None,) * 48, experts=128,
    top_k=8, ffn=768, expert_types=("Q4_K",) * 3, types=("Q4_K",) * 6,
)  # fmt: skip
GPT_OSS_120B = RandomModel(
    hidden=2880, heads=64, kv_heads=8, vocabulary=201_088, windows=(128, None) * 18, experts=128, top_k=4,
    ffn=2880, expert_types=("MXFP4",) * 3, types=("Q8_0",) * 6, head_norms=False, biases=True,
)  # fmt: skip
UNTIED = RandomModel(vocabulary=4096, windows=(21, 21, None, 70, None))
TIED = replace(UNTIED, types=("F16",) * 5 + (None,))
HYBRID = replace(UNTIED, windows=(DELTA, DELTA, None, DELTA, DELTA), gated=True, shared_expert=True)
TABLE_BYTES = 4096 * 64 * 2


def whole(shape):
    return replace(shape.model, graph=shape.graph)


def machine(*names, host=None):
    return Machine(host or Host(), tuple(map(find_gpu, names)))


@pytest.mark.parametrize("options", [{}, {"layer_split": (2,)}], ids=["single", "split"])
def test_the_reserves_are_the_memory_plan(options):
    manifest = plan(
        whole(UNTIED), machine("RTX 3060", "RTX 3060"), options=PlanOptions(context=999, **options)
    )
    for card in manifest.cards:
        layers, chunk_tokens = range(card.first_layer, card.end_layer), manifest.settings.chunk_tokens
        exact = stage_reserves(UNTIED.model, UNTIED.graph, layers, chunk_tokens, 999)
        assert exact.items() <= card.reserves.items()
    assert not any("assumed" in each for each in manifest.prediction.assumptions)


@pytest.mark.parametrize("shape", [UNTIED, TIED, HYBRID], ids=["untied", "tied", "hybrid"])
def test_the_search_for_splits_knows_each_stages_budget_to_the_byte(shape):
    model = whole(shape)
    problem = Problem.of(model, machine("RTX 3060"), PlanOptions(), workload_of(model, ()))
    budgets = stage_budgets(problem, 0, fetches=True)
    for end in range(1, 6):
        for first in range(end):
            card = empty_card(problem, Assignment(0, "stage", range(first, end)), alone=False, fetches=True)
            assert budgets[first, end] == card.budget_bytes


def test_a_token_reads_each_matrix_once_and_the_embedding_only_as_a_head():
    in_a_layer = 2048 * (4096 + 512 + 512 + 4096) * 4.5 / 8 + 128 * 2048 * 4
    expected_us = (48 * in_a_layer + 151_936 * 2048 * 4.5 / 8) / 936e9 * 1e6
    only_memory = replace(find_gpu("RTX 3090"), measured=True, layer_us=0, multiprocessors=10**6)
    manifest = plan(whole(QWEN3_30B), Machine(Host(), (only_memory,)), options=PlanOptions(context=0))
    assert manifest.prediction.times.dense_us == pytest.approx(expected_us, rel=0.002)


@pytest.mark.parametrize(
    ("shape", "options", "pinned"),
    [(UNTIED, {}, True), (TIED, {}, False), (TIED, {"layer_split": (2,)}, True)],
)
def test_an_embedding_that_is_no_cards_head_counts_as_pinned(shape, options, pinned):
    def warnings(pinnable_bytes):
        cards = machine("RTX 3060", "RTX 3060", host=Host(pinnable_bytes=pinnable_bytes))
        return plan(whole(shape), cards, options=PlanOptions(**options)).prediction.warnings

    assert not warnings(TABLE_BYTES)
    assert ["embedding take 512 KiB" in each for each in warnings(TABLE_BYTES - 1)] == [True] * pinned


@pytest.mark.parametrize(
    ("shape", "name", "cache_bytes"),
    [(QWEN3_30B, "RTX 3090", 12 * GIB), (GPT_OSS_120B, "RTX 3060", 4.5 * GIB)],
    ids=["Qwen3-30B", "gpt-oss-120b"],
)
def test_a_context_of_131072_fits_and_adds_nothing_to_the_activations(shape, name, cache_bytes):
    short, long = (
        plan(whole(shape), machine(name), options=PlanOptions(context=context)).cards[0]
        for context in (4096, 131_072)
    )
    assert long.reserves["KV cache"] == pytest.approx(cache_bytes, rel=0.01)
    assert long.reserves["activations"] == short.reserves["activations"] < 128 * MIB
    assert long.arena_bytes > 3 * GIB


def test_other_engines_are_planned_for_as_without_a_graph(tmp_path):
    bare = large_models.qwen3_30b(tmp_path)
    without, with_it = (
        plan(each, machine("RTX 3060")) for each in (bare, replace(bare, graph=QWEN3_30B.graph))
    )
    assert with_it.cards[0].budget_bytes > without.cards[0].budget_bytes
    with_it, without = Premises.of(with_it), Premises.of(without)
    assert plan_for_llama_cpp(with_it).flags == plan_for_llama_cpp(without).flags
    assert plan_for_ktransformers(with_it).flags("x.pt") == plan_for_ktransformers(without).flags("x.pt")


@pytest.mark.parametrize(("transport", "network_mib"), [("gloo", 0), ("nccl", 512)])
@pytest.mark.sweep(transport=["gloo"])
def test_a_clusters_hosts_reserve_what_stages_would_and_their_buffers(transport, network_mib, tmp_path):
    hosts = "".join(f'[[host]]\nname = "{name}"\n[[host.gpu]]\nname = "RTX 3060"\n' for name in "ab")
    (path := tmp_path / "cluster.toml").write_text(
        f'[network]\nbandwidth = "1 GB/s"\nlatency = "50 us"\ntransport = "{transport}"\n{hosts}'
    )
    model = whole(QWEN3_30B)
    found = plan_cluster(model, read_cluster(path), (), PlanOptions())
    assert found.network_us == pytest.approx(2 * 50 + (2048 + 1) * 4 / 1000)
    for host in found.manifests.values():
        (card,), layers, settings = host.cards, host.part.layers, host.settings
        stage = stage_reserves(model, model.graph, layers, settings.chunk_tokens, settings.context)
        assert all(card.reserves[name] == stage[name] for name in ("dense weights", "KV cache"))
        assert (card.reserves.get("network", 0), host.part.transport) == (network_mib * MIB, transport)
        relayed_bytes = host_bytes(host.model.graph, range(len(layers))) - host_bytes(model.graph, layers)
        assert relayed_bytes == 8192 * 2048 * 4


@pytest.mark.parametrize(
    ("keys", "mib"),
    [
        ('name = "RTX 3060"', 300),
        ('name = "H200"', 530),
        ('name = "NVIDIA H200"\narch = "9.0"\nmemory = "12 GiB"\nbandwidth = "1 TB/s"\nlink = "9 GB/s"', 530),
        ('name = "H200"\ndriver = "110 MiB"', 110),
    ],
)
def test_the_drivers_reserve_is_that_cards(keys, mib):
    cards = parse_machine(f"[[gpu]]\n{keys}".encode(), "machine.toml")
    assert plan(UNTIED.model, cards).cards[0].reserves["driver"] == mib * MIB
