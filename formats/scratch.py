"""The working memory of a card: what the planner reserves and the runtime allocates."""

from dataclasses import astuple, dataclass

from strata_compile.formats.model import Model, align

CHUNK_TOKENS = 64
_JOB_BYTES, _EXPERT_BYTES = 32, 64  # as in templates/call.cuh


@dataclass(frozen=True)
class Scratch:
    """Each buffer's size in bytes. A *pair* is one token with one of its routed experts."""

    inner: int  # per pair, what gate and up hand to down
    rows: int  # per pair, down's float32 result
    addresses: int  # per pair, its expert's slot
    jobs: int  # the fills that route asks for
    experts: int  # per layer and expert: where it is, its scores and its counts
    counters: int  # the requests made of the CPU, and per layer what it is owed
    x: int  # this and the next three carry NumPy arguments to the card and back
    ids: int
    weights: int
    y: int

    @property
    def total_bytes(self) -> int:
        return sum(astuple(self))


def scratch_for(model: Model, chunk_tokens: int) -> Scratch:
    """The buffers for running up to `chunk_tokens` tokens at once."""
    pairs = chunk_tokens * model.top_k
    return Scratch(
        inner=align(pairs * max(layer.ffn for layer in model.layers) * 4),
        rows=align(pairs * model.hidden * 4),
        addresses=align(pairs * 8),
        jobs=align(8 + model.experts * _JOB_BYTES),
        experts=align(len(model.layers) * model.experts * _EXPERT_BYTES),
        counters=align(4 + 4 * len(model.layers)),
        x=align(chunk_tokens * model.hidden * 4),
        ids=align(pairs * 8),
        weights=align(pairs * 4),
        y=align(chunk_tokens * model.hidden * 4),
    )


def message_bytes(model: Model, tokens: int) -> int:
    """What a peer needs of a call: x, at up to four bytes an element, and the ids."""
    return align(tokens * (model.hidden + model.top_k) * 4)


def handoff_bytes(model: Model, chunk_tokens: int) -> int:
    """What a card needs besides its scratch when there are others: a message, and a flag for each expert."""
    return message_bytes(model, chunk_tokens) + align(len(model.layers) * model.experts)
