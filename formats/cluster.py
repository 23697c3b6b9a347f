"""Several machines that share a model's layers, and one host's part of that model."""

from dataclasses import dataclass, replace

from strata_compile.formats.machine import Machine
from strata_compile.formats.model import DenseParts, DenseWeights, Model

HOST_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"  # it names a folder too
_NOTHING = DenseWeights(0, 0)


@dataclass(frozen=True)
class Network:
    """Between any two hosts."""

    bandwidth_bytes_per_s: int
    latency_us: float  # one way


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

    @property
    def host(self) -> str:
        return self.hosts[self.rank]

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)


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
        graph=None,  # it runs from the embedding to the logits, under the whole model's numbers
    )


def _dense_part(whole: DenseParts, layers: range) -> DenseParts:
    first, last = layers.start == 0, layers.stop == len(whole.layers)
    return DenseParts(
        layers=whole.layers[layers.start : layers.stop],
        embedding=whole.embedding if first or (last and whole.tied) else _NOTHING,
        head=whole.head if last else _NOTHING,
        other=whole.other if first else _NOTHING,
        tied=whole.tied and last,
    )
