"""Decodes a panel: one block from each of as many rows as a vector has lanes.

Each lane holds a row. A traced expression over a block's words thus becomes the same expression over
vectors, for codes and scales alike, and no sum ever crosses lanes.
"""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from strata_compile.formats.coding import Coding
from strata_compile.formats.slot import CHUNK_BYTES
from strata_compile.formats.tracing import Bits, Book, Formula, Lookup, Symbol, Term, Traced, trace
from strata_compile.runtime.cpu.vectors import F32, I8, I32, LINE_BYTES, Value, Vectors


def trace_raw(coding: Coding) -> Traced:
    """Over the words of the chunks that a `Panel` loads."""
    places = [start + byte for start in _chunk_starts(coding) for byte in range(CHUNK_BYTES)]
    return trace(coding, map(places.index, range(coding.block_bytes)))


def _chunk_starts(coding: Coding) -> list[int]:
    """The codes start on a word, and chunks overlap rather than leave the block, which may end a mapping."""
    starts = (
        *range(coding.lead_bytes, coding.block_bytes, CHUNK_BYTES),
        *range(0, coding.lead_bytes, CHUNK_BYTES),
    )
    return [min(start, coding.block_bytes - CHUNK_BYTES) for start in starts]


class Panel:
    """Emits each load and expression once, where it is first needed, which keeps few registers alive."""

    def __init__(
        self, vectors: Vectors, coding: Coding, traced: Traced, blocks: Sequence[Value], wanted: Value
    ) -> None:
        """It reads the blocks at those addresses, and prefetches as many bytes from `wanted` on."""
        self._vectors, self._blocks, self._starts = vectors, blocks, _chunk_starts(coding)
        self._codes, self._wanted = traced.codes, wanted
        self._lines, self._lines_asked = -(-len(blocks) * coding.block_bytes // LINE_BYTES), 0
        self._chunks: dict[int, list[Value]] = {}
        self._values: dict[Symbol, Value] = {}

    def code(self, index: int) -> Value:
        """Prefetches are spread among the codes: in one burst, Q4_K on Zen 5 runs at half the speed."""
        while self._lines_asked * len(self._codes) < (index + 1) * self._lines:
            self._vectors.prefetch(self._vectors.at(self._wanted, self._lines_asked * LINE_BYTES))
            self._lines_asked += 1
        return self._value(self._codes[index])

    def as_floats(self, symbol: Symbol | float) -> Value:
        value, v = self._value(symbol), self._vectors
        return value if value.type == v.floats else v.ir.sitofp(value, v.floats)

    def _value(self, symbol: Symbol | float) -> Value:
        """A vector of int32 or float32."""
        if not isinstance(symbol, Symbol):
            return self._vectors.ints(symbol) if isinstance(symbol, int) else self._vectors.floats(symbol)
        if symbol not in self._values:
            self._values[symbol] = self._emit(symbol)
        return self._values[symbol]

    def _emit(self, symbol: Symbol) -> Value:
        v, b = self._vectors, self._vectors.ir
        match symbol:
            case Bits(is_int8=is_int8):
                bits = reduce(b.or_, map(self._term, symbol.terms))
                return b.ashr(b.shl(bits, v.ints(24)), v.ints(24)) if is_int8 else bits
            case Lookup(book, index):
                return b.call(_reader(v, book), [self._value(index)])
            case Formula("half", (bits,)):
                return v.from_half(self._value(bits))
            case Formula("single", (bits,)):
                return b.bitcast(self._value(bits), v.floats)
            case Formula("pack", codes):
                masked = [b.and_(self._value(code), v.ints(255)) for code in codes]
                return reduce(b.or_, (b.shl(code, v.ints(8 * n)) for n, code in enumerate(masked)))
        assert isinstance(symbol, Formula)
        name = {"+": "add", "-": "sub", "*": "mul"}[symbol.operator]
        if all(self._value(operand).type == v.ints for operand in symbol.operands):
            return getattr(b, name)(*map(self._value, symbol.operands))
        return getattr(b, f"f{name}")(*map(self.as_floats, symbol.operands))

    def _term(self, term: Term) -> Value:
        v = self._vectors
        shift = v.ir.lshr if term.distance > 0 else v.ir.shl
        return v.ir.and_(shift(self._word(term.word), v.ints(abs(term.distance))), v.ints(term.mask))

    def _word(self, index: int) -> Value:
        v, (chunk, word) = self._vectors, divmod(index, 4)
        if chunk not in self._chunks:
            loaded = [v.load(ir.VectorType(I32, 4), block, self._starts[chunk]) for block in self._blocks]
            self._chunks[chunk] = v.transpose(loaded)
        return self._chunks[chunk][word]


def _reader(caller: Vectors, book: Book) -> Value:
    """A function that looks up each lane. Hundreds of inlined copies would take LLVM many seconds."""
    module, result = caller.ir.module, caller.ints if book.is_int8 else caller.floats
    if known := module.globals.get(f"read_{book.name}"):
        return known
    kind = ir.ArrayType(I8 if book.is_int8 else F32, len(book.entries))
    table = ir.GlobalVariable(module, kind, book.name)
    table.initializer, table.global_constant, table.linkage = kind(list(book.entries)), True, "private"
    function = ir.Function(module, ir.FunctionType(result, [caller.ints]), f"read_{book.name}")
    function.linkage = "private"
    b, entries = ir.IRBuilder(function.append_basic_block()), result(ir.Undefined)
    for lane in map(I32, range(caller.lanes)):
        entry = b.load(b.gep(table, [I32(0), b.extract_element(function.args[0], lane)]))
        entries = b.insert_element(entries, b.sext(entry, I32) if book.is_int8 else entry, lane)
    b.ret(entries)
    return function
