"""Symbolic values. Calling a type's description on them yields C++ over the 32-bit words `w` of a block."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats import coding


@dataclass(frozen=True)
class Book:
    name: str
    cpp_type: str
    entries: tuple[float, ...]


class Symbol:
    """A number that depends on the block. Arithmetic on it makes a `Formula`."""

    @property
    def cpp(self) -> str:
        raise NotImplementedError

    @property
    def books(self) -> frozenset[Book]:
        return frozenset()

    def __add__(self, other: "Symbol | float") -> "Formula":
        return _formula("({} + {})", self, other)

    def __sub__(self, other: "Symbol | float") -> "Formula":
        return _formula("({} - {})", self, other)

    def __rsub__(self, other: float) -> "Formula":
        return _formula("({} - {})", other, self)

    def __mul__(self, other: "Symbol | float") -> "Formula":
        return _formula("({} * {})", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Formula(Symbol):
    text: str
    used: frozenset[Book] = field(default_factory=frozenset)

    @property
    def cpp(self) -> str:
        return self.text

    @property
    def books(self) -> frozenset[Book]:
        return self.used


@dataclass(frozen=True)
class Bits(Symbol):
    """An integer whose bit n is bit `sources[n]` of the block, or 0 where that is None."""

    sources: tuple[int | None, ...]
    is_int8: bool = False

    def __rshift__(self, count: int) -> "Bits":
        return Bits(self.sources[count:])

    def __lshift__(self, count: int) -> "Bits":
        return Bits((None,) * count + self.sources)

    def __and__(self, mask: int) -> "Bits":
        kept = self.sources[: mask.bit_length()]
        return Bits(tuple(source if mask >> n & 1 else None for n, source in enumerate(kept)))

    def __or__(self, other: "Bits") -> "Bits":
        pairs = list(zip_longest(self.sources, other.sources))
        if any(None not in pair for pair in pairs):
            raise ValueError("a type's description joins bit fields that overlap")
        return Bits(tuple(theirs if ours is None else ours for ours, theirs in pairs))

    @property
    def terms(self) -> list[str]:
        """A shift and a mask for each set of bits that come from one word and move the same distance."""
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for n, source in enumerate(self.sources):
            if source is not None:
                masks[source // 32, source % 32 - n] |= 1 << n
        return [_term(word, distance, mask) for (word, distance), mask in masks.items()]

    @property
    def unsigned_cpp(self) -> str:
        terms = self.terms
        return terms[0] if len(terms) == 1 else " | ".join(f"({term})" for term in terms)

    @property
    def cpp(self) -> str:
        return f"int(int8({self.unsigned_cpp}))" if self.is_int8 else f"int({self.unsigned_cpp})"


def _term(word: int, distance: int, mask: int) -> str:
    shift = "" if distance == 0 else f" >> {distance}" if distance > 0 else f" << {-distance}"
    return f"w[{word}]{shift}" if mask == 0xFFFFFFFF else f"w[{word}]{shift} & {mask:#x}u"


def _formula(pattern: str, *operands: Symbol | float) -> Formula:
    spelled = [each.cpp if isinstance(each, Symbol) else literal(each) for each in operands]
    books = [each.books for each in operands if isinstance(each, Symbol)]
    return Formula(pattern.format(*spelled), frozenset().union(*books))


def literal(number: float) -> str:
    return str(number) if isinstance(number, int) else f"{number!r}f"


def symbolic_block(description: coding.Coding) -> list[Bits]:
    """The block's bytes in the file's order, each pointing to where a slot keeps it."""
    size = description.block_bytes
    starts = [(byte - description.lead_bytes) % size * 8 for byte in range(size)]
    return [Bits(tuple(range(start, start + 8))) for start in starts]


def pack(codes: Sequence[Symbol]) -> Symbol:
    """Four codes as the bytes of one word. Plain bit fields are cut out of the block all at once."""
    fields = [code for code in codes if isinstance(code, Bits)]
    if len(fields) < len(codes):
        return _formula("pack({}, {}, {}, {})", *codes)
    return fields[0] | fields[1] << 8 | fields[2] << 16 | fields[3] << 24


@coding.half.register
def _(bits: Bits) -> Formula:
    return Formula(f"half_from_bits({bits.unsigned_cpp})")


@coding.single.register
def _(bits: Bits) -> Formula:
    return Formula(f"float_from_bits({bits.unsigned_cpp})")


@coding.signed.register
def _(byte: Bits) -> Bits:
    return Bits(byte.sources, is_int8=True)


@coding.lookup.register(Symbol)
def _(index: Symbol, book: NDArray[Any]) -> Formula:
    name = f"BOOK_{hashlib.sha256(book.tobytes()).hexdigest()[:8]}"
    entry = Book(name, "int8" if book.dtype == np.int8 else "float", tuple(book.tolist()))
    return Formula(f"{name}[{index.cpp}]", index.books | {entry})
