"""Chooses the tiles of a prompt's kernels. None of it changes a result, so all of it is free to tune."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from strata_compile.codegen.decoder import trace_decoder
from strata_compile.codegen.limits import WARP, Limits, most_registers
from strata_compile.formats.codings.coding import Coding
from strata_compile.formats.model import align

# For addresses, fragments and factors. On an H200, fewer cost Q2_0 12% and Q4_K 4% at 2,048 tokens.
_OTHER_REGISTERS = 72


@dataclass(frozen=True)
class Tiling:
    """As in templates/common/product.cuh."""

    warps: int
    columns: int
    stages: int

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def shared_bytes(self, codings: Sequence[Coding]) -> int:
        """For a kernel that multiplies these types one after another."""
        results = self.warps * self.columns * (WARP + 4) * 4
        return max(results, *map(self._staging_bytes, codings))

    def blocks(self, codings: Sequence[Coding], limits: Limits) -> int:
        """How many fit a multiprocessor, by shared memory and by registers. 0 if not even one does."""
        static = 8 * self.columns + sum(trace_decoder(coding).book_bytes for coding in set(codings))
        shared = align(static, 1024) + self.shared_bytes(codings)
        registers = self.columns + max(map(_weight_registers, codings)) + _OTHER_REGISTERS
        if not all(limits.has_tensor_cores(integers=coding.quantised) for coding in codings):
            registers += 48
        fitting = (
            n
            for n in range(1, 1024 // self.threads + 1)
            if shared <= limits.shared_bytes(n) and min(registers, 255) <= most_registers(n * self.threads)
        )
        return max(fitting, default=0)

    def fits(self, codings: Sequence[Coding], limits: Limits, blocks: int = 1) -> bool:
        """Whether so many blocks of a layer's gate and up run together, and as many of its down."""
        as_warpgroups = limits.has_warpgroups and not all(coding.quantised for coding in codings)
        if self.warps % (4 if as_warpgroups else 2):
            return False
        return min(self.blocks(each, limits) for each in (codings[:-1], codings[-1:])) >= blocks

    def _staging_bytes(self, coding: Coding) -> int:
        if coding.quantised:
            return (self.stages * self.columns + self.threads) * 192
        row_bytes = self.stages * 128 if coding.name == "BF16" else 256
        return self.stages * self.columns * 128 + self.threads * row_bytes


def choose_tilings(codings: Sequence[Coding], limits: Limits) -> tuple[Tiling, ...]:
    """A narrow one for few pairs an expert, where memory is the limit, and a wide one for many."""
    if all(coding.name == "BF16" for coding in codings) and limits.has_tensor_cores(integers=False):
        narrow, wide = Tiling(4, 16, stages=3), Tiling(4, 128, stages=3)
    else:
        narrow, wide = Tiling(4, 16, stages=2), Tiling(4, 64, stages=2)
    return tuple(dict.fromkeys(_fit(tiling, codings, limits) for tiling in (narrow, wide)))


def _fit(tiling: Tiling, codings: Sequence[Coding], limits: Limits) -> Tiling:
    """Gives up stages and then columns, until a second block can fill the first one's waits."""
    while not tiling.fits(codings, limits, blocks=2):
        if tiling.stages > 2:
            tiling = replace(tiling, stages=2)
        elif tiling.columns > 32:
            tiling = replace(tiling, columns=tiling.columns - 16)
        elif tiling.warps > 2:
            tiling = replace(tiling, warps=tiling.warps // 2)
        else:
            break
    return tiling


def _weight_registers(coding: Coding) -> int:
    """Those that hold a lane's blocks until they are decoded, and a float's second term."""
    if coding.name == "BF16":
        return 0
    blocks = -(-(128 if coding.quantised else 64) // coding.block_weights)
    return blocks * align(coding.block_bytes, 4) // 4 + (0 if coding.quantised else 32)
