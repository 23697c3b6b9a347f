"""Takes the memory that sequences keep from step to step, and describes it in a record for each operator."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.formats.graph import operators as op
from strata_compile.formats.graph.memory import (
    cached_head_dim,
    page_bytes,
    recent_row_floats,
    recent_rows,
    sequence_pages,
    state_bytes,
)
from strata_compile.runtime.cpu.attention import choose_tile
from strata_compile.runtime.cpu.compiler import load_attention, load_delta, load_sparse
from strata_compile.runtime.cpu.instructions import CACHE, DELTA, INDEX, RECALL
from strata_compile.runtime.cpu.workspace import Workspace


class SequenceCaches:
    """`batch` is the address of a step's rows. Each public method gives that of a record."""

    def __init__(self, graph: op.Graph, space: Workspace, batch: int, context: int, sequences: int) -> None:
        self._graph, self._space, self._batch = graph, space, batch
        self._context, self._sequences = context, sequences
        self.tables: dict[int | None, NDArray[np.int32]] = {}  # by window
        self.pages: defaultdict[int | None, list[NDArray[np.uint8]]] = defaultdict(list)  # for each operator
        self.states: list[NDArray[np.uint8]] = []  # each Delta's and Recall's, by sequence

        # A prompt's passing pages are dead once their layer has attended, so all layers share them.
        sliding = [each for each in graph.operators if isinstance(each, op.Attend) and each.window]
        passing = space.rows // PAGE_TOKENS + sequences, max(map(page_bytes, sliding), default=0)
        self._passing = space.array(passing, np.uint8).ctypes.data

    def of_attention(self, attend: op.Attend, threads: int) -> int:
        path, is_sparse = self._space.path, attend.blocks is not None
        kernel = load_sparse(path).attend if is_sparse else load_attention(path)[0]
        heads = attend.kv_heads, attend.heads // attend.kv_heads
        sight = attend.window or self._context, is_sparse, attend.block_tokens.bit_length() - 1
        tile = choose_tile(attend, threads)
        return self._space.record(CACHE, kernel, *self._paged(attend), self._passing, *heads, *sight, *tile)

    def of_index(self, index: op.Index) -> int:
        space, rotation = self._space, self._graph.rotations[index.rotation]
        norms = space.vector(index.query_norm), space.vector(index.key_norm)
        frequencies = np.array(rotation.frequencies, np.float64)
        turning = space.keep(frequencies), len(frequencies), rotation.adjacent, rotation.scale
        kernel, sizes = load_sparse(space.path).score, (index.heads, index.block_tokens)
        return space.record(INDEX, kernel, *self._paged(index), *sizes, *norms, *turning)

    def of_delta(self, delta: op.Delta, *inputs: int) -> int:
        space = self._space
        weights = space.vector(delta.rate), space.vector(delta.alpha_bias)
        taps = space.taps(delta.taps, delta.channels), delta.tap_count, delta.channels
        form = delta.key_heads, delta.value_heads, delta.head_dim, delta.tiled, delta.gating == "silu"
        ring_at = 4 * delta.value_heads * delta.head_dim**2
        rows, row_bytes = recent_rows(delta), 4 * recent_row_floats(delta)
        layout = *self._states(delta), ring_at, rows, row_bytes, ring_at + rows * row_bytes
        return space.record(
            DELTA, load_delta(space.path)[0], self._batch, *inputs, *weights, *taps, *form, *layout
        )

    def of_recall(self, recall: op.Recall, inputs: int) -> int:
        """`inputs` is a buffer for those of the convolution."""
        space = self._space
        norms = map(space.vector, (recall.query_norm, recall.key_norm, recall.value_norm))
        taps = space.taps(recall.taps, recall.channels), recall.tap_count, recall.dilation
        ring = *self._states(recall), recent_rows(recall)
        return space.record(RECALL, self._batch, inputs, *norms, *taps, *ring)

    def _paged(self, paged: op.Paged) -> tuple[int, ...]:
        """The fields that a CACHE and an INDEX share."""
        space, window = self._space, paged.window
        if window not in self.tables:
            self.tables[window] = space.array((sequence_pages(None, self._context), MOST_SEQUENCES), np.int32)
        count = self._sequences * sequence_pages(window, self._context)
        self.pages[window].append(space.array((count, page_bytes(paged)), np.uint8))
        addresses = self._batch, self.tables[window].ctypes.data, self.pages[window][-1].ctypes.data
        return *addresses, page_bytes(paged), paged.head_dim, cached_head_dim(paged)

    def _states(self, recurrent: op.Recurrent) -> tuple[int, int]:
        self.states.append(self._space.array((self._sequences, state_bytes(recurrent)), np.uint8))
        return self.states[-1].ctypes.data, state_bytes(recurrent)
