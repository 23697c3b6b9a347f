"""Reads code books and tables for all lanes at once."""

from collections.abc import Callable

from llvmlite import ir

from strata_compile.formats.symbols import Book
from strata_compile.runtime.cpu.vectors import I8, I32, Value, Vectors

_SHUFFLES = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}


def gather(v: Vectors, book: Book, indices: Value) -> Value:
    """A word for each lane."""
    words = _constant(v, book.name, book.data)
    if v.lanes == 16:
        every = ir.VectorType(ir.IntType(1), 16)(1)
        return v.call("llvm.x86.avx512.mask.gather.dpi.512", v.ints, v.ints(0), words, indices, every, I32(4))
    if v.path.has_avx2:
        return v.call("llvm.x86.avx2.gather.d.d.256", v.ints, v.ints(0), words, indices, v.ints(-1), I8(4))
    found = v.ints(ir.Undefined)
    for lane in map(I32, range(v.lanes)):
        word = v.load(I32, words, v.ir.shl(v.ir.extract_element(indices, lane), I32(2)))
        found = v.ir.insert_element(found, word, lane)
    return found


def shuffle_bytes(v: Vectors, table: bytes, indices: Value) -> Value:
    """An entry of a table of up to 16 for each byte."""
    if v.path.has_avx2:
        repeated = v.bytes(list(table.ljust(16, b"\0") * (v.lanes // 4)))
        found = v.call(_SHUFFLES[v.lanes], v.bytes, repeated, v.ir.bitcast(indices, v.bytes))
        return v.ir.bitcast(found, v.ints)

    def compare_with_each(inner: Vectors, argument: Value) -> Value:
        b, found = inner.ir, inner.bytes(0)
        for index, entry in enumerate(table):
            same = b.icmp_unsigned("==", b.bitcast(argument, inner.bytes), inner.bytes(index))
            found = b.or_(found, b.and_(b.sext(same, inner.bytes), inner.bytes(entry)))
        return b.bitcast(found, inner.ints)

    return v.ir.call(_function(v, f"pick_{table.hex()}", compare_with_each), [indices])


def _constant(v: Vectors, name: str, data: bytes) -> Value:
    if name not in v.ir.module.globals:
        kind = ir.ArrayType(I8, len(data))
        stored = ir.GlobalVariable(v.ir.module, kind, name)
        stored.initializer, stored.global_constant = kind(bytearray(data)), True
        stored.linkage, stored.align = "private", 64
    return v.ir.bitcast(v.ir.module.globals[name], I8.as_pointer())


def _function(v: Vectors, name: str, body: Callable[[Vectors, Value], Value]) -> Value:
    """Hundreds of inlined copies would take LLVM many seconds."""
    if name not in v.ir.module.globals:
        function = ir.Function(v.ir.module, ir.FunctionType(v.ints, [v.ints]), name)
        function.linkage = "private"
        inner = Vectors(function, v.path)
        inner.ir.ret(body(inner, function.args[0]))
    return v.ir.module.globals[name]
