"""A type's block decoder, as C++ expressions traced from its description."""

from dataclasses import dataclass

from strata_compile.codegen.symbolic import CppBook, books, cpp, word_cpp
from strata_compile.formats.coding import Coding
from strata_compile.formats.tracing import trace


@dataclass(frozen=True)
class Decoder:
    coding: Coding
    transposed: bool  # a word holds codes 0, 4, 8 and 12 of sixteen, not 0 to 3; activations follow suit
    codes: tuple[str, ...]  # an expression per word of four codes, or per weight in a float type
    scale: str | None
    minimum: str | None
    group_scales: tuple[str, ...]  # empty where the type has none
    group_minimums: tuple[str, ...]
    books: frozenset[CppBook]


def trace_decoder(coding: Coding) -> Decoder:
    size = coding.block_bytes
    block = trace(coding, ((byte - coding.lead_bytes) % size for byte in range(size)))  # as a slot keeps it
    everything = (*block.codes, block.scale, block.minimum, *block.group_scales, *block.group_minimums)
    return Decoder(
        coding,
        block.transposed,
        codes=tuple(map(word_cpp, block.codes)),
        scale=cpp(block.scale) if block.scale else None,
        minimum=cpp(block.minimum) if block.minimum else None,
        group_scales=tuple(map(cpp, block.group_scales)),
        group_minimums=tuple(map(cpp, block.group_minimums)),
        books=frozenset().union(*map(books, everything)),
    )
