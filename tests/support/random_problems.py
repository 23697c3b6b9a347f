"""Seeded models, machines and flags in which dense weights, context and reserves nearly fill the cards."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.model import Attention, DenseParts, DenseWeights
from strata_compile.formats.units import GIB, MIB
from strata_compile.planner.options import PlanOptions, Reserve
from support.graphs import RandomModel
from support.plans import skewed_tokens, toy_gpu, toy_model, trace_of

_QUICK = {0, 1, 35, 48}  # in the last two, the host's budget rules out the fastest split
SEEDS = [seed if seed in _QUICK else pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(160)]


def random_problem(seed):
    """The arguments of `plan`."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    gpus = [
        replace(
            toy_gpu(
                memory_bytes=pick(4, 8, 12, 16, 24) * GIB,
                gb_per_s=pick(360, 700, 940),
                link_gb_per_s=pick(6, 12, 25),
            ),
            in_use_bytes=pick(0, 0, 500 * MIB),
        )
        for _ in range(pick(2, 2, 3))
    ]
    memory_bytes = sum(gpu.memory_bytes for gpu in gpus)
    host = Host(bandwidth_bytes_per_s=pick(None, 40 * 10**9), system=pick("linux", "linux", "windows"))

    layers, experts = pick(4, 5, 7), pick(8, 16)
    blob_bytes = memory_bytes * pick(0.1, 0.5, 2) * rng.uniform(0.5, 1.5, layers) / layers / experts
    model = toy_model(blob_bytes.astype(int).tolist(), experts=experts, first_layer=pick(0, 1))
    context, count = pick(4096, 32_768, 65_536), model.layer_count
    dense_bytes, cache_bytes = memory_bytes * rng.uniform(0.02, 0.3, 2)
    sizes = dense_bytes * rng.dirichlet([8] * (count + 2))
    embedding, head, *each = (DenseWeights(int(size), 0) for size in sizes)
    model = replace(
        model,
        hidden=pick(2048, 5120),
        dense_bytes=int(dense_bytes),
        dense=pick(None, *(DenseParts(tuple(each), embedding, head, DenseWeights(0, 0), t) for t in (0, 1))),
        attention=tuple(
            Attention(int(cache_bytes / count / context / 2), pick(None, None, 128)) for _ in range(count)
        ),
    )
    options = PlanOptions(
        context=context,
        static=pick(False, True),
        vram_reserve_mib=pick(None, 0, 1500),
        reserves=pick((), (Reserve("draft", GIB),), (Reserve("vision", GIB, 1),)),
    )
    profiles = [trace_of(model, skewed_tokens(model, 64, seed))] if seed % 4 == 3 else []
    return model, Machine(host, tuple(gpus)), profiles, options


def with_little_ram(seed):
    """The host has room for only some of the experts."""
    model, machine, profiles, options = random_problem(seed)
    expert_bytes = model.experts * sum(layer.slot_bytes for layer in model.layers)
    ram_bytes = int(expert_bytes * np.random.default_rng([seed, 1]).uniform(0.1, 0.9))
    return model, replace(machine, host=replace(machine.host, ram_bytes=ram_bytes)), profiles, options


def with_a_graph(seed):
    """A model that is compiled whole. Its embedding, head and KV cache are what fill the cards."""
    _, machine, _, options = random_problem(seed)
    rng = np.random.default_rng([seed, 2])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shape = RandomModel(
        hidden=pick(4096, 8192),
        heads=64,
        kv_heads=pick(8, 32, 64),
        head_dim=128,
        vocabulary=pick(32_000, 200_000),
        windows=tuple(pick(None, None, 128) for _ in range(pick(4, 5, 7))),
        experts=16,
        ffn=pick(1024, 4096, 8192),
        types=("F16",) * 5 + (pick("F16", None),),
    )
    return replace(shape.model, graph=shape.graph), machine, [], options
