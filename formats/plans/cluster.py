"""Several machines that share a model's layers, and one host's part of that model."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from strata_compile.formats.graph.operators import (
    Attend,
    Compress,
    Index,
    ModelGraph,
    Operator,
    Receive,
    Rope,
    Send,
    Value,
    inputs_of,
    outputs_of,
    rotation_of,
)
from strata_compile.formats.machine import Machine
from strata_compile.formats.model import DenseParts, DenseWeights, Model

HOST_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"  # it names a folder too
Transport = Literal["gloo", "nccl"]  # of a step's values
TRANSPORTS: tuple[Transport, ...] = get_args(Transport)
_NOTHING = DenseWeights(0, 0)


@dataclass(frozen=True)
class Network:
    """Between any two hosts."""

    bandwidth_bytes_per_s: int
    latency_us: float  # one way
    transport: Transport = "gloo"


@dataclass(frozen=True)
class Cluster:
    hosts: dict[str, Machine]  # by name, in running order
    network: Network


@dataclass(frozen=True)
class Part:
    """What makes a manifest one host's. Its model is then `model_part` of these layers."""

    build: str  # the same for all the parts of one plan
    hosts: tuple[str, ...]  # by rank
    rank: int
    first_layer: int
    end_layer: int
    transport: Transport = "gloo"
    draft: str | None = None  # as the whole model has it

    @property
    def host(self) -> str:
        return self.hosts[self.rank]

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)

    @property
    def is_last(self) -> bool:
        return self.rank == len(self.hosts) - 1


def model_part(model: Model, layers: range) -> Model:
    """Some of the layers as a model of their own, numbered from 0, so that all else works as on any model."""
    if len(layers) == model.layer_count:
        return model
    dense = model.dense and _dense_part(model.dense, layers)
    if dense is None:
        dense_bytes = -(-model.dense_bytes * len(layers) // model.layer_count)
    else:
        dense_bytes = sum(
            each.file_bytes for each in (*dense.layers, dense.embedding, dense.head, dense.other)
        )
    return replace(
        model,
        name=f"{model.name} (layers {layers[0]}-{layers[-1]})",
        layer_count=len(layers),
        dense_bytes=dense_bytes,
        layers=tuple(replace(m, index=m.index - layers.start) for m in model.layers if m.index in layers),
        dense=dense,
        attention=model.attention[layers.start : layers.stop],
        graph=model.graph and graph_part(model.graph, layers),
        draft=model.draft if layers.stop == model.layer_count else None,
    )


def graph_part(graph: ModelGraph, layers: range) -> ModelGraph:
    """Values keep their numbers, so that neighbours agree on their order. Other hosts' have a width of 0."""
    end = layers.stop + (layers.stop == graph.layer_count)  # the last has the head
    own = [each for each in graph.operators if layers.start <= each.layer < end]
    rotations = sorted({number for number in map(rotation_of, own) if number is not None})
    operators: list[Operator] = [Receive(0, value) for value in passed_on(graph, layers.start)]
    for each in own:
        if isinstance(each, Rope | Index | Compress) and each.rotation is not None:
            each = replace(each, rotation=rotations.index(each.rotation))
        if isinstance(each, Attend) and each.undone is not None:
            each = replace(each, undone=rotations.index(each.undone))
        operators.append(replace(each, layer=each.layer - layers.start))
    if layers.stop < graph.layer_count:
        operators.append(Send(len(layers), graph.logits, passed_on(graph, layers.stop)))
    made = {value for each in operators for value in outputs_of(each)}
    widths = tuple(width * (value in made) for value, width in enumerate(graph.widths))
    return ModelGraph(widths, tuple(graph.rotations[n] for n in rotations), tuple(operators))


def passed_on(graph: ModelGraph, layer: int) -> tuple[Value, ...]:
    """What a host that starts at this layer receives."""
    made = {value for each in graph.operators if each.layer < layer for value in outputs_of(each)}
    read = {value for each in graph.operators if each.layer >= layer for value in inputs_of(each)}
    return tuple(sorted(made & read))


def _dense_part(whole: DenseParts, layers: range) -> DenseParts:
    first, last = layers.start == 0, layers.stop == len(whole.layers)
    return DenseParts(
        layers=whole.layers[layers.start : layers.stop],
        embedding=whole.embedding if first or (last and whole.tied) else _NOTHING,
        head=whole.head if last else _NOTHING,
        other=whole.other if first else _NOTHING,
        tied=whole.tied and last,
    )
