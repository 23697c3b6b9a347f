"""What each step of a graph does for one row, whatever the card.

A step is priced by what it holds: its weights, the caches and states of its operators, and the values that it
reads and writes. So a new operator has a price without being named here. Those that are named do part of
their work one piece after another, which a wider card does not shorten.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.dtypes.quant import TYPES_BY_NAME
from strata_compile.formats.graph.caches import cached_head_dim, head_parts, page_bytes
from strata_compile.formats.graph.draft import draft_of, drafts_in_place
from strata_compile.formats.graph.fusion import (
    Chain,
    Connection,
    Lookup,
    Mixture,
    RouterStep,
    Step,
    fuse,
    reads,
    writes,
)
from strata_compile.formats.graph.memory import attention_slices, gathers
from strata_compile.formats.graph.operators import (
    Attend,
    Index,
    ModelGraph,
    Ngrams,
    Norm,
    Paged,
    Recurrent,
    Scan,
    Weight,
)
from strata_compile.formats.graph.weights import weight_bytes
from strata_compile.formats.kernels.batch import PAGE_TOKENS
from strata_compile.formats.model import Model, MoeLayer
from strata_compile.planner.arrays import Floats, Ints

_CODE_BOOK_EFFORT = 2  # IQ types look their weights up, which takes about twice as long on an H200
# A prompt's rows are split into two terms for bfloat16 tensor cores, and so are weights of another type.
_FLOAT_PASSES = {"BF16": 2, "F16": 4, "F32": 4}
_ONE_SCALE_EFFORT = 0.75  # a small block has one scale to apply, and a K-quant's has several
_GATHERING_EFFORT = 4  # each row of a prompt gathers its own blocks, and shares no tile with its neighbours
_STATE_OPS = 40  # for each number of a recurrent state, and row of a prompt
_FURTHER_NORM = 1 / 3  # of a launch: each is a sum over a whole row, which waits for the one before
_GATHERED_TOKENS = 16  # that a block asks for at once
_SELECTING_ROUNDS = 4  # one block finds an index's best scores, digit by digit


@dataclass(frozen=True, eq=False)
class Looks:
    """The passes that steps make over what is cached of earlier tokens. Arrays are [passes]."""

    step: Ints
    reach: Floats  # the most tokens
    cached_bytes: Floats  # of each
    ops: Floats
    prompt_ops: Floats
    round_tokens: Floats  # that its blocks gather before they ask for the next. Infinite if they stream
    selects_above: Floats  # tokens, up to which an index takes all

    def rounds(self, context: int) -> Floats:
        """How often a row waits for memory, one time after the other."""
        gathering = np.ceil(np.minimum(self.reach, context) / self.round_tokens)
        return np.asarray(gathering + _SELECTING_ROUNDS * (context > self.selects_above))


@dataclass(frozen=True, eq=False)
class Work:
    """Arrays are [steps]. The routed experts are not among them."""

    layer: Ints  # the head counts as the last layer's
    in_head: NDArray[np.bool_]  # which a prompt runs for its last row only
    drafting: NDArray[np.bool_]  # the MTP layer's, which run only to draft. Its others keep its cache
    in_draft: NDArray[np.bool_]
    launches: Floats
    weight_bytes: Floats  # with the recurrent state, which is read and written
    decoded: Floats  # weights, those of a code book counted more than once
    matrix_ops: Floats
    float_ops: Floats
    value_bytes: Floats
    walkers: Floats  # blocks that each take a prompt's rows one by one through a state
    walked: Floats  # the numbers of one's state
    looks: Looks

    def by_step(self, of_looks: Floats) -> Floats:
        return np.asarray(np.bincount(self.looks.step, of_looks, len(self.layer)), float)


@dataclass(frozen=True, eq=False)
class ExpertWork:
    """Of one expert, as in `Work`. Arrays are [MoE layers]."""

    weight_bytes: Floats
    decoded: Floats
    matrix_ops: Floats
    float_ops: Floats
    value_bytes: Floats


@lru_cache(maxsize=16)
def expert_work(model: Model) -> ExpertWork:
    hidden = model.hidden

    def figures(layer: MoeLayer) -> tuple[float, ...]:
        matrices = [(name, layer.ffn * hidden) for name in (layer.gate, layer.up, layer.down) if name]
        return layer.blob_bytes, *_products(matrices), 8 * (layer.ffn + hidden)

    return ExpertWork(*np.array([figures(layer) for layer in model.layers], float).T)


@lru_cache(maxsize=4)
def work_of(graph: ModelGraph) -> Work:
    steps = [(step, list(_parts(step))) for step in fuse(graph) if not isinstance(step, Mixture)]
    layer = np.array([step.layer for step, _ in steps])
    passes = [(place, *look) for place, (_, parts) in enumerate(steps) for look in _looks(graph, parts)]
    places, *figures = np.array(passes, float).reshape(-1, len(fields(Looks))).T
    looks = Looks(places.astype(np.int64), *figures)

    draft = draft_of(graph)
    first = (
        min(n for step, _ in steps if step.layer == draft.layer for n in writes(step)) if draft else math.inf
    )
    in_draft = np.array([max(writes(step)) >= first for step, _ in steps])  # its values are numbered last
    drafting = in_draft & (np.arange(len(steps)) >= looks.step[in_draft[looks.step]].max(initial=0))
    drafting = in_draft if drafts_in_place(graph) else drafting
    launches, read_bytes, *columns = np.array([_figures(graph, *each) for each in steps], float).T
    decoded, matrix_ops, float_ops, value_bytes, walkers, walked = columns
    return Work(
        layer.clip(max=graph.layer_count - 1), layer == graph.layer_count, drafting, in_draft,
        launches, read_bytes, decoded, matrix_ops, float_ops, value_bytes, walkers, walked, looks,
    )  # fmt: skip


def _figures(graph: ModelGraph, step: Step, parts: list[object]) -> tuple[float, ...]:
    """The fields of `Work`, from `launches` to `walked`."""
    # Of a table, a row reads only its own.
    weights = (
        [] if isinstance(step, Lookup | Ngrams) else [each for each in parts if isinstance(each, Weight)]
    )
    matrices = [(each.type, math.prod(each.shape)) for each in weights if len(each.shape) > 1]
    decoded, matrix_ops, float_ops = _products(matrices)
    state = math.prod(getattr(step, "state_shape", (0,)))
    return (
        _launches(step, parts),
        sum(map(weight_bytes, weights)) + 8 * state,
        decoded,
        matrix_ops,
        float_ops + _STATE_OPS * state,
        4 * sum(graph.widths[value] for value in (*reads(step), *writes(step))),
        *((step.heads, state / step.heads) if isinstance(step, Scan) else (0, 0)),
    )


def _products(matrices: Iterable[tuple[str, int]]) -> tuple[float, float, float]:
    """`decoded`, `matrix_ops` and `float_ops`, from each matrix's type and number of weights."""
    decoded = matrix_ops = float_ops = 0.0
    for name, count in matrices:
        decoded += count * (_CODE_BOOK_EFFORT if name.startswith("IQ") else 1)
        if name in _FLOAT_PASSES:
            float_ops += 2 * count * _FLOAT_PASSES[name]
        else:
            is_small = name in TYPES_BY_NAME and TYPES_BY_NAME[name].block_weights < 256
            matrix_ops += 2 * count * (_ONE_SCALE_EFFORT if is_small else 1)
    return decoded, matrix_ops, float_ops


def _launches(step: Step, parts: list[object]) -> float:
    """A pass over a cache is divided among blocks, and a second kernel joins them. A chain of sums takes as
    long as one more kernel: a recurrence has one, and so has the choice of experts."""
    if isinstance(step, Chain):
        return 1 + _FURTHER_NORM * max(sum(isinstance(link, Norm) for link in step.links) - 1, 0)
    if isinstance(step, Scan) or any(isinstance(each, Attend) and gathers(each) for each in parts):
        return 3
    return 2 if any(isinstance(each, Connection | RouterStep | Paged | Recurrent) for each in parts) else 1


def _looks(graph: ModelGraph, parts: list[object]) -> Iterator[tuple[float, ...]]:
    """The fields of `Looks` from `reach` on, for each of a step's caches. Its attention reads all of them."""
    attend = next((each for each in parts if isinstance(each, Attend)), None)
    for paged in (each for each in parts if isinstance(each, Paged)):
        reach, cached_bytes, ops = paged.sliding_window or math.inf, page_bytes(paged) / PAGE_TOKENS, 0.0
        kept = 1 if paged is attend else 1 / paged.block_tokens  # for each token
        effort, round_tokens, selects_above = 1, math.inf, math.inf
        if isinstance(paged, Index):
            selects_above = graph.widths[paged.out] * paged.block_tokens
            cached_bytes, ops = (
                2 * cached_head_dim(paged) * kept,
                2 * paged.heads * cached_head_dim(paged) * kept,
            )
        elif attend:
            ops = 4 * attend.heads * cached_head_dim(attend) * kept
            effort = head_parts(attend)  # the warps that share a wide head each work out all of its scores
            if gathers(attend):
                round_tokens = attention_slices(attend) * _GATHERED_TOKENS / kept
            if attend.blocks is not None and paged.sliding_window is None:
                reach, effort = graph.widths[attend.blocks] * paged.block_tokens, _GATHERING_EFFORT
        yield reach, cached_bytes, ops, ops * effort, round_tokens, selects_above


def _parts(whole: object) -> Iterator[object]:
    """It, and every operator and weight within it."""
    if is_dataclass(whole):
        yield whole
        if not isinstance(whole, Weight):
            for field in fields(whole):
                yield from _parts(getattr(whole, field.name))
    elif isinstance(whole, tuple) and whole and is_dataclass(whole[0]):
        for each in whole:
            yield from _parts(each)
