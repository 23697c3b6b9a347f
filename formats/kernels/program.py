"""The program: the kernels of a whole model for one architecture, and the launches that make a step.

It holds no address and no context length. The runtime binds those, and cuts it into stages between layers.
"""

from dataclasses import dataclass
from typing import Literal

# One row; up to WINDOW_TOKENS rows, each with the bits that it would have alone; and a prompt.
Regime = Literal["one", "window", "prompt"]

# Every argument is 8 bytes, and a kernel takes them as one struct, in this order. The number is
#   values, head   an offset in that pool of formats/graph/memory.py
#   weight         a place among `all_weights` of the graph
#   cache          an operator's output: it stands for the offset of that operator's part in a block
#   scores         nothing: it is the offset of the room for an Index's scores in a page
#   pages          a sliding window's length, or 0 for full attention: its table of addresses
#   states         nothing: it is the table of the states' addresses
#   rows           nothing: it is the count of rows, or in the head of outputs
#   history_tokens nothing: it is the distance from one sequence's history to the next
# and for the rest an offset in that buffer. The last seven lie in host memory: each row's n-gram rows; for
# each output, over a vocabulary padded to 32 tokens, a bit for those that its repetition penalty applies to,
# a bit for those that may be drawn, a float32 to add to each score, and then the int32 that is sampled; and
# the histories, with a match for each row and searching block (formats/kernels/matches.py).
Space = Literal[
    "null", "rows", "values", "head", "weight", "cache", "scores", "pages", "states", "history_tokens",
    "batch", "tickets", "partials", "sampling", "ngrams", "seen", "allowed", "bias", "chosen",
    "histories", "matches",
]  # fmt: skip
Argument = tuple[Space, int]

# The arguments of `Program.lay_out`, which the runtime gives for each matrix.
LAY_OUT_FIELDS = (
    "const unsigned char* source", "uint4* target",
    "size_t rows", "size_t row_blocks", "size_t block_bytes", "size_t lead_bytes", "size_t chunks",
)  # fmt: skip


@dataclass(frozen=True)
class Extent:
    """One side of a grid: enough blocks for `times` × the quantity, at `per` a block."""

    times: int = 1
    quantity: Literal["one", "rows", "segments", "longest segment"] = "one"
    per: int = 1


@dataclass(frozen=True)
class DenseKernel:
    """Each is a module of its own."""

    name: str
    grid: tuple[Extent, Extent, Extent]
    threads: int
    shared_bytes: int  # dynamic
    source: str
    cubin: bytes


@dataclass(frozen=True)
class Launch:
    layer: int
    kernel: str
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class ExpertsCall:
    """The runtime lowers it further, by where the layer's experts are. All are offsets in the body's pool."""

    layer: int
    x: int
    ids: int
    weights: int
    y: int
    addend: int | None
    workspace: int
    beside: int = 0  # so many launches just before it make only the addend, and may run beside it


@dataclass(frozen=True)
class Drafting:
    """One draft for each sequence: an acceptance, the layer, its head, and the likeliest token."""

    first_accept: Launch  # after a step
    later_accept: Launch  # after a draft
    layers: dict[Regime, tuple[Launch | ExpertsCall, ...]]  # never as a prompt
    heads: dict[Regime, tuple[Launch, ...]]
    greedy: tuple[Launch, ...]


@dataclass(frozen=True)
class Program:
    kernels: tuple[DenseKernel, ...]
    bodies: dict[Regime, tuple[Launch | ExpertsCall, ...]]
    heads: dict[Regime, tuple[Launch, ...]]  # from the body's output rows to logits; never as a prompt
    greedy: tuple[Launch, ...]  # from logits to tokens, where each output's is that of its largest logit
    sampled: tuple[Launch, ...]
    match: Launch  # after either, where every row is an output: each sequence's drafts by look-up
    lay_out: str  # the kernel that turns a matrix as the file has it into panels
    drafting: Drafting | None = None  # with it, a body goes only as far as the draft layer's cache
