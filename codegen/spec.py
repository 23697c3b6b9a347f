"""Chooses how each layer's work is divided among threads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from strata_compile.formats.coding import PART_WEIGHTS
from strata_compile.formats.errors import InputError
from strata_compile.formats.launch import Kernel, LaunchTable, LayerKernels
from strata_compile.formats.model import Model, align
from strata_compile.formats.slot import TILE_ROWS, Matrix, require_kernels, slot_matrices

WARP = 32
_HELPER_THREADS = 256  # in fill, route, combine and peer store
_MAX_THREADS = 512  # leaves 128 registers each, which hold the largest block
_MAX_STRANDS = _MAX_THREADS // (2 * WARP)
_MIN_DOWN_ROWS = 8  # their chunks fill a 128-byte line
_MAX_EXPERTS = 2048  # an id shares 32 bits with a score in route.cuh
_LARGE_MATRIX_WEIGHTS = 4 << 20
_BATCH_BYTES = 160  # of weights that a thread has in flight
_INPUT_SHARED_BYTES = 44 * 1024  # every card gives a block 48 KiB, and partial sums need some


@dataclass(frozen=True)
class Strands:
    """A row is shared by `count` threads: thread s sums blocks s, s + count and so on, `batch` at a time.

    `count` fixes the order of the sum, so only types and shapes may decide it. `batch` is free to tune.
    """

    matrix: Matrix
    count: int
    batch: int


@dataclass(frozen=True)
class LayerSpec:
    """The kernels' constants for the layers that share types and a shape."""

    name: str
    layers: tuple[int, ...]
    gate: Strands
    up: Strands
    down: Strands
    down_rows: int  # outputs that one block of `down` makes
    stage_inner: bool  # whether `down` copies its input to shared memory

    @property
    def gate_up_threads(self) -> int:
        return 2 * WARP * self.gate.count

    def down_threads(self, top_k: int) -> int:
        return align(self.down_rows * self.down.count * top_k, WARP)


@dataclass(frozen=True)
class ModuleSpec:
    model: Model
    arch: str
    kinds: tuple[LayerSpec, ...]
    registers: Mapping[str, int] = field(default_factory=dict)  # by kernel; else the assembler chooses
    helper_threads: int = _HELPER_THREADS

    def launch_table(self, compiler: tuple[int, int]) -> LaunchTable:
        return LaunchTable(
            self.arch,
            compiler,
            dependent_launch=int(self.arch.removeprefix("sm_")) >= 90,
            route=Kernel("route", 1, self.helper_threads),
            combine=Kernel("combine", self.model.hidden // WARP, self.helper_threads),
            collect=Kernel("collect", 1, self.helper_threads),
            peer_store=Kernel("peer_store", 128, self.helper_threads),
            send=Kernel("send", -(-self.model.hidden // 4 // self.helper_threads), self.helper_threads),
            kinds=tuple(self.layer_kernels(kind) for kind in self.kinds),
        )

    def layer_kernels(self, kind: LayerSpec) -> LayerKernels:
        hidden, top_k = self.model.hidden, self.model.top_k
        return LayerKernels(
            kind.layers,
            fill=Kernel(f"fill_{kind.name}", 64, self.helper_threads),
            gate_up=Kernel(f"gate_up_{kind.name}", kind.gate.matrix.rows // WARP, kind.gate_up_threads),
            down=Kernel(f"down_{kind.name}", hidden // kind.down_rows, kind.down_threads(top_k)),
            down_rows=Kernel(f"down_rows_{kind.name}", hidden // WARP, WARP * kind.down.count),
        )


def choose_spec(model: Model, arch: str) -> ModuleSpec:
    require_kernels(model)
    if model.top_k * _MIN_DOWN_ROWS > _MAX_THREADS:
        raise InputError(
            f"{model.source}: it routes a token to {model.top_k} experts, and the kernels take at most "
            f"{_MAX_THREADS // _MIN_DOWN_ROWS}."
        )
    if model.experts > _MAX_EXPERTS:
        raise InputError(
            f"{model.source}: it has {model.experts} experts a layer, and the kernels take at most "
            f"{_MAX_EXPERTS}."
        )
    alike: dict[tuple[Matrix, Matrix, Matrix], list[int]] = {}
    for layer in model.layers:
        alike.setdefault(slot_matrices(model, layer), []).append(layer.index)
    return ModuleSpec(model, arch, tuple(_layer_spec(model, *kind) for kind in alike.items()))


def _layer_spec(model: Model, matrices: tuple[Matrix, Matrix, Matrix], layers: list[int]) -> LayerSpec:
    gate, up, down = matrices
    if (
        sum(map(_input_bytes, {matrix.coding: matrix for matrix in (gate, up)}.values()))
        > _INPUT_SHARED_BYTES
    ):
        raise InputError(
            f"{model.source}: a hidden size of {model.hidden} in {gate.coding.name} and {up.coding.name} "
            f"needs more than the {_INPUT_SHARED_BYTES // 1024} KiB of shared memory that the kernels have."
        )
    up_strands = _balanced(min(gate.row_blocks, up.row_blocks), _MAX_STRANDS)
    # On an H200 whole tiles are 7% faster at 2880 × 2880 and 7168 × 2048, and 6% slower at 2048 × 768.
    large = down.rows * down.columns >= _LARGE_MATRIX_WEIGHTS and TILE_ROWS * model.top_k <= _MAX_THREADS
    down_rows = TILE_ROWS if large else _MIN_DOWN_ROWS
    down_limit = _MAX_THREADS // (down_rows * model.top_k)
    down_strands = _balanced(down.row_blocks, min(down_limit, _MAX_STRANDS))
    return LayerSpec(
        name="_".join([*(matrix.coding.name.lower() for matrix in matrices), str(gate.rows)]),
        layers=tuple(layers),
        gate=_strands(gate, up_strands),
        up=_strands(up, up_strands),
        down=_strands(down, down_strands),
        down_rows=down_rows,
        stage_inner=model.top_k * _input_bytes(down) <= _INPUT_SHARED_BYTES,
    )


def _balanced(items: int, most_shares: int) -> int:
    """The fewest shares that are each as small as with `most_shares` of them."""
    return -(-items // -(-items // most_shares))


def _strands(matrix: Matrix, count: int) -> Strands:
    steps = -(-matrix.row_blocks // count)
    most = max(1, _BATCH_BYTES // align(matrix.coding.block_bytes, 4))
    return Strands(matrix, count, batch=_balanced(steps, most))


def _input_bytes(matrix: Matrix) -> int:
    """Of the activations that a row is multiplied with, as `Input` in input.cuh holds them."""
    return matrix.columns // PART_WEIGHTS * (48 if matrix.coding.quantised else 128)
