"""The usual quantisations, each a *mix* of types, as llama-quantize gives them with an imatrix."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from strata_compile.formats.dtypes.quant import TYPES_BY_NAME
from strata_compile.formats.graph.operators import ModelGraph, Operator, Weight
from strata_compile.formats.graph.weights import all_weights
from strata_compile.formats.model import Model, MoeLayer

# For rows that are not whole blocks of 256. IQ4_NL where not listed.
_FALLBACKS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "Q3_K": "Q4_0", "Q2_K": "Q4_0"}
_LAYERS_TENSOR = re.compile(r"blk\.(\d+)\.(.*)\.weight")
_NEVER_QUANTISED = re.compile(r"ffn_gate_inp|hc_|indexer[._]")
_FEW_EXPERTS = 8  # so few leave room for finer attention


@dataclass(frozen=True)
class QuantMix:
    """A type for each kind of matrix. None is the usual one."""

    usual: str
    head: str = "Q6_K"
    values: str | None = None  # attention's
    output: str | None = None  # likewise
    queries: str | None = None  # and keys
    down: str | None = None
    embedding: str | None = None
    finer: str | None = None  # for values and down, in half of the layers
    first_downs: tuple[str, int] | None = None  # for down, in the first nth of the layers
    experts: str | None = None


MIXES = {
    "Q8_0": QuantMix("Q8_0", head="Q8_0"),
    "Q6_K": QuantMix("Q6_K"),
    "Q5_K_M": QuantMix("Q5_K", finer="Q6_K"),
    "Q4_K_M": QuantMix("Q4_K", finer="Q6_K"),
    "IQ4_XS": QuantMix("IQ4_XS", values="Q5_K"),
    "Q3_K_M": QuantMix("Q3_K", values="Q4_K", output="Q4_K", down="Q4_K", first_downs=("Q5_K", 16)),
    "IQ3_XXS": QuantMix("IQ3_XXS", "Q5_K", values="Q4_K", output="IQ3_S", queries="IQ2_S", embedding="IQ3_S"),
    "Q2_K": QuantMix("Q2_K", values="Q4_K", output="Q3_K", down="Q3_K"),
    "IQ2_XXS": QuantMix("IQ2_XXS", "Q5_K", values="Q4_K", embedding="Q2_K", first_downs=("Q2_K", 8)),
}
NATIVE_MIXES = {
    "MXFP4": QuantMix("Q8_0", head="Q8_0", experts="MXFP4")
}  # of models that were trained in them


def fitting_type(name: str, columns: int) -> str:
    """That type, or what stands in for it where a row is not whole blocks of it."""
    candidates = name, _FALLBACKS.get(name, "IQ4_NL")
    return next((each for each in candidates if columns % TYPES_BY_NAME[each].block_weights == 0), "F16")


def mixed_layers(model: Model, mix: QuantMix) -> tuple[MoeLayer, ...]:
    def mixed(layer: MoeLayer) -> MoeLayer:
        up = fitting_type(mix.experts or mix.usual, model.hidden)
        down = fitting_type(mix.experts or _down_type(mix, layer.index, model.layer_count), layer.ffn)
        gate = layer.gate and up
        blob_bytes = sum(
            TYPES_BY_NAME[name].size_bytes(model.hidden * layer.ffn) for name in (gate, up, down) if name
        )
        return replace(layer, gate=gate, up=up, down=down, blob_bytes=blob_bytes)

    return tuple(map(mixed, model.layers))


def mixed_graph(graph: ModelGraph, mix: QuantMix, experts: int) -> ModelGraph:
    """Vectors, routers and n-gram tables keep their types."""
    is_tied = not any(weight.name == "output.weight" for weight in all_weights(graph.operators))

    def mixed(weight: Weight) -> Weight:
        if (
            len(weight.shape) < 2
            or weight.name.startswith("per_layer")
            or _NEVER_QUANTISED.search(weight.name)
        ):
            return weight
        if match := _LAYERS_TENSOR.fullmatch(weight.name):
            name = _layers_type(mix, match[2], int(match[1]), graph.layer_count, experts)
        elif weight.name == "token_embd.weight" and not is_tied:
            name = mix.embedding or mix.usual
        else:
            name = mix.head if weight.shape[1] % TYPES_BY_NAME[mix.head].block_weights == 0 else "Q8_0"
        return replace(weight, type=fitting_type(name, weight.shape[1]))

    return replace(graph, operators=tuple(_with_weights(each, mixed) for each in graph.operators))


def _with_weights(operator: Operator, changed: Callable[[Weight], Weight]) -> Operator:
    fields: dict[str, Any] = {
        key: changed(each) for key, each in vars(operator).items() if isinstance(each, Weight)
    }
    return replace(operator, **fields) if fields else operator


def _layers_type(mix: QuantMix, kind: str, layer: int, layers: int, experts: int) -> str:
    if experts == _FEW_EXPERTS and kind in ("attn_k", "attn_v"):
        return "Q8_0"
    if kind == "attn_output":
        is_coarse = mix.usual not in ("Q8_0", "Q6_K")
        return "Q5_K" if experts == _FEW_EXPERTS and is_coarse else mix.output or mix.usual
    if kind in ("attn_v", "attn_qkv"):
        return _finer_type(mix, layer, layers) or mix.values or mix.usual
    if kind.startswith("ffn_down"):
        return _down_type(mix, layer, layers)
    return (mix.queries if kind in ("attn_q", "attn_k") else None) or mix.usual


def _down_type(mix: QuantMix, layer: int, layers: int) -> str:
    if mix.first_downs and layer < layers // mix.first_downs[1]:
        return mix.first_downs[0]
    return _finer_type(mix, layer, layers) or mix.down or mix.usual


def _finer_type(mix: QuantMix, layer: int, layers: int) -> str | None:
    """In the first and the last eighth, and in every third layer between."""
    is_between = layers // 8 <= layer < 7 * layers // 8
    return None if is_between and (layer - layers // 8) % 3 != 2 else mix.finer
