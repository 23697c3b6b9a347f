"""A type's block decoder, as C++ expressions traced from its description."""

from dataclasses import dataclass

from strata_compile.codegen.symbolic import Bits, Book, Symbol, pack, symbolic_block
from strata_compile.formats.coding import PART_WEIGHTS, Coding


@dataclass(frozen=True)
class Decoder:
    coding: Coding
    transposed: bool  # a word holds codes 0, 4, 8 and 12 of sixteen, not 0 to 3; activations follow suit
    codes: tuple[str, ...]  # an expression per word of four codes, or per weight in a float type
    scale: str | None
    minimum: str | None
    group_scales: tuple[str, ...]  # empty where the type has none
    group_minimums: tuple[str, ...]
    books: frozenset[Book]


def trace_decoder(coding: Coding) -> Decoder:
    block = symbolic_block(coding)
    codes = [coding.code(block, i) for i in range(coding.block_weights)]
    transposed = False
    if coding.quantised:
        plain, crossed = _words(codes, transposed=False), _words(codes, transposed=True)
        transposed = _cost(crossed) < _cost(plain)
        codes = crossed if transposed else plain

    groups = range(coding.block_weights // coding.group_weights)
    scale = [coding.scale(block)] if coding.scale else []
    minimum = [coding.minimum(block)] if coding.minimum else []
    group_scales = [coding.group_scale(block, g) for g in groups] if coding.group_scale else []
    group_minimums = [coding.group_minimum(block, g) for g in groups] if coding.group_minimum else []
    everything = codes + scale + minimum + group_scales + group_minimums
    return Decoder(
        coding,
        transposed,
        codes=tuple(code.unsigned_cpp if isinstance(code, Bits) else code.cpp for code in codes),
        scale=scale[0].cpp if scale else None,
        minimum=minimum[0].cpp if minimum else None,
        group_scales=tuple(symbol.cpp for symbol in group_scales),
        group_minimums=tuple(symbol.cpp for symbol in group_minimums),
        books=frozenset().union(*(symbol.books for symbol in everything)),
    )


def _words(codes: list[Symbol], *, transposed: bool) -> list[Symbol]:
    """Either order stays within sixteen codes, so that no word straddles two groups."""
    size = PART_WEIGHTS // 2
    runs = [codes[start : start + size] for start in range(0, len(codes), size)]
    return [pack(run[n::4] if transposed else run[4 * n : 4 * n + 4]) for run in runs for n in range(4)]


def _cost(words: list[Symbol]) -> int:
    return sum(len(word.terms) for word in words if isinstance(word, Bits))
