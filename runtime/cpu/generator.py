"""Writes a type's two kernels in LLVM IR. Shapes are arguments, so one compilation serves every model.

prepare(x, parts, prepared)
    Turns so many parts of 32 floats into the form that `multiply` reads.
multiply(strip, ahead, row_blocks, inputs, count, sums)
    Multiplies a strip of 32 raw rows by 1 to 4 prepared vectors, whose addresses `inputs` lists, into
    float32 sums[4][32]. Meanwhile it prefetches `ahead`, the strip that comes next.
"""

from collections.abc import Sequence
from dataclasses import replace

from llvmlite import ir

from strata_compile.formats.codings.coding import PART_WEIGHTS, Coding
from strata_compile.formats.codings.symbols import Symbol
from strata_compile.formats.codings.tracing import Traced
from strata_compile.runtime.cpu.books import GATHER_LANES
from strata_compile.runtime.cpu.host import CpuPath
from strata_compile.runtime.cpu.panel import Panel, lifted_range
from strata_compile.runtime.cpu.vectors import F32, I8, I32, I64, LINE_BYTES, VOID, Value, Vectors

STRIP_ROWS = PART_WEIGHTS  # so that a strip of gate and of up yield one whole part of down's input
BATCH = 4  # vectors that share one decoding of the weights

_ADDRESS = I8.as_pointer()

# A quantised type's part is a cache line: 32 int8, their scale, and two numbers for each group. These are
# the int32 that its dot product starts from, which takes off the bias, and minus its inputs' float32 sum.
_SCALE_AT, _STARTS_AT, _SUMS_AT = 32, 36, 44


def part_bytes(coding: Coding) -> int:
    """Of a prepared part."""
    return LINE_BYTES if coding.quantised else 4 * PART_WEIGHTS


def generate(coding: Coding, block: Traced, path: CpuPath) -> str:
    if block.books:
        path = replace(path, lanes=min(path.lanes, GATHER_LANES))
    module = ir.Module(coding.name)
    for kernel in (_Prepare, _Multiply):
        function = ir.Function(module, ir.FunctionType(VOID, kernel.arguments), kernel.name)
        function.attributes.add("nounwind")
        vectors = Vectors(function, path)
        kernel(vectors, coding, block).emit(*function.args)
        vectors.ir.ret_void()
    return str(module)


class _Kernel:
    name: str
    arguments: tuple[ir.Type, ...]

    def __init__(self, vectors: Vectors, coding: Coding, block: Traced) -> None:
        self._v, self._coding, self._block = vectors, coding, block
        lift, self._largest = lifted_range(block) if coding.quantised else (0, 0)
        self._bias = coding.bias + lift


class _Prepare(_Kernel):
    name, arguments = "prepare", (_ADDRESS, I64, _ADDRESS)

    def emit(self, x: Value, parts: Value, prepared: Value) -> None:
        v = self._v

        def step(part: Value, _: Sequence[Value]) -> Sequence[Value]:
            values = v.load(ir.VectorType(F32, PART_WEIGHTS), x, v.ir.mul(part, I64(4 * PART_WEIGHTS)))
            target = v.at(prepared, v.ir.mul(part, I64(part_bytes(self._coding))))
            (self._store_rounded if self._coding.quantised else v.store)(values, target)
            return ()

        v.loop(parts, (), step)

    def _store_rounded(self, values: Value, target: Value) -> None:
        v, b, size = self._v, self._v.ir, self._coding.group_weights
        codes, scale = self._round(values)
        ordered = v.shuffle(codes, codes, self._block.order)
        v.store(b.trunc(ordered, ir.VectorType(I8, PART_WEIGHTS)), target)
        v.store(scale, target, _SCALE_AT)
        for group in range(PART_WEIGHTS // size):
            members = v.shuffle(codes, codes, range(group * size, group * size + size))
            negated = b.neg(v.call(f"llvm.vector.reduce.add.v{size}i32", I32, members))
            v.store(b.mul(negated, I32(self._bias)), target, _STARTS_AT + 4 * group)
            v.store(b.fmul(b.sitofp(negated, F32), scale), target, _SUMS_AT + 4 * group)

    def _round(self, values: Value) -> tuple[Value, Value]:
        """Integers of at most 127, and their scale, which is NaN unless all values are finite."""
        v, b, ints = self._v, self._v.ir, ir.VectorType(I32, PART_WEIGHTS)
        sizes = b.and_(b.bitcast(values, ints), ints(0x7FFFFFFF))  # as an integer, NaN is the largest
        peak = b.bitcast(v.call(f"llvm.vector.reduce.smax.v{PART_WEIGHTS}i32", I32, sizes), F32)
        inverse = b.select(b.fcmp_ordered(">", peak, F32(1e-30)), b.fdiv(F32(127), peak), F32(0))
        # Adding 1.5 × 2²³ rounds to even and leaves the integer in the low bits, on any processor.
        offset = values.type(1.5 * 2**23)
        lifted = b.fadd(b.fmul(values, v.spread(inverse, PART_WEIGHTS)), offset)
        codes = b.sub(b.bitcast(lifted, ints), b.bitcast(offset, ints))
        return codes, b.fadd(b.fmul(peak, F32(1 / 127)), b.fsub(peak, peak))


class _Multiply(_Kernel):
    name, arguments = "multiply", (_ADDRESS, _ADDRESS, I64, _ADDRESS, I64, _ADDRESS)

    def emit(
        self, strip: Value, ahead: Value, row_blocks: Value, inputs: Value, count: Value, sums: Value
    ) -> None:
        """A vector meets the same operations alone and in a batch. A short batch repeats its last."""
        v, b = self._v, self._v.ir
        with b.if_else(b.icmp_signed("==", count, I64(1))) as branches:
            for branch, size in zip(branches, (1, BATCH), strict=True):
                with branch:
                    last = b.sub(count, I64(1))
                    picks = [v.call("llvm.smin.i64", I64, I64(n), last) for n in range(size)]
                    vectors = [v.load(_ADDRESS, inputs, b.mul(pick, I64(8))) for pick in picks]
                    self._strip(strip, ahead, row_blocks, vectors, sums)

    def _strip(
        self, strip: Value, ahead: Value, row_blocks: Value, inputs: Sequence[Value], sums: Value
    ) -> None:
        v, b, tiles = self._v, self._v.ir, STRIP_ROWS // self._v.lanes
        tile_bytes = b.mul(row_blocks, I64(v.lanes * self._coding.block_bytes))

        def step(index: Value, _: Sequence[Value]) -> Sequence[Value]:
            tile, following = (v.at(start, b.mul(index, tile_bytes)) for start in (strip, ahead))
            target = v.at(sums, b.mul(index, I64(4 * v.lanes)))
            for n, total in enumerate(self._tile(tile, following, row_blocks, inputs)):
                v.store(total, target, 4 * STRIP_ROWS * n)
            return ()

        v.loop(I64(tiles), (), step)

    def _tile(
        self, tile: Value, following: Value, row_blocks: Value, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        """A tile is read across its rows, which no hardware prefetcher follows: hence `following`."""
        v, b, coding = self._v, self._v.ir, self._coding
        row_bytes, panel_bytes = b.mul(row_blocks, I64(coding.block_bytes)), v.lanes * coding.block_bytes
        rows = [v.at(tile, b.mul(row_bytes, I64(lane))) for lane in range(v.lanes)]
        parts = coding.block_weights // PART_WEIGHTS
        add_part = self._add_integers if coding.quantised else self._add_floats

        def step(column: Value, totals: Sequence[Value]) -> Sequence[Value]:
            offset = b.mul(column, I64(coding.block_bytes))
            wanted = v.at(following, b.mul(column, I64(panel_bytes)))
            panel = Panel(v, coding, self._block, [v.at(row, offset) for row in rows], wanted)
            prepared = [v.at(each, b.mul(column, I64(parts * part_bytes(coding)))) for each in inputs]
            for part in range(parts):
                totals = add_part(
                    panel, part, [v.at(at, part * part_bytes(coding)) for at in prepared], totals
                )
            return totals

        return v.loop(row_blocks, [v.floats(0.0)] * len(inputs), step)

    def _add_floats(
        self, panel: Panel, part: int, inputs: Sequence[Value], totals: Sequence[Value]
    ) -> list[Value]:
        """A part is summed by itself, so that the processor can overlap it with the next."""
        v = self._v
        sums = [v.floats(0.0)] * len(inputs)
        for i in range(PART_WEIGHTS):
            weights = panel.code(part * PART_WEIGHTS + i)
            for n, address in enumerate(inputs):
                sums[n] = v.multiply_add(weights, v.spread(v.load(F32, address, 4 * i)), sums[n])
        return [v.ir.fadd(*pair) for pair in zip(totals, sums, strict=True)]

    def _add_integers(
        self, panel: Panel, part: int, inputs: Sequence[Value], totals: Sequence[Value]
    ) -> list[Value]:
        groups, updated = PART_WEIGHTS // self._coding.group_weights, list(totals)
        for group in range(part * groups, part * groups + groups):
            for n, address in enumerate(inputs):
                updated[n] = self._add_group(panel, group, address, updated[n])
        return updated

    def _add_group(self, panel: Panel, group: int, prepared: Value, total: Value) -> Value:
        v, b, block, size = self._v, self._v.ir, self._block, self._coding.group_weights
        within = group % (PART_WEIGHTS // size)
        words = range(group * size // 4, (group + 1) * size // 4)
        codes = [panel.code(word) for word in words]
        values = [v.spread(v.load(I32, prepared, within * size + at)) for at in range(0, size, 4)]
        start = v.spread(v.load(I32, prepared, _STARTS_AT + 4 * within)) if self._bias else v.ints(0)
        product = b.sitofp(v.dot(start, codes, values, self._largest), v.floats)

        assert block.scale
        scale = _factor(panel, block.scale, block.group_scales, group)
        total = v.multiply_add(product, b.fmul(scale, v.spread(v.load(F32, prepared, _SCALE_AT))), total)
        if not block.minimum:
            return total
        minimum = _factor(panel, block.minimum, block.group_minimums, group)
        return v.multiply_add(minimum, v.spread(v.load(F32, prepared, _SUMS_AT + 4 * within)), total)


def _factor(panel: Panel, of_block: Symbol, of_groups: Sequence[Symbol], group: int) -> Value:
    return panel.as_floats(of_block * of_groups[group] if of_groups else of_block)
