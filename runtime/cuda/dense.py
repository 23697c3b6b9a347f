"""Launches the kernels of one token's dense part, as in templates/dense.cuh, attention.cuh and packed.cuh."""

import ctypes
from ctypes import c_float, c_int32, c_uint64
from dataclasses import dataclass, replace

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.launch import (
    PACKED_BATCH_WEIGHTS,
    PROJECTED_ROWS,
    SLICES,
    WIDEST_HEAD,
    Kernel,
    LaunchTable,
    PackedKernels,
)
from strata_compile.formats.model import align
from strata_compile.formats.slot import TILE_ROWS
from strata_compile.runtime.cuda.lane import Lane

HEAD_SLICES_FLOATS = SLICES * (WIDEST_HEAD + 4)
_WARP = 32


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Embedding(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "token_and_position table carried"),
        ("scale", c_float),
        ("bfloat", c_int32),
    )


class Linear(ctypes.Structure):
    _fields_ = (*_fields(c_uint64, "weights bias"), ("rows", c_int32))


class Projection(ctypes.Structure):
    _fields_ = (
        ("linears", Linear * 3),
        *_fields(c_uint64, "x x_addend norm normed y y_addend"),
        ("columns", c_int32),
        *_fields(c_float, "scale epsilon"),
        ("bfloat", c_int32),
    )


class Unpacking(ctypes.Structure):
    _fields_ = (*_fields(c_uint64, "weights y"), *_fields(c_int32, "rows columns bfloat"))


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "qkv carried query_norm key_norm sinks frequencies keys values slices y"),
        *_fields(c_int32, "heads kv_heads width places"),
        *_fields(c_float, "scale rotary_scale epsilon"),
        ("bfloat", c_int32),
    )


class Choice(ctypes.Structure):
    _fields_ = (*_fields(c_uint64, "logits ids weights"), ("scale", c_float), ("among_all", c_int32))


@dataclass(frozen=True)
class DenseKernels:
    lane: Lane
    launches: LaunchTable

    def embed(self, embedding: Embedding) -> None:
        self.lane.launch(self.launches.embed, embedding)

    def project(self, projection: Projection, type_name: str | None = None, *, first: bool = False) -> None:
        """Matrices are packed in that type, or else 16-bit. The `first` kernel follows work that is not the
        artifact's own, and does not start early."""
        rows, columns = sum(linear.rows for linear in projection.linears), projection.columns
        if type_name is None:
            kernel, shares, blocks = self.launches.project, columns // 8, -(-rows // PROJECTED_ROWS)
        else:
            kernel = replace(self._packed(type_name).project, shared_bytes=columns * 3 // 2)
            batch_weights = max(CODINGS[type_name].block_weights, PACKED_BATCH_WEIGHTS)
            shares, blocks = TILE_ROWS * -(-columns // batch_weights), rows // TILE_ROWS
        passes = -(-shares // kernel.threads)
        sized = replace(kernel, blocks=blocks, threads=align(-(-shares // passes), _WARP))
        self.lane.launch(sized, projection, early=self.launches.dependent_launch and not first)

    def unpack(self, unpacking: Unpacking, type_name: str) -> None:
        kernel, weights = self._packed(type_name).unpack, unpacking.rows * unpacking.columns
        blocks = -(-weights // (CODINGS[type_name].block_weights * kernel.threads))
        self.lane.launch(replace(kernel, blocks=blocks), unpacking)

    def attend(self, attention: Attention) -> None:
        kernel, group = self.launches.attend, attention.heads // attention.kv_heads
        self._launch(kernel, attention, (attention.kv_heads, -(-group * _WARP // kernel.threads)))
        self._launch(replace(self.launches.merge, blocks=attention.heads), attention)

    def choose(self, choice: Choice) -> None:
        self._launch(self.launches.choose, choice)

    def _packed(self, type_name: str) -> PackedKernels:
        return next(each for each in self.launches.packed if each.type == type_name)

    def _launch(self, kernel: Kernel, argument: ctypes.Structure, grid_yz: tuple[int, int] = (1, 1)) -> None:
        self.lane.launch(kernel, argument, grid_yz=grid_yz, early=self.launches.dependent_launch)
