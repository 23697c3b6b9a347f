"""Describes what sequences keep from step to step, in a record for each operator."""

from math import prod

import numpy as np

from strata_compile.formats.dtypes.kv_types import KV_BITS, kv_bytes
from strata_compile.formats.graph import operators as op
from strata_compile.formats.graph.caches import (
    cached_head_dim,
    kind_of,
    page_blocks,
    page_bytes,
    recent_row_floats,
    recent_rows,
)
from strata_compile.formats.kernels.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.runtime.cpu.instructions import CACHE, COMPRESSOR, DELTA, INDEX, RECALL, RING
from strata_compile.runtime.cpu.kernels.compiler import load_attention, load_delta, load_sparse
from strata_compile.runtime.cpu.operators.attention import choose_tile, is_listed
from strata_compile.runtime.cpu.store import HostStore
from strata_compile.runtime.cpu.workspace import Workspace


class SequenceCaches:
    """`batch` is the address of a step's rows. Each public method gives that of a record."""

    def __init__(self, graph: op.ModelGraph, space: Workspace, batch: int, store: HostStore) -> None:
        self._graph, self._space, self._batch, self._store = graph, space, batch, store

        # A prompt's passing pages are dead once their layer has attended, so all layers share them.
        sliding = [each for each in graph.operators if isinstance(each, op.Attend) and each.sliding_window]
        passing = space.rows // PAGE_TOKENS + MOST_SEQUENCES, max(map(page_bytes, sliding), default=0)
        self._passing = space.array(passing, np.uint8).ctypes.data

    def of_attention(self, attend: op.Attend, threads: int) -> int:
        path, is_sparse = self._space.path, is_listed(attend)
        kv_type, padded_dim = attend.kv_type, cached_head_dim(attend)
        kernel = (
            load_sparse(path, kv_type, latent=attend.value is None).attend
            if is_sparse
            else load_attention(path, kv_type)[0]
        )
        form = (
            KV_BITS[kv_type],
            kv_bytes(kv_type, padded_dim),
            attend.head_dim if kv_type == "f16" else padded_dim,
        )
        heads = attend.kv_heads, attend.heads // attend.kv_heads
        sight = (
            attend.sliding_window or self._store.bounds.longest,
            is_sparse,
            attend.block_tokens.bit_length() - 1,
        )
        tile = choose_tile(attend, threads)
        keep = next((each for each in self._graph.operators if each.out == attend.summaries), None)
        summaries = (*self._part(keep), page_blocks(keep)) if isinstance(keep, op.Keep) else (0, 0, 0)
        return self._space.record(
            CACHE,
            kernel,
            *self._paged(attend),
            self._passing,
            *heads,
            *sight,
            attend.value is None,
            attend.turned_dim,
            *tile,
            *form,
            *summaries,
        )

    def of_index(self, index: op.Index) -> int:
        space, rotation = self._space, self._rotation(index.rotation)
        norms = space.vector(index.query_norm), space.vector(index.key_norm)
        frequencies = np.array(rotation.frequencies, np.float64)
        turning = space.keep(frequencies), len(frequencies), rotation.adjacent, rotation.scale
        kernel, sizes = load_sparse(space.path).score, (index.heads, index.block_tokens)
        return space.record(INDEX, kernel, *self._paged(index), *sizes, *norms, *turning)

    def of_compress(self, compress: op.Compress) -> int:
        space, frequencies = self._space, np.array(self._rotation(compress.rotation).frequencies, np.float64)
        form = compress.block_tokens, 1 + compress.overlaps
        weights = map(space.vector, (compress.bias, compress.norm, compress.norm_bias))
        turning = space.keep(frequencies), len(frequencies)
        return space.record(COMPRESSOR, self._batch, *self._part(compress), *form, *weights, *turning)

    def of_delta(self, delta: op.Delta, *inputs: int) -> int:
        space = self._space
        weights = space.vector(delta.rate), space.vector(delta.alpha_bias)
        taps = space.taps(delta.taps, delta.channels), delta.tap_count, delta.channels
        form = delta.key_heads, delta.value_heads, delta.head_dim, delta.tiled
        gates = delta.head_dim if delta.by_channel else 1, delta.gating == "silu"
        first = delta.floor or 0, load_delta(space.path, by_channel=delta.by_channel)[0], self._batch
        return space.record(
            DELTA, *first, *inputs, *weights, *taps, *form, *gates, *self._states(delta), 0, 0, 0
        )

    def of_scan(self, scan: op.Scan, mixed: int, gate: int, step: int) -> int:
        space = self._space
        weights = space.vector(scan.rate), space.vector(scan.step_bias)
        taps = space.taps(scan.taps, scan.channels), scan.tap_count, scan.channels
        form = scan.groups, scan.heads, scan.head_dim, False, 1, True
        own = *self._states(scan), scan.state_dim, space.vector(scan.tap_bias), space.vector(scan.skip)
        return space.record(DELTA, 0, 0, self._batch, mixed, gate, step, step, *weights, *taps, *form, *own)

    def _states(self, operator: op.Delta | op.Scan) -> tuple[int, ...]:
        ring_at, rows = 4 * prod(operator.state_shape), recent_rows(operator)
        row_bytes = 4 * recent_row_floats(operator)
        return *self._part(operator), ring_at, rows, row_bytes, ring_at + rows * row_bytes

    def of_recall(self, recall: op.Recall, inputs: int) -> int:
        """`inputs` is a buffer for those of the convolution."""
        space = self._space
        norms = map(space.vector, (recall.query_norm, recall.key_norm, recall.value_norm))
        taps = space.taps(recall.taps, recall.channels), recall.tap_count, recall.dilation
        ring = *self._part(recall), recent_rows(recall)
        return space.record(RECALL, self._batch, inputs, *norms, *taps, *ring)

    def of_draft(self, draft: op.Draft) -> int:
        return self._space.record(RING, self._batch, *self._part(draft), recent_rows(draft))

    def _rotation(self, number: int | None) -> op.Rotation:
        return op.Rotation((), adjacent=True) if number is None else self._graph.rotations[number]

    def _paged(self, paged: op.Attend | op.Index) -> tuple[int, ...]:
        """The fields that a CACHE and an INDEX share."""
        return self._batch, *self._part(paged), page_bytes(paged), paged.head_dim, cached_head_dim(paged)

    def _part(self, operator: op.Paged | op.Recurrent) -> tuple[int, int]:
        """Its table, and its offset in a block."""
        lender = operator.lender if isinstance(operator, op.Attend) else None
        offset = self._store.layout.offsets[operator.out if lender is None else lender]
        return self._store.tables[kind_of(operator)].ctypes.data, offset
