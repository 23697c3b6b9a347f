"""A model's geometry: all that planning and code generation know about it."""

from dataclasses import dataclass, replace
from typing import Literal

from strata_compile.formats.graph.draft import without_draft
from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.kernels.form import Form

SLOT_ALIGNMENT = 256
_SWIGLU = Form()

# A label for people. "other" means that no `Form` is known to describe the experts: they can only be planned.
Activation = Literal["swiglu", "swiglu-clamped", "swiglu-oai", "geglu", "reglu", "relu2", "other"]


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
    form: Form = _SWIGLU

    @property
    def slot_bytes(self) -> int:
        return align(self.blob_bytes)


@dataclass(frozen=True)
class DenseWeights:
    """Some weights that are not routed experts."""

    file_bytes: int
    parameters: int
    saved_bytes: int = 0  # by the matrices that are packed, against 16 bits a weight


@dataclass(frozen=True)
class DenseParts:
    """Where in a model its dense weights lie."""

    layers: tuple[DenseWeights, ...]  # one for each of the model's layers, MoE or not
    embedding: DenseWeights  # the table of input tokens
    head: DenseWeights  # the final norm, and the output matrix unless it is tied
    other: DenseWeights  # what else lies outside the layers, such as a vision tower
    tied: bool  # the embedding is the output matrix too


@dataclass(frozen=True)
class Attention:
    """What one layer remembers of a sequence, counted in numbers. All zero where it remembers nothing."""

    token_values: int = 0  # cached for each token: keys and values, or MLA's latent
    window_tokens: int | None = None  # only so many of the latest tokens are kept
    state_values: int = 0  # a recurrent layer's state, whatever the length


@dataclass(frozen=True)
class Sample:
    """A few of one tensor's bytes, which tell apart models whose headers are the same."""

    tensor: str
    digest: str


@dataclass(frozen=True)
class Model:
    name: str
    source: str  # an absolute path, hf:ORG/NAME[/FILE]@COMMIT, or a built-in name
    fingerprint: str  # of the headers
    architecture: str
    activation: Activation
    hidden: int
    experts: int  # in each MoE layer
    top_k: int
    layer_count: int  # dense layers included, and of draft layers only the one that `draft` names
    dense_bytes: int  # all other weights that go on a card, at their size in the file
    layers: tuple[MoeLayer, ...]  # by rising index
    dense: DenseParts | None = None  # None where only `dense_bytes` is known
    attention: tuple[Attention, ...] = ()  # one for each of the `layer_count` layers; empty where unknown
    trained_context: int | None = None  # in tokens
    packed_types: tuple[str, ...] = ()  # of the dense matrices that stay quantised on a card
    samples: tuple[Sample, ...] = ()
    graph: ModelGraph | None = None  # of the whole model; without one, only its experts are compiled
    no_graph_reason: str | None = None  # a clause; None also where nobody has looked for a graph
    draft: str | None = None  # the source of the last layer, if that is one that drafts. It may be `source`

    def __hash__(self) -> int:
        """A model is the key of the planner's caches, and hashing every layer would outweigh their gain."""
        return hash((self.source, self.layer_count, self.layers[:1], self.dense_bytes))

    def bias_count(self, layer: MoeLayer) -> int:
        """Of one expert: gate's if it has one, then up's, then down's."""
        return (layer.ffn * (2 if layer.gate else 1) + self.hidden) * layer.form.biased

    @property
    def largest_slot_bytes(self) -> int:
        return max(layer.slot_bytes for layer in self.layers)

    @property
    def drafts_with_experts(self) -> bool:
        """Whether the last of `layers` is the draft layer's."""
        return self.draft is not None and any(each.index == self.layer_count - 1 for each in self.layers[-1:])

    @property
    def trunk(self) -> "Model":
        """Without the draft layer, which profiles, transformers and other engines do not know."""
        if self.draft is None:
            return self
        return replace(
            self,
            layer_count=self.layer_count - 1,
            layers=tuple(each for each in self.layers if each.index < self.layer_count - 1),
            dense=self.dense and replace(self.dense, layers=self.dense.layers[:-1]),
            attention=self.attention[:-1],
            graph=self.graph and without_draft(self.graph),
            draft=None,
        )
