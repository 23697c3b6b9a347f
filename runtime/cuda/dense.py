"""Launches the kernels of one token's dense part, which templates/dense.cuh and attention.cuh describe."""

import ctypes
from ctypes import c_float, c_int32, c_uint64
from dataclasses import dataclass, replace

from strata_compile.formats.launch import PROJECTED_ROWS, SLICES, WIDEST_HEAD, Kernel, LaunchTable
from strata_compile.formats.model import align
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

    def project(self, projection: Projection, *, first: bool = False) -> None:
        """The `first` kernel of a stage follows a hand-off, and does not start early."""
        kernel, chunks = self.launches.project, projection.columns // 8
        passes = -(-chunks // kernel.threads)
        blocks = -(-sum(linear.rows for linear in projection.linears) // PROJECTED_ROWS)
        sized = replace(kernel, blocks=blocks, threads=align(-(-chunks // passes), _WARP))
        self.lane.launch(sized, projection, early=self.launches.dependent_launch and not first)

    def attend(self, attention: Attention) -> None:
        kernel, group = self.launches.attend, attention.heads // attention.kv_heads
        self._launch(kernel, attention, (attention.kv_heads, -(-group * _WARP // kernel.threads)))
        self._launch(replace(self.launches.merge, blocks=attention.heads), attention)

    def choose(self, choice: Choice) -> None:
        self._launch(self.launches.choose, choice)

    def _launch(self, kernel: Kernel, argument: ctypes.Structure, grid_yz: tuple[int, int] = (1, 1)) -> None:
        self.lane.launch(kernel, argument, grid_yz=grid_yz, early=self.launches.dependent_launch)
