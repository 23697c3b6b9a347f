"""Small models, machines and profiles for tests that need no weights."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from strata_compile.formats.machine import Gpu, Host, Machine
from strata_compile.formats.manifest import Card
from strata_compile.formats.model import Model, MoeLayer
from strata_compile.formats.profiles.profile import Profile, profile_of_trace
from strata_compile.formats.units import GIB
from support.profile_files import parse_profile

Pairs = Sequence[tuple[int, int]]


def toy_model(
    blob_bytes: Sequence[int] = (1000, 2000, 1000),
    *,
    experts: int = 8,
    top_k: int = 2,
    first_layer: int = 0,
    dense_bytes: int = GIB,
) -> Model:
    """A layer for each blob size, after `first_layer` dense ones. Its made-up type allows any size."""
    return Model(
        name="toy",
        source="toy",
        fingerprint="0" * 16,
        architecture="toy",
        activation="swiglu",
        hidden=64,
        experts=experts,
        top_k=top_k,
        layer_count=first_layer + len(blob_bytes),
        dense_bytes=dense_bytes,
        layers=tuple(
            MoeLayer(index, 32, "TOY", "TOY", "TOY", size)
            for index, size in enumerate(blob_bytes, first_layer)
        ),
    )


def toy_gpu(
    budget_bytes: int | None = None,
    *,
    memory_bytes: int = 8 * GIB,
    max_experts: int | None = None,
    gb_per_s: float = 900,
    link_gb_per_s: float = 25,
) -> Gpu:
    rates = round(gb_per_s * 10**9), round(link_gb_per_s * 10**9)
    return Gpu("Toy", "sm_86", memory_bytes, *rates, None, budget_bytes, max_experts)


def machine_of(*gpus: Gpu) -> Machine:
    return Machine(Host(), gpus)


def strp(layers: int, experts: int, pairs: Pairs) -> bytes:
    """A profile file as the Strata engine writes it."""
    table = np.full((layers, experts), -1, "<i4")
    for slot, pair in enumerate(pairs):
        table[pair] = slot
    header = b"STRP" + struct.pack("<5I", 1, layers, experts, len(pairs), len(pairs))
    return header + np.array(pairs, "<u2").tobytes() + table.tobytes()


def profile_of(layers: int, experts: int, pairs: Pairs) -> Profile:
    return parse_profile(strp(layers, experts, pairs), Path("toy.strp"))


def skewed_tokens(model: Model, count: int, seed: int = 0) -> np.ndarray:
    """Ids [layers, tokens, top_k], in which each layer has its own few hot experts."""
    rng = np.random.default_rng(seed)
    liking = rng.normal(size=(len(model.layers), 1, model.experts))
    return np.argsort(-liking - rng.gumbel(size=(len(model.layers), count, model.experts)))[
        ..., : model.top_k
    ]


def trace_of(model: Model, ids, name: str = "toy.csv") -> Profile:
    """From ids [layers, tokens, top_k]."""
    layers = zip(model.layers, ids, strict=True)
    return profile_of_trace(name, {layer.index: np.array(rows, np.int32) for layer, rows in layers})


def wide_csv(model: Model, ids) -> str:
    rows = [
        ",".join(map(str, [0, token, layer.index, *ids[row][token]]))
        for token in range(len(ids[0]))
        for row, layer in enumerate(model.layers)
    ]
    return "\n".join(["seq,pos,layer," + ",".join(f"e{n}" for n in range(model.top_k)), *rows, ""])


def held(card: Card) -> int:
    return sum(len(layer.residents) for layer in card.layers)
