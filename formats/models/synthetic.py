"""Experts with random, valid weights, in a GGUF or in memory: for the demo, probe, tests and benchmarks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.model import Model, MoeLayer
from strata_compile.formats.models.random_blocks import random_blocks
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.quant import TYPES_BY_NAME
from strata_compile.formats.slot import slot_matrices

_ARCHITECTURE = "qwen3moe"


def geometry(
    hidden: int,
    ffn: int,
    top_k: int,
    layers: Sequence[tuple[str, str, str]],
    experts: int = 64,
    dense_layers: int = 0,
) -> Model:
    """A model of experts alone, with a layer for each (gate, up, down)."""
    moe = tuple(
        MoeLayer(index, ffn, *types, sum(TYPES_BY_NAME[name].size_bytes(hidden * ffn) for name in types))
        for index, types in enumerate(layers, dense_layers)
    )
    return Model(
        "Random experts",
        "random",
        "0" * 16,
        _ARCHITECTURE,
        "swiglu",
        hidden,
        experts,
        top_k,
        dense_layers + len(moe),
        0,
        moe,
    )


class RandomWeights(Weights):
    """Any model's experts without a file. They are windows into one pool, so all take the memory of a few.

    With `apart`, a layer's experts do not overlap, so that the CPU's cache cannot hold them all.
    """

    mapped = False

    def __init__(self, model: Model, *, apart: bool = False) -> None:
        self.model, self._files, self._apart = model, {}, apart
        self._layers = {layer.index: slot_matrices(model, layer) for layer in model.layers}
        rng, shifts = np.random.default_rng(0), model.layer_count + model.experts
        self._pools = {}
        for matrix in dict.fromkeys(matrix for three in self._layers.values() for matrix in three):
            count = matrix.size_bytes // TYPES_BY_NAME[matrix.coding.name].block_bytes
            pool = random_blocks(matrix.coding.name, count + shifts, matrix.columns**-0.5, rng)
            self._pools[matrix] = np.tile(pool, (model.experts if apart else 1, 1, 1))

    def matrices(self, layer: int, expert: int) -> tuple[NDArray[np.uint8], ...]:
        copy, start = expert * self._apart, layer + expert
        return tuple(self._pools[m][copy, start:].ravel()[: m.size_bytes] for m in self._layers[layer])


def write_random_gguf(
    path: Path,
    *,
    hidden: int,
    ffn: int,
    experts: int,
    top_k: int,
    layers: Sequence[tuple[str, str, str]],
    dense_layers: int = 0,
) -> None:
    """`layers` names each MoE layer's gate, up and down types. They follow `dense_layers` empty ones."""
    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    writer.add_name("Random experts")
    writer.add_block_count(dense_layers + len(layers))
    writer.add_embedding_length(hidden)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(top_k)
    writer.add_expert_feed_forward_length(ffn)

    shapes = {"gate": (ffn, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
    tensors = []
    for index, types in enumerate(layers, dense_layers):
        for (role, shape), type_name in zip(shapes.items(), types, strict=True):
            quant = TYPES_BY_NAME[type_name]
            writer.add_tensor_info(
                f"blk.{index}.ffn_{role}_exps.weight",
                (experts, *shape),
                np.dtype(np.float32),  # anything but uint8 keeps `gguf` from looking up a type it may lack
                quant.size_bytes(experts * ffn * hidden),
                raw_dtype=cast(Any, quant.id),
            )
            tensors.append((type_name, shape[1]))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data in _tensor_data(tensors, experts * ffn * hidden):
        writer.write_tensor_data(data)
    writer.close()


def _tensor_data(tensors: Sequence[tuple[str, int]], weights: int) -> Iterator[NDArray[np.uint8]]:
    """Tensors of one type and width are windows into one pool, so gigabytes are as quick as the disk."""
    rng = np.random.default_rng(0)
    pools: dict[tuple[str, int], NDArray[np.uint8]] = {}
    for start, (type_name, columns) in enumerate(tensors):
        count = weights // TYPES_BY_NAME[type_name].block_weights
        if (type_name, columns) not in pools:
            pools[type_name, columns] = random_blocks(type_name, count + len(tensors), columns**-0.5, rng)
        yield pools[type_name, columns][start : start + count]
