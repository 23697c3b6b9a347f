"""The graph: a flat list of operators, in running order.

A *value* is [rows, width] in float32, with a row for each token of a step. It is known by its number, and one
operator writes it. Weights keep the names, types and shapes that a GGUF gives them.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Value = int
Function = Literal["add", "multiply", "scale", "sigmoid", "silu"]

DELTA_EPSILON = 1e-6


@dataclass(frozen=True)
class Weight:
    """A matrix stays in its type. A vector is read as float32, whatever its type in the file."""

    name: str
    type: str
    shape: tuple[int, ...]  # [rows, columns] or [width]


class WeightSource(Protocol):
    """The bytes of a graph's weights."""

    def matrix(self, weight: Weight) -> NDArray[np.uint8]:
        """Its blocks, row by row, in one flat array."""

    def vector(self, weight: Weight) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Rotation:
    """Pair i of a head turns by position × frequencies[i]. Numbers beyond the pairs stay as they are."""

    frequencies: tuple[float, ...]
    adjacent: bool  # pair i is numbers 2i and 2i + 1, and not i and i + len(frequencies) as in NeoX
    scale: float = 1.0  # of the numbers that turn


@dataclass(frozen=True)
class _Operator:
    layer: int  # the embedding belongs to layer 0, and the head to the one after the last
    out: Value


@dataclass(frozen=True)
class Embed(_Operator):
    """The table's row for each token."""

    table: Weight
    kind: Literal["embed"] = "embed"


@dataclass(frozen=True)
class Norm(_Operator):
    """x / √(mean(x²) + epsilon) × weight, over each run of x that is as wide as the weight."""

    x: Value
    weight: Weight
    epsilon: float
    kind: Literal["norm"] = "norm"


@dataclass(frozen=True)
class Linear(_Operator):
    x: Value
    weight: Weight
    bias: Weight | None = None
    kind: Literal["linear"] = "linear"


@dataclass(frozen=True)
class Rope(_Operator):
    x: Value
    head_dim: int
    rotation: int  # its place in `Graph.rotations`
    kind: Literal["rope"] = "rope"


@dataclass(frozen=True)
class Attend(_Operator):
    """Appends each row's key and value to its sequence's KV cache, as float16, and attends causally."""

    query: Value
    key: Value
    value: Value
    heads: int
    kv_heads: int  # each serves a run of heads // kv_heads query heads
    head_dim: int
    scale: float  # of the scores
    window: int | None = None  # a row sees so many positions, its own included
    sinks: Weight | None = None  # for each head, one more score, which has no value and is not scaled
    gate: Value | None = None  # its sigmoid multiplies the result
    kind: Literal["attend"] = "attend"


@dataclass(frozen=True)
class Delta(_Operator):
    """Gated DeltaNet. `mixed` goes through a causal convolution and SiLU, and is then the queries, the keys
    and the values, side by side. Queries and keys are divided by √(their sum of squares + DELTA_EPSILON).

    Each value head has a state S, of [head_dim, head_dim] and at first zero. For each token,

        S ← S × exp(rate × softplus(alpha + alpha_bias))
        S ← S + sigmoid(beta) × (v − S k) kᵀ

    and the result is S q / √head_dim, through `norm` as a Norm has it, times silu(gate).
    """

    mixed: Value
    gate: Value
    alpha: Value
    beta: Value
    taps: Weight  # one vector of [mixed's width, taps], whose last tap is for the token itself
    rate: Weight
    alpha_bias: Weight
    norm: Weight
    epsilon: float
    key_heads: int
    value_heads: int
    head_dim: int
    tiled: bool  # value head h has key head h % key_heads. Otherwise each key head serves a run of them
    kind: Literal["delta"] = "delta"

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.head_dim

    @property
    def tap_count(self) -> int:
        return self.taps.shape[0] // self.channels


@dataclass(frozen=True)
class Map(_Operator):
    """Number by number. "add" and "multiply" take two values, and "scale" multiplies one by `constant`.

    The second value of "multiply" may have a width of 1.
    """

    function: Function
    inputs: tuple[Value, ...]
    constant: float = 1.0
    kind: Literal["map"] = "map"


@dataclass(frozen=True)
class Route(_Operator):
    """`ids` gets the experts with the largest logits, as int32: the largest first, of equals the lower id.

    `out` gets their softmax, which is over those alone if `normalise` is set, and else over all.
    """

    ids: Value
    logits: Value
    normalise: bool
    kind: Literal["route"] = "route"


@dataclass(frozen=True)
class Experts(_Operator):
    """The layer's routed experts, summed by their weights. The manifest says what and where they are."""

    x: Value
    ids: Value
    weights: Value
    kind: Literal["experts"] = "experts"


Operator = Embed | Norm | Linear | Rope | Attend | Delta | Map | Route | Experts


@dataclass(frozen=True)
class Graph:
    widths: tuple[int, ...]  # by value
    rotations: tuple[Rotation, ...]
    operators: tuple[Operator, ...]  # the last one writes the logits

    def __hash__(self) -> int:
        """A graph is the key of several caches, and hashing every operator would cost more than they save."""
        return hash(self.widths)

    @property
    def layer_count(self) -> int:
        return self.operators[-1].layer

    @property
    def logits(self) -> Value:
        return self.operators[-1].out

    @property
    def vocabulary(self) -> int:
        return self.widths[self.logits]


def inputs_of(operator: Operator) -> tuple[Value, ...]:
    match operator:
        case Embed():
            return ()
        case Norm() | Linear() | Rope():
            return (operator.x,)
        case Attend():
            gates = () if operator.gate is None else (operator.gate,)
            return operator.query, operator.key, operator.value, *gates
        case Delta():
            return operator.mixed, operator.gate, operator.alpha, operator.beta
        case Map():
            return operator.inputs
        case Route():
            return (operator.logits,)
        case Experts():
            return operator.x, operator.ids, operator.weights


def outputs_of(operator: Operator) -> tuple[Value, ...]:
    return (operator.out, operator.ids) if isinstance(operator, Route) else (operator.out,)


def weights_of(operator: Operator) -> tuple[Weight, ...]:
    return tuple(field for field in vars(operator).values() if isinstance(field, Weight))
