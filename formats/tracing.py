"""Calls a type's description on symbolic bytes. Each back end turns the expressions into its own code."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.coding import PART_WEIGHTS, Coding, half, lookup, signed, single


class Symbol:
    """A number that depends on the block."""

    def __add__(self, other: "Symbol | float") -> "Formula":
        return Formula("+", (self, other))

    def __sub__(self, other: "Symbol | float") -> "Formula":
        return Formula("-", (self, other))

    def __rsub__(self, other: float) -> "Formula":
        return Formula("-", (other, self))

    def __mul__(self, other: "Symbol | float") -> "Formula":
        return Formula("*", (self, other))

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Formula(Symbol):
    operator: Literal["+", "-", "*", "half", "single", "pack"]  # "pack" makes a word of four int8
    operands: tuple[Symbol | float, ...]


@dataclass(frozen=True)
class Book:
    name: str  # made from the entries, so it stands for them
    is_int8: bool  # or else float32
    entries: tuple[float, ...] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Lookup(Symbol):
    book: Book
    index: Symbol


@dataclass(frozen=True)
class Term:
    """A 32-bit word of the block, shifted right by `distance` (left if negative), then masked."""

    word: int
    distance: int
    mask: int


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
    def terms(self) -> list[Term]:
        """One for each set of bits that come from one word and move the same distance."""
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for n, source in enumerate(self.sources):
            if source is not None:
                masks[source // 32, source % 32 - n] |= 1 << n
        return [Term(word, distance, mask) for (word, distance), mask in masks.items()]


@dataclass(frozen=True)
class Traced:
    """All that a block holds, as expressions."""

    transposed: bool  # a word holds codes 0, 4, 8 and 12 of sixteen, not 0 to 3; activations follow suit
    codes: tuple[Symbol, ...]  # words of four codes, or the weights of a float type
    largest_code: int | None  # None where a code may be negative
    scale: Symbol | None
    minimum: Symbol | None
    group_scales: tuple[Symbol, ...]  # empty where the type has none
    group_minimums: tuple[Symbol, ...]


def trace(coding: Coding, positions: Iterable[int]) -> Traced:
    """`positions` says where, among the bytes that a kernel reads as words, it has each byte of a block."""
    block = [Bits(tuple(range(8 * at, 8 * at + 8))) for at in positions]
    codes = [coding.code(block, i) for i in range(coding.block_weights)]
    unsigned = all(isinstance(code, Bits) and not code.is_int8 for code in codes)
    largest_code = max((1 << len(code.sources)) - 1 for code in codes) if unsigned else None
    transposed = False
    if coding.quantised:
        plain, crossed = (_words(codes, code_order(choice)) for choice in (False, True))
        transposed = _cost(crossed) < _cost(plain)
        codes = crossed if transposed else plain

    groups = range(coding.block_weights // coding.group_weights)
    return Traced(
        transposed,
        tuple(codes),
        largest_code,
        scale=coding.scale(block) if coding.scale else None,
        minimum=coding.minimum(block) if coding.minimum else None,
        group_scales=tuple(coding.group_scale(block, g) for g in groups) if coding.group_scale else (),
        group_minimums=tuple(coding.group_minimum(block, g) for g in groups) if coding.group_minimum else (),
    )


def code_order(transposed: bool) -> list[int]:
    """A part's codes as its words hold them. Both orders stay within sixteen: no word straddles groups."""
    return [i // 16 * 16 + i % 4 * 4 + i // 4 % 4 if transposed else i for i in range(PART_WEIGHTS)]


def _words(codes: Sequence[Symbol], order: Sequence[int]) -> list[Symbol]:
    ordered = [codes[start + i] for start in range(0, len(codes), PART_WEIGHTS) for i in order]
    return [_pack(ordered[start : start + 4]) for start in range(0, len(ordered), 4)]


def _pack(codes: Sequence[Symbol]) -> Symbol:
    """Four codes as the bytes of one word. Plain bit fields are cut out of the block all at once."""
    fields = [code for code in codes if isinstance(code, Bits)]
    if len(fields) < len(codes):
        return Formula("pack", tuple(codes))
    return fields[0] | fields[1] << 8 | fields[2] << 16 | fields[3] << 24


def _cost(words: Sequence[Symbol]) -> int:
    return sum(len(word.terms) for word in words if isinstance(word, Bits))


@half.register
def _(bits: Bits) -> Formula:
    return Formula("half", (bits,))


@single.register
def _(bits: Bits) -> Formula:
    return Formula("single", (bits,))


@signed.register
def _(byte: Bits) -> Bits:
    return Bits(byte.sources, is_int8=True)


@lookup.register(Symbol)
def _(index: Symbol, book: NDArray[Any]) -> Lookup:
    name = f"BOOK_{hashlib.sha256(book.tobytes()).hexdigest()[:8]}"
    return Lookup(Book(name, book.dtype == np.int8, tuple(book.tolist())), index)
