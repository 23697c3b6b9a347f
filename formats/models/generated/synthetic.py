"""Experts with random, valid weights, in a GGUF or in memory: for the demo, probe, tests and benchmarks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.dtypes.quant import TYPES_BY_NAME
from strata_compile.formats.errors import InputError
from strata_compile.formats.kernels.form import Form
from strata_compile.formats.kernels.slot import slot_matrices
from strata_compile.formats.model import Model, MoeLayer
from strata_compile.formats.models.activation import gguf_forms, label
from strata_compile.formats.models.generated.random_blocks import random_blocks
from strata_compile.formats.models.settings import ModelSettings
from strata_compile.formats.models.weights import Weights

Types = tuple[str | None, str, str]  # of gate, up and down

_ARCHITECTURE = "qwen3moe"
_BIAS_SIZE = 0.5


def geometry(
    hidden: int,
    ffn: int,
    top_k: int,
    layers: Sequence[Types],
    experts: int = 64,
    dense_layers: int = 0,
    form: Form | Sequence[Form] | None = None,
) -> Model:
    """A model of experts alone, with a layer for each (gate, up, down).

    `form` is that of all layers, or of each. By default it is SwiGLU, and ReLU² where the gate is None.
    """
    if form is None:
        form = [Form("silu" if gate else "relu2") for gate, _, _ in layers]
    forms = [form] * len(layers) if isinstance(form, Form) else form
    moe = []
    for index, (types, its_form) in enumerate(zip(layers, forms, strict=True), dense_layers):
        blob_bytes = sum(TYPES_BY_NAME[name].size_bytes(hidden * ffn) for name in types if name)
        moe.append(MoeLayer(index, ffn, *types, blob_bytes, its_form))
    return Model(
        name="Random experts",
        source="random",
        fingerprint="0" * 16,
        architecture=_ARCHITECTURE,
        activation=label(forms),
        hidden=hidden,
        experts=experts,
        top_k=top_k,
        layer_count=dense_layers + len(moe),
        dense_bytes=0,
        layers=tuple(moe),
    )


class RandomWeights(Weights):
    """Any model's experts without a file. They are views of one pool, so all take the memory of a few.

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

    def biases(self, layer: int) -> NDArray[np.float32]:
        return _random_biases(self.model, next(each for each in self.model.layers if each.index == layer))


def write_random_gguf(
    path: Path,
    *,
    hidden: int,
    ffn: int,
    experts: int,
    top_k: int,
    layers: Sequence[Types],
    dense_layers: int = 0,
    form: Form | Sequence[Form] | None = None,
    fused: bool = False,
    keys: Mapping[str, object] | None = None,
    dense: Mapping[str, NDArray[np.float32]] | None = None,
) -> None:
    """The model of `geometry`, after `dense_layers` empty layers. `fused` makes gate and up one tensor.

    `keys` and `dense` are further metadata and tensors, which may make it a whole model.
    """
    model = geometry(hidden, ffn, top_k, layers, experts, dense_layers, form)
    writer = _writer(path, model, keys or {})
    tensors = [tensor for layer in model.layers for tensor in _tensors(model, layer, fused)]
    tensors += [_Generated(name, "F32", values.shape, values) for name, values in (dense or {}).items()]
    for tensor in tensors:
        quant = TYPES_BY_NAME[tensor.type]
        writer.add_tensor_info(
            tensor.name,
            tensor.shape,
            np.dtype(np.float32),  # anything but uint8 keeps `gguf` from looking up a type it may lack
            quant.size_bytes(math.prod(tensor.shape)),
            raw_dtype=cast(Any, quant.id),
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data in _tensor_data(tensors):
        writer.write_tensor_data(data)
    writer.close()


class _Generated(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    values: NDArray[np.float32] | None = None  # or else random blocks


def _random_biases(model: Model, layer: MoeLayer) -> NDArray[np.float32]:
    shape = model.experts, model.bias_count(layer)
    return np.random.default_rng(layer.index).normal(0, _BIAS_SIZE, shape).astype(np.float32)


def _writer(path: Path, model: Model, more_keys: Mapping[str, object]) -> gguf.GGUFWriter:
    architecture, keys = _stating(model)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(model.name)
    writer.add_block_count(model.layer_count)
    writer.add_embedding_length(model.hidden)
    writer.add_expert_count(model.experts)
    writer.add_expert_used_count(model.top_k)
    writer.add_expert_feed_forward_length(model.layers[0].ffn)
    for key, value in {**keys, **more_keys}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return writer


def _stating(model: Model) -> tuple[str, Mapping[str, object]]:
    """An architecture and its keys that give the model's forms."""
    limits = [0.0] * model.layers[0].index + [float(layer.form.up_limit or 0) for layer in model.layers]
    candidates: list[tuple[str, Mapping[str, object]]] = [
        *((name, {}) for name in (_ARCHITECTURE, "gpt-oss", "gemma4", "smallthinker", "nemotron_h_moe")),
        *((name, {f"{name}.swiglu_clamp_exp": limits}) for name in ("deepseek4", "step35")),
        ("random", {"random.hidden_activation": "gelu"}),
    ]
    for architecture, keys in candidates:
        read = gguf_forms(ModelSettings(model.source, keys), architecture)
        if all(read(layer.index) == replace(layer.form, biased=False) for layer in model.layers):
            return architecture, keys
    raise InputError("No architecture of GGUF has these forms. Use RandomWeights.")


def _tensors(model: Model, layer: MoeLayer, fused: bool) -> list[_Generated]:
    if fused and layer.gate != layer.up:
        raise InputError(f"A fused tensor cannot hold a gate of {layer.gate} and an up of {layer.up}.")
    inner = [("gate", layer.gate, layer.ffn), ("up", layer.up, layer.ffn)]
    inner = [("gate_up", layer.up, 2 * layer.ffn)] if fused else inner
    tensors, biases = [], _random_biases(model, layer)
    for role, type_name, rows in (*inner, ("down", layer.down, model.hidden)):
        if type_name:
            stem = f"blk.{layer.index}.ffn_{role}_exps"
            columns = layer.ffn if role == "down" else model.hidden
            tensors.append(_Generated(f"{stem}.weight", type_name, (model.experts, rows, columns)))
            if layer.form.biased:
                own, biases = np.hsplit(biases, [rows])
                tensors.append(_Generated(f"{stem}.bias", "F32", own.shape, own.copy()))
    return tensors


def _tensor_data(tensors: Sequence[_Generated]) -> Iterator[NDArray[Any]]:
    """Tensors of one type and shape are views of one pool, so gigabytes are as quick as the disk."""
    rng = np.random.default_rng(0)
    pools: dict[tuple[str, tuple[int, ...]], NDArray[np.uint8]] = {}
    for start, (_, type_name, shape, values) in enumerate(tensors):
        if values is not None:
            yield values
            continue
        count = math.prod(shape) // TYPES_BY_NAME[type_name].block_weights
        if (type_name, shape) not in pools:
            pools[type_name, shape] = random_blocks(type_name, count + len(tensors), shape[-1] ** -0.5, rng)
        yield pools[type_name, shape][start : start + count]
