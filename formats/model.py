"""A model's geometry: all that planning and code generation know about it."""

from dataclasses import dataclass
from typing import Literal

SLOT_ALIGNMENT = 256

Activation = Literal["swiglu", "swiglu-clamped", "swiglu-oai", "geglu", "reglu", "relu2"]


def align(size: int, alignment: int = SLOT_ALIGNMENT) -> int:
    """`size` rounded up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


@dataclass(frozen=True)
class MoeLayer:
    """One layer of routed experts. Gate and up are [ffn, hidden] and down is [hidden, ffn], row by row."""

    index: int  # as in the model file, so dense layers leave gaps
    ffn: int
    gate: str | None  # type names as GGUF spells them, such as "Q4_K"; None for a gateless expert
    up: str
    down: str
    blob_bytes: int  # one expert's gate, up and down

    @property
    def slot_bytes(self) -> int:
        return align(self.blob_bytes)


@dataclass(frozen=True)
class Model:
    name: str
    source: str  # an absolute path, hf:ORG/NAME[/FILE]@COMMIT, or a built-in name
    fingerprint: str  # of the headers, so that it costs no read of the weights
    architecture: str
    activation: Activation
    hidden: int
    experts: int  # in each MoE layer
    top_k: int
    layer_count: int  # dense layers included, draft layers not
    dense_bytes: int  # all other weights that go on a card, at their size in the file
    layers: tuple[MoeLayer, ...]  # by rising index

    @property
    def largest_slot_bytes(self) -> int:
        return max(layer.slot_bytes for layer in self.layers)
