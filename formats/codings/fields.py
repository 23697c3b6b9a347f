"""What the descriptions of several families share."""

from collections.abc import Callable
from functools import cache

from strata_compile.formats.codings.coding import Block, Value, half


def uint16(block: Block, at: int) -> Value:
    return block[at] | block[at + 1] << 8


def uint32(block: Block, at: int) -> Value:
    return uint16(block, at) | uint16(block, at + 2) << 16


def half_at(at: int, times: float = 1) -> Callable[[Block], Value]:
    def read(block: Block) -> Value:
        value = half(uint16(block, at))
        return value if times == 1 else value * times

    return read


def nibble(block: Block, at: int, i: int) -> Value:
    """Of 32 in 16 bytes: first the low ones, then the high."""
    return block[at + i % 16] >> i // 16 % 2 * 4 & 15


def as_nibbles_lie(i: int) -> int:
    return i % 16 * 2 + i // 16


@cache
def values_of(type_name: str) -> tuple[int, ...]:
    """What the 16 codes of a non-linear type stand for."""
    from gguf import quants

    return tuple(getattr(quants, type_name).kvalues)
