"""Spells the expressions of a traced type in C++, over the 32-bit words `w` of a block."""

from dataclasses import dataclass

from strata_compile.formats.tracing import Bits, Formula, Lookup, Symbol, Term

_PATTERNS = {
    "+": "({} + {})",
    "-": "({} - {})",
    "*": "({} * {})",
    "half": "half_from_bits({})",
    "single": "float_from_bits({})",
    "pack": "pack({}, {}, {}, {})",
}


@dataclass(frozen=True)
class CppBook:
    name: str
    cpp_type: str
    entries: tuple[float, ...]


def cpp(value: Symbol | float) -> str:
    """As an int or a float."""
    match value:
        case Bits(is_int8=is_int8):
            return f"int(int8({word_cpp(value)}))" if is_int8 else f"int({word_cpp(value)})"
        case Lookup(book, index):
            return f"{book.name}[{cpp(index)}]"
        case Formula(operator, operands):
            spell = word_cpp if operator in ("half", "single") else cpp
            return _PATTERNS[operator].format(*map(spell, operands))
    assert not isinstance(value, Symbol)
    return literal(value)


def word_cpp(value: Symbol | float) -> str:
    """Like `cpp`, but bit fields stay unsigned."""
    if not isinstance(value, Bits):
        return cpp(value)
    terms = [_term(term) for term in value.terms]
    return terms[0] if len(terms) == 1 else " | ".join(f"({term})" for term in terms)


def literal(number: float) -> str:
    return str(number) if isinstance(number, int) else f"{number!r}f"


def books(value: Symbol | float | None) -> frozenset[CppBook]:
    """Those that an expression looks into."""
    match value:
        case Lookup(book, index):
            return books(index) | {CppBook(book.name, "int8" if book.is_int8 else "float", book.entries)}
        case Formula(operands=operands):
            return frozenset().union(*map(books, operands))
    return frozenset()


def _term(term: Term) -> str:
    distance = term.distance
    shift = "" if distance == 0 else f" >> {distance}" if distance > 0 else f" << {-distance}"
    return f"w[{term.word}]{shift}" + ("" if term.mask == 0xFFFFFFFF else f" & {term.mask:#x}u")
