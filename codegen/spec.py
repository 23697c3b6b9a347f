"""Chooses how each layer's work is divided among threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from strata_compile.codegen.decoder import trace_decoder
from strata_compile.codegen.limits import STATIC_SHARED_BYTES, WARP, Limits, most_registers
from strata_compile.codegen.tiling import Tiling, choose_tilings
from strata_compile.formats.codings.coding import PART_WEIGHTS, Coding
from strata_compile.formats.errors import InputError
from strata_compile.formats.form import Form
from strata_compile.formats.launch import (
    PACKED_BATCH_WEIGHTS,
    PROJECTED_ROWS,
    SLICES,
    WIDEST_HEAD,
    Kernel,
    LaunchTable,
    LayerKernels,
    PackedKernels,
    PromptKernels,
)
from strata_compile.formats.model import Model, align
from strata_compile.formats.slot import TILE_ROWS, Matrix, require_kernels, slot_matrices

_HELPER_THREADS = 256  # in fill, route, combine, peer store and attention
_GROUP_THREADS = 1024
_PACKED_THREADS = 256
_QUAD_THREADS = 128  # in the kernels that give a thread four numbers of a token
_MAX_THREADS = 512  # leaves 128 registers each, which hold the largest block
_MAX_STRANDS = _MAX_THREADS // (2 * WARP)
# Of one block each. On an H200, IQ3_XXS at 2560 × 640 takes 13 µs with ten, and 17 with five of two blocks.
_MAX_SINGLE_STRANDS = 10
_MAX_SETS = 4
_MIN_DOWN_ROWS = 8  # their chunks fill a 128-byte line
_MAX_EXPERTS = 2048  # an id shares 32 bits with a score in route.cuh
_MAX_SLOT_BYTES = 2**31 - 1
_LARGE_MATRIX_WEIGHTS = 4 << 20
_BATCH_BYTES = 160  # of weights that a thread has in flight
_BATCH_WEIGHTS = 512  # so that a window's warps have room for a batch's input
_INPUT_SHARED_BYTES = STATIC_SHARED_BYTES - 4096  # partial sums need some


@dataclass(frozen=True)
class Strands:
    """A row is shared by `count` threads: thread s sums blocks s, s + count and so on, `batch` at a time.

    `count` fixes the order of the sum, so only types and shapes may decide it. `batch` is free to tune.
    """

    matrix: Matrix
    count: int
    batch: int

    @property
    def batch_words(self) -> int:
        return self.batch * align(self.matrix.coding.block_bytes, 4) // 4

    @classmethod
    def of(cls, matrix: Matrix, count: int, batch_bytes: int = _BATCH_BYTES) -> "Strands":
        coding = matrix.coding
        most = min(batch_bytes // align(coding.block_bytes, 4), _BATCH_WEIGHTS // coding.block_weights)
        return cls(matrix, count, batch=_balanced(-(-matrix.row_blocks // count), max(1, most)))


@dataclass(frozen=True)
class LayerSpec:
    """The kernels' constants for the layers that share types, a shape and a form."""

    name: str
    layers: tuple[int, ...]
    form: Form
    gate: Strands | None
    up: Strands
    down: Strands
    down_rows: int  # outputs that one block of `down` makes
    down_sets: int  # rows that a thread has in a window's down, so that short rows still fill a batch
    stage_inner: bool  # whether `down` copies its input to shared memory
    tilings: tuple[Tiling, ...]

    @property
    def strands(self) -> tuple[Strands, ...]:
        return tuple(each for each in (self.gate, self.up, self.down) if each)

    @property
    def codings(self) -> list[Coding]:
        return [each.matrix.coding for each in self.strands]


@dataclass(frozen=True)
class ModuleSpec:
    model: Model
    arch: str
    limits: Limits
    kinds: tuple[LayerSpec, ...]
    registers: Mapping[str, int] = field(default_factory=dict)  # by kernel, where it has needed more
    helper_threads: int = _HELPER_THREADS

    def launch_table(self, compiler: tuple[int, int]) -> LaunchTable:
        return LaunchTable(
            self.arch,
            compiler,
            self.limits.dependent_launch,
            route=Kernel("route", 1, self.helper_threads),
            group=Kernel("group", 1, _GROUP_THREADS),
            combine=Kernel("combine", self.model.hidden // WARP, self.helper_threads),
            combine_prompt=self._by_quads("combine_prompt", _QUAD_THREADS),
            ask_cpu=Kernel("ask_cpu", 1, self.helper_threads),
            collect=Kernel("collect", 1, self.helper_threads),
            peer_store=Kernel("peer_store", 128, self.helper_threads),
            send=self._by_quads("send", self.helper_threads),
            embed=Kernel("dense_embed", -(-self.model.hidden // self.helper_threads), self.helper_threads),
            project=Kernel("dense_project", 1, _MAX_THREADS),
            attend=Kernel("dense_attend", SLICES, self.helper_threads),
            merge=Kernel("dense_merge", 1, self.helper_threads),
            choose=Kernel("dense_choose", 1, self.helper_threads),
            packed=self.packed_kernels,
            kinds=tuple(self.layer_kernels(kind) for kind in self.kinds),
        )

    @property
    def packed_kernels(self) -> tuple[PackedKernels, ...]:
        return tuple(
            PackedKernels(
                name,
                *(
                    Kernel(f"dense_{role}_{name.lower()}", 1, _PACKED_THREADS)
                    for role in ("project", "unpack")
                ),
            )
            for name in self.model.packed_types
        )

    @property
    def dense_constants(self) -> dict[str, int]:
        return {
            "PROJECT_THREADS": _MAX_THREADS,
            "PROJECTED_ROWS": PROJECTED_ROWS,
            "PACKED_THREADS": _PACKED_THREADS,
            "PACKED_BATCH_WEIGHTS": PACKED_BATCH_WEIGHTS,
            "WIDEST_HEAD": WIDEST_HEAD,
            "SLICES": SLICES,
        }

    def layer_kernels(self, kind: LayerSpec) -> LayerKernels:
        hidden, ffn, name = self.model.hidden, kind.up.matrix.rows, kind.name
        gate_up_threads = WARP * sum(each.count for each in kind.strands[:-1])
        down_threads = align(kind.down_rows * kind.down.count * self.model.top_k, WARP)
        x_fits = _shared_bytes([each.matrix for each in kind.strands[:-1]], 1) <= _INPUT_SHARED_BYTES

        def prompt(role: str, rows: int, codings: Sequence[Coding], tiling: Tiling) -> Kernel:
            blocks, shared_bytes = -(-rows // tiling.threads), tiling.shared_bytes(codings)
            return Kernel(f"prompt_{role}_{tiling.columns}_{name}", blocks, tiling.threads, shared_bytes)

        return LayerKernels(
            kind.layers,
            fill=Kernel(f"fill_{name}", 64, self.helper_threads),
            gate_up=Kernel(f"gate_up_{name}", ffn // WARP, gate_up_threads) if x_fits else None,
            down=Kernel(f"down_{name}", hidden // kind.down_rows, down_threads) if x_fits else None,
            prepare=self._by_quads(f"prepare_{name}", _QUAD_THREADS),
            window_gate_up=Kernel(f"window_gate_up_{name}", ffn // WARP, gate_up_threads),
            window_down=Kernel(
                f"window_down_{name}", hidden // WARP // kind.down_sets, WARP * kind.down.count
            ),
            prompts=tuple(
                PromptKernels(
                    tiling.columns,
                    prompt("gate_up", ffn, kind.codings[:-1], tiling),
                    prompt("down", hidden, kind.codings[-1:], tiling),
                )
                for tiling in kind.tilings
            ),
            has_floats=not all(coding.quantised for coding in kind.codings),
        )

    def register_caps(self) -> dict[str, int]:
        """By kernel. A prompt's may use all that its blocks leave; for the rest the assembler chooses."""
        caps = {}
        for kind in self.kinds:
            for tiling, kernels in zip(kind.tilings, self.layer_kernels(kind).prompts, strict=True):
                for kernel, codings in (
                    (kernels.gate_up, kind.codings[:-1]),
                    (kernels.down, kind.codings[-1:]),
                ):
                    caps[kernel.name] = most_registers(tiling.blocks(codings, self.limits) * tiling.threads)
        return caps | dict(self.registers)

    def _by_quads(self, name: str, threads: int) -> Kernel:
        return Kernel(name, -(-self.model.hidden // 4 // threads), threads)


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
    if model.largest_slot_bytes > _MAX_SLOT_BYTES:
        raise InputError(
            f"{model.source}: it has experts of 2 GiB or more, which the kernels cannot address."
        )
    alike: dict[tuple[tuple[Matrix, ...], Form], list[int]] = {}
    for layer in model.layers:
        alike.setdefault((slot_matrices(model, layer), layer.form), []).append(layer.index)
    limits, kinds = Limits.of(arch), {}
    for (matrices, form), layers in alike.items():
        name = "_".join([*(matrix.coding.name.lower() for matrix in matrices), str(matrices[0].rows)])
        name += f"_from_{layers[0]}" * (name in kinds)  # only the form differs
        kinds[name] = _layer_spec(name, tuple(layers), form, matrices, model.top_k, limits)
    return ModuleSpec(model, arch, limits, tuple(kinds.values()))


def _layer_spec(
    name: str, layers: tuple[int, ...], form: Form, matrices: tuple[Matrix, ...], top_k: int, limits: Limits
) -> LayerSpec:
    *gate, up, down = matrices
    row_blocks = min(matrix.row_blocks for matrix in (*gate, up))
    up_strands = row_blocks if row_blocks <= _MAX_SINGLE_STRANDS else _balanced(row_blocks, _MAX_STRANDS)
    # On an H200 whole tiles are 7% faster at 2880 × 2880 and 7168 × 2048, and 6% slower at 2048 × 768.
    large = down.rows * down.columns >= _LARGE_MATRIX_WEIGHTS and TILE_ROWS * top_k <= _MAX_THREADS
    down_rows = TILE_ROWS if large else _MIN_DOWN_ROWS
    down_strands = _balanced(down.row_blocks, min(_MAX_THREADS // (down_rows * top_k), _MAX_STRANDS))
    return LayerSpec(
        name,
        layers,
        form,
        gate=Strands.of(gate[0], up_strands) if gate else None,
        up=Strands.of(up, up_strands),
        down=Strands.of(down, down_strands),
        down_sets=down_sets(Strands.of(down, down_strands)),
        down_rows=down_rows,
        stage_inner=_shared_bytes([down], top_k) <= _INPUT_SHARED_BYTES - 1024 * form.biased,
        tilings=choose_tilings([matrix.coding for matrix in matrices], limits),
    )


def down_sets(down: Strands, batch_bytes: int = _BATCH_BYTES) -> int:
    most = min(batch_bytes // (4 * down.batch_words), down.count, _MAX_SETS)
    return max(sets for sets in range(1, max(most, 1) + 1) if down.matrix.rows % (sets * WARP) == 0)


def down_row_choices(down: Strands, top_k: int) -> list[int]:
    """What `down_rows` may be, once the strands are fixed."""
    return [rows for rows in (_MIN_DOWN_ROWS, TILE_ROWS) if rows * down.count * top_k <= _MAX_THREADS]


def _balanced(items: int, most_shares: int) -> int:
    """The fewest shares that are each as small as with `most_shares` of them."""
    return -(-items // -(-items // most_shares))


def _shared_bytes(matrices: Sequence[Matrix], inputs: int) -> int:
    """For each type's code books, and so many inputs as `Input` in input.cuh holds them."""
    parts = {matrix.coding: matrix.columns // PART_WEIGHTS for matrix in matrices}
    books = sum(trace_decoder(coding).book_bytes for coding in parts)
    return books + inputs * sum(count * (48 if coding.quantised else 128) for coding, count in parts.items())
