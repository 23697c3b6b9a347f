"""The graph: a flat list of operators, in running order.

A *value* is [rows, width] in float32, with a row for each token of a step. It is known by its number, and one
operator writes it. Weights keep the names, types and shapes that a GGUF gives them.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.dtypes.kv_types import KvType

Value = int
Function = Literal["add", "multiply", "scale", "clamp", "limit", "cap", "sigmoid", "silu", "gelu", "relu2"]

DELTA_EPSILON = 1e-6
LEAST_AGREEMENT = 1e-6
ROUTE_EPSILON = 1e-20
TURNED_DIM = 64


@dataclass(frozen=True)
class Weight:
    """A matrix stays in its type. A vector is read as float32, whatever its type in the file."""

    name: str
    type: str
    shape: tuple[int, ...]  # [rows, columns] or [width]


class MappedTable(Protocol):
    """Rows that are read from the model's files one by one. Any thread may call it."""

    def gather(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """From [n, m] numbers to [n, bytes]: the blocks of each m rows, side by side."""

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The same, and sooner for a few rows."""


class WeightSource(Protocol):
    """The bytes of a graph's weights."""

    def matrix(self, weight: Weight) -> NDArray[np.uint8]:
        """Its blocks, row by row, in one flat array."""

    def vector(self, weight: Weight) -> NDArray[np.float32]: ...

    def table(self, weight: Weight) -> "MappedTable":
        """A matrix that is too large to load."""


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
class Ngrams(_Operator):
    """For each token, one row of the table for each head, side by side. The table stays in the model's files.

    The heads take the last 2, 3 and so on tokens, in equal runs. The token i places back is multiplied by
    `multipliers[i]` in 64 bits, and the products are joined by exclusive or. A head's row is that modulo its
    size, plus its offset. All that comes before the sequence, or before an earlier `boundary`, is `boundary`.
    """

    table: Weight
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    boundary: int
    kind: Literal["ngrams"] = "ngrams"


@dataclass(frozen=True)
class Norm(_Operator):
    """x / √(mean(x²) + epsilon) × weight, over each run of x that is as wide as the weight."""

    x: Value
    weight: Weight
    epsilon: float
    kind: Literal["norm"] = "norm"


@dataclass(frozen=True)
class Linear(_Operator):
    """x and the weight's rows lie in `runs` equal runs, and each run of x goes through its own rows."""

    x: Value
    weight: Weight
    bias: Weight | None = None
    runs: int = 1
    kind: Literal["linear"] = "linear"


@dataclass(frozen=True)
class Rope(_Operator):
    x: Value
    head_dim: int
    rotation: int  # its place in `ModelGraph.rotations`
    kind: Literal["rope"] = "rope"


@dataclass(frozen=True)
class Compress(_Operator):
    """The row that ends a *block* of `block_tokens` positions gets the block's *summary*, and others zeros.

    That is a mean of the block's x, weighted number by number by the softmax of `gates` plus `bias`. It goes
    through `norm` as a Norm has it, and is turned for the block's first position. With `norm_bias`, each x
    goes through a layer norm with those two instead.

    With `overlaps`, x and `gates` have two halves. The mean is then over the block's second halves, and the
    first halves of the block before it.
    """

    x: Value
    gates: Value
    bias: Weight  # one vector of [block_tokens, x's width]
    norm: Weight
    epsilon: float
    block_tokens: int
    overlaps: bool = False
    norm_bias: Weight | None = None
    rotation: int | None = None
    kind: Literal["compress"] = "compress"

    @property
    def sliding_window(self) -> int:
        """It keeps its inputs as sliding attention keeps its keys."""
        return self.block_tokens * (1 + self.overlaps)

    @property
    def input_width(self) -> int:
        return self.norm.shape[0] * (1 + self.overlaps)


@dataclass(frozen=True)
class Keep(_Operator):
    """Caches the x of each row that ends a block, for the latent Attend that has `out` as its `summaries`."""

    x: Value
    head_dim: int
    block_tokens: int
    kv_type: KvType = "f16"
    kind: Literal["keep"] = "keep"

    @property
    def sliding_window(self) -> None:
        return None


@dataclass(frozen=True)
class Index(_Operator):
    """Chooses the *blocks*, of `block_tokens` positions each, that a row attends to.

    Each row's key is cached as float16. A whole block's key is the mean of those, through `key_norm` and
    turned for the block's first position. Its score is the sum, over the normed and turned queries, of their
    products with it that are above zero. `out` gets the numbers of the best whole blocks up to the row, as
    int32 in any order: of equals the earlier, and all of them while there is room.

    With `weights`, which multiply the heads' terms, there are no norms, and a block's key is that of its last
    row as it is: a Compress makes it.
    """

    query: Value
    key: Value
    query_norm: Weight | None
    key_norm: Weight | None
    epsilon: float
    rotation: int | None
    heads: int
    head_dim: int
    block_tokens: int
    weights: Value | None = None
    kind: Literal["index"] = "index"

    @property
    def sliding_window(self) -> None:
        """It has the pages of full attention."""
        return None

    @property
    def turned_dim(self) -> int:
        return 0


@dataclass(frozen=True)
class Attend(_Operator):
    """Appends each row's key and value to its sequence's KV cache, in `kv_type`, and attends causally.

    A row sees its own key and value as they are cached. formats/dtypes/kv_types.py has the rounding.

    *Latent* attention has no `value`: its one head's keys serve as values. Its `turned` queries and keys have
    heads of TURNED_DIM, which are cached and scored as a further part of the others.

    With `summaries`, a row also sees the summary of each whole block, or of the chosen ones.

    With a `lender`, which is for drafts, it *borrows* that Attend's cache and appends nothing: `key` and
    `value` are not read. It sees what the lender's row did, with a query that is turned one position further.
    """

    query: Value
    key: Value
    value: Value | None
    heads: int
    kv_heads: int  # each serves a run of heads // kv_heads query heads
    head_dim: int
    scale: float  # of the scores
    sliding_window: int | None = None  # a row sees so many positions, its own included
    sinks: Weight | None = None  # for each head, one more score, which has no value and is not scaled
    gate: Value | None = None  # its `gating` multiplies the result, number by number or head by head
    blocks: Value | None = None  # of an Index: a row sees just those, and what follows the last whole block
    block_tokens: int = 1
    kv_type: KvType = "f16"
    gating: Literal["sigmoid", "softplus"] = "sigmoid"
    value_epsilon: float | None = None  # with it, each value first goes through a Norm whose weights are 1
    turned: tuple[Value, Value] | None = None
    summaries: Value | None = None  # of a Keep
    query_epsilon: float | None = None  # as `value_epsilon`, for each query
    undone: int | None = None  # a rotation by which each head of the result is turned back
    lender: Value | None = None
    kind: Literal["attend"] = "attend"

    @property
    def turned_dim(self) -> int:
        return TURNED_DIM if self.turned else 0


@dataclass(frozen=True)
class Delta(_Operator):
    """Gated DeltaNet. `mixed` goes through a causal convolution and SiLU, and is then the queries, the keys
    and the values, side by side. Queries and keys are divided by √(their sum of squares + DELTA_EPSILON).

    Each value head has a state S, of [head_dim, head_dim] and at first zero. For each token,

        S ← S × exp(rate × softplus(alpha + alpha_bias))
        S ← S + sigmoid(beta) × (v − S k) kᵀ

    and the result is S q / √head_dim, through `norm` as a Norm has it, times `gating` of the gate.

    `alpha` and its bias may have a number for each channel of the keys, which then fades on its own (KDA).
    With a `floor`, the exponent is floor × sigmoid(−rate × (alpha + alpha_bias)).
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
    gating: Literal["silu", "sigmoid"] = "silu"
    floor: float | None = None
    apart: tuple[Value, Value] | None = None  # the keys and the values, where `mixed` has just the queries
    kind: Literal["delta"] = "delta"

    @property
    def by_channel(self) -> bool:
        return self.alpha_bias.shape[0] > self.value_heads

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.head_dim, self.head_dim

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.head_dim

    @property
    def tap_count(self) -> int:
        return self.taps.shape[0] // self.channels


@dataclass(frozen=True)
class Scan(_Operator):
    """Mamba2. `mixed` goes through a causal convolution with a bias and SiLU, and is then the heads' values,
    the groups' keys and the groups' queries, side by side. Each group serves a run of heads.

    Each head has a state S, of [head_dim, state_dim] and at first zero. With d = softplus(step + step_bias),

        S ← S × exp(rate × d) + d v kᵀ

    for each token. The result is (S q + skip × v) × silu(gate), through a Norm of each group's heads
    together, by their own part of `norm`.
    """

    mixed: Value
    gate: Value
    step: Value
    taps: Weight  # as in a Delta
    tap_bias: Weight
    rate: Weight
    step_bias: Weight
    skip: Weight
    norm: Weight
    epsilon: float
    groups: int
    heads: int
    head_dim: int
    state_dim: int
    kind: Literal["scan"] = "scan"

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.head_dim, self.state_dim

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.groups * self.state_dim

    @property
    def tap_count(self) -> int:
        return self.taps.shape[0] // self.channels


@dataclass(frozen=True)
class Mix(_Operator):
    """A hyper-connection's way in: one row from the residual *streams* that lie side by side in x.

    With n being x through a Norm of each stream by its own part of `norm`, and s the count of streams,

        out = the streams' mean of n × sigmoid(up · silu(down · n / s))
        shares = 2 sigmoid(inject · n / s)
    """

    x: Value
    norm: Weight
    epsilon: float
    down: Weight
    up: Weight
    inject: Weight | None = None  # one vector of [streams, x's width]
    shares: Value | None = None
    kind: Literal["mix"] = "mix"

    @property
    def rank(self) -> int:
        return self.down.shape[0]


@dataclass(frozen=True)
class Blend(_Operator):
    """The way into a hyper-connection whose s streams also mix. Without a `matrix` it is their mean.

    The logits are matrix · (x through one Norm whose weights are 1), times their run's scale, plus `bias`.
    Their runs are a and, for `shares`, b and the s × s of c.

        out = the streams' sum, each times sigmoid(a) + floor
        shares = 2 sigmoid(b), and then the softmax of each row of c, plus floor, through Sinkhorn's steps

    A step divides each column, or each row, by its sum plus floor. Columns are first and last, and have so
    many `rounds`.
    """

    x: Value
    matrix: Weight | None = None  # one vector of [logits, x's width]
    bias: Weight | None = None
    scales: Weight | None = None
    epsilon: float = 0
    floor: float = 0
    rounds: int = 1
    shares: Value | None = None
    kind: Literal["blend"] = "blend"


@dataclass(frozen=True)
class Spread(_Operator):
    """A hyper-connection's way out: adds y to each of the streams, times its share. Without those two, each
    stream starts as y. With a Blend's shares, stream j first becomes the sum of each stream i times c[i, j].
    """

    y: Value
    streams: Value | None = None
    shares: Value | None = None
    kind: Literal["spread"] = "spread"


@dataclass(frozen=True)
class Recall(_Operator):
    """Adds `value` to each of the streams in x, as far as the stream agrees with its part of `key`.

    The agreement a is the product of the two, each through its norm as in a Mix, over √(a stream's width).
    With g = value × sigmoid(sign(a) √max(|a|, LEAST_AGREEMENT)), the stream gains g, and the SiLU of a causal
    convolution of g through `value_norm`. Its taps are `dilation` positions apart.
    """

    x: Value
    key: Value
    value: Value
    query_norm: Weight
    key_norm: Weight
    value_norm: Weight
    taps: Weight  # as in a Delta
    dilation: int
    epsilon: float
    kind: Literal["recall"] = "recall"

    @property
    def channels(self) -> int:
        return self.value_norm.shape[0]

    @property
    def tap_count(self) -> int:
        return self.taps.shape[0] // self.channels


@dataclass(frozen=True)
class Map(_Operator):
    """Number by number. "add" and "multiply" take two values, and the second of "multiply" may have a
    width of 1. "scale" multiplies by `constant`, and by the one number of `factor`. "clamp" keeps within
    ±`constant`, and "cap" does so softly, as `constant` × tanh(x / `constant`). "limit" keeps below it.
    "gelu" is the form with tanh.
    """

    function: Function
    inputs: tuple[Value, ...]
    constant: float = 1.0
    factor: Weight | None = None
    kind: Literal["map"] = "map"


@dataclass(frozen=True)
class Route(_Operator):
    """`ids` gets the experts with the largest logits, as int32: the largest first, of equals the lower id.

    `out` gets their softmax, which is over those alone if `normalise` is set, and else over all.

    With `sigmoid`, the choice goes by the logits' sigmoids plus `bias`, and `out` gets the sigmoids alone:
    over their sum plus ROUTE_EPSILON if `normalise` is set. `root_softplus` puts √softplus in their place.
    With a `table` too nothing is chosen: the ids are the table's row for the token.

    The experts lie in `groups` equal runs, and are chosen from the `kept_groups` with the best expert, or
    with `sigmoid` those whose two best add up to the most.

    Last, each weight is multiplied by its expert's number in `factors`.
    """

    ids: Value
    logits: Value
    normalise: bool
    sigmoid: bool = False
    bias: Weight | None = None
    groups: int = 1
    kept_groups: int = 1
    factors: Weight | None = None
    root_softplus: bool = False
    table: Weight | None = None  # one vector of [vocabulary, top_k]
    kind: Literal["route"] = "route"


@dataclass(frozen=True)
class RoutedExperts(_Operator):
    """The layer's routed experts, summed by their weights. The manifest says what and where they are."""

    x: Value
    ids: Value
    weights: Value
    kind: Literal["experts"] = "experts"


@dataclass(frozen=True)
class Draft(_Operator):
    """Leads into a draft layer: `out` is the x of the position before, and zero at the first.

    A drafted row has no x before it, and takes the `result` of the draft before it instead. That and the
    draft's `logits` are written by later operators. Where the layer borrows its caches, every draft has the
    position of the last accepted row.
    """

    x: Value
    result: Value
    logits: Value
    kind: Literal["draft"] = "draft"


@dataclass(frozen=True)
class Pair(_Operator):
    """`embedded` and one stream of `hidden`, each as a Norm gives it, side by side."""

    embedded: Value
    hidden: Value
    embedded_norm: Weight
    hidden_norm: Weight  # with a part for each stream
    epsilon: float
    stream: int = 0
    kind: Literal["pair"] = "pair"


@dataclass(frozen=True)
class Centre(_Operator):
    """x less its mean. With a Norm after it, that is a layer norm."""

    x: Value
    kind: Literal["centre"] = "centre"


@dataclass(frozen=True)
class Join(_Operator):
    """Values of one width, side by side."""

    parts: tuple[Value, ...]
    kind: Literal["join"] = "join"


@dataclass(frozen=True)
class Receive(_Operator):
    """In a later host's part of a graph, a value that the host before it sends. These come first."""

    kind: Literal["receive"] = "receive"


@dataclass(frozen=True)
class Send(_Operator):
    """In place of the head, where that is on a later host. `out` stands for the logits, and is never made."""

    values: tuple[Value, ...]
    kind: Literal["send"] = "send"


Operator = (
    Embed
    | Ngrams
    | Norm
    | Linear
    | Rope
    | Compress
    | Keep
    | Index
    | Attend
    | Delta
    | Scan
    | Mix
    | Blend
    | Spread
    | Recall
    | Map
    | Route
    | RoutedExperts
    | Draft
    | Pair
    | Centre
    | Join
    | Receive
    | Send
)
Paged = Attend | Index | Compress | Keep  # these keep something for each token of a sequence,
Recurrent = Delta | Scan | Recall | Draft  # and these a state of one size


@dataclass(frozen=True)
class ModelGraph:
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
        case Embed() | Ngrams() | Receive():
            return ()
        case Norm() | Linear() | Rope() | Mix() | Blend() | Keep() | Draft() | Centre():
            return (operator.x,)
        case Attend() if operator.lender is not None:
            return (operator.query,)
        case Attend():
            others = *(operator.turned or ()), operator.gate, operator.summaries, operator.blocks
            return _given(operator.query, operator.key, operator.value, *others)
        case Compress():
            return operator.x, operator.gates
        case Index():
            return _given(operator.query, operator.key, operator.weights)
        case Spread():
            return _given(operator.y, operator.streams, operator.shares)
        case Recall():
            return operator.x, operator.key, operator.value
        case Delta():
            return operator.mixed, operator.gate, operator.alpha, operator.beta, *(operator.apart or ())
        case Scan():
            return operator.mixed, operator.gate, operator.step
        case Map():
            return operator.inputs
        case Route():
            return (operator.logits,)
        case RoutedExperts():
            return operator.x, operator.ids, operator.weights
        case Pair():
            return operator.embedded, operator.hidden
        case Join():
            return operator.parts
        case Send():
            return operator.values


def outputs_of(operator: Operator) -> tuple[Value, ...]:
    match operator:
        case Route():
            return operator.out, operator.ids
        case Mix() | Blend():
            return _given(operator.out, operator.shares)
        case _:
            return (operator.out,)


def borrows(operator: object) -> bool:
    return isinstance(operator, Attend) and operator.lender is not None


def rotation_of(operator: Operator) -> int | None:
    if isinstance(operator, Attend):
        return operator.undone
    return operator.rotation if isinstance(operator, Rope | Index | Compress) else None


def weights_of(operator: Operator) -> tuple[Weight, ...]:
    return tuple(field for field in vars(operator).values() if isinstance(field, Weight))


def _given(*values: Value | None) -> tuple[Value, ...]:
    return tuple(value for value in values if value is not None)
