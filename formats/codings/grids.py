"""Types whose blocks of 256 hold the numbers of points in a grid, each of which gives eight or four codes.

A point of IQ1 or IQ2 is a word of eight nibbles. Each has a level in its two low bits, and a third bit from
the block completes an index into a table. A point of IQ3 is four bytes, which the block's signs negate.
Signs reach their nibbles or bytes by one multiplication, whose shifted copies of them do not overlap.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.codings.coding import (
    Block,
    Coding,
    Value,
    half,
    in_order,
    lookup,
    negated,
    ones,
    pick,
)
from strata_compile.formats.codings.fields import half_at, uint16, uint32

_COPIES_OF_7, _COPIES_OF_8 = 0x00204081, 0x08040201  # 7 bits apart, and 9


def _as_7_signs_land(i: int) -> int:
    return i // 8 * 8 + i % 4 * 2 + i // 4 % 2


def _as_8_signs_land(i: int) -> int:
    return _as_7_signs_land(i ^ 3)


def _backwards(i: int) -> int:
    return i ^ 3


def _grid(type_name: str) -> tuple[NDArray[Any], tuple[int, ...]]:
    """[points, codes], and the levels that occur in it, from the least."""
    from gguf import quants

    kind = getattr(quants, type_name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape), kind.grid_map


@cache
def _book(type_name: str, place: Callable[[int], int]) -> NDArray[np.uint32]:
    points, levels = _grid(type_name)
    count = points.shape[1]
    fields = points if count == 4 else np.searchsorted(levels, points)
    shifts = [place(i) * 32 // count for i in range(count)]
    return np.asarray((fields.astype(np.int64) << shifts).sum(axis=1), np.uint32)


@cache
def _iq1_table() -> tuple[int, ...]:
    """In eighths: each level moved up by one, then each moved down."""
    return tuple(8 * level + delta for delta in (1, -1) for level in (*_grid("IQ1_S")[1], 0))


@cache
def _iq2_table() -> tuple[int, ...]:
    return tuple(sign * level for sign in (1, -1) for level in (*_grid("IQ2_XXS")[1], 0))


def _index(point: Value, third_bits: Value, nibble: int) -> Value:
    return (point | third_bits & 0x44444444) >> nibble % 8 * 4 & 7


def _with_parity(signs: Value, shift: int) -> Value:
    """Seven signs, and an eighth that makes the count of set ones even, each in a nibble of its own."""
    return signs * (_COPIES_OF_7 << shift) + (ones(signs) << 28 + shift)


def _odd_scale(bits: Value) -> Value:
    return 2 * bits + 1


def _nibble_scales(at: int) -> Callable[[Block, int], Value]:
    return lambda block, group: _odd_scale(block[at + group // 2] >> group % 2 * 4 & 15)


def _iq1_code(point: Value, down: Value, i: int) -> Value:
    return pick(_index(lookup(point, _book("IQ1_S", in_order)), down * 0x44444444, i), _iq1_table())


def _iq1_s_code(block: Block, i: int) -> Value:
    high = uint16(block, 34 + i // 32 * 2)
    return _iq1_code(block[2 + i // 8] | (high >> i // 8 % 4 * 3 & 7) << 8, high >> 15, i)


def _iq1_s_group_scale(block: Block, group: int) -> Value:
    return _odd_scale(block[35 + 2 * group] >> 4 & 7)


def _iq1_m_code(block: Block, i: int) -> Value:
    high = block[32 + i // 16] >> i // 8 % 2 * 4
    return _iq1_code(block[i // 8] | (high & 7) << 8, high >> 3 & 1, i)


def _iq1_m_scale(block: Block) -> Value:
    return half(block[49] >> 4 | block[51] & 0xF0 | (block[53] & 0xF0) << 4 | (block[55] & 0xF0) << 8) * 0.125


def _iq1_m_group_scale(block: Block, group: int) -> Value:
    return _odd_scale(uint16(block, 48 + group // 4 * 2) >> group % 4 * 3 & 7)


def _iq2_code(type_name: str, point: Value, signs: Value, i: int) -> Value:
    levels = lookup(point, _book(type_name, _as_7_signs_land))
    return pick(_index(levels, _with_parity(signs, 2), _as_7_signs_land(i)), _iq2_table())


def _iq2_xxs_code(block: Block, i: int) -> Value:
    at, point = 2 + i // 32 * 8, i // 8 % 4
    return _iq2_code("IQ2_XXS", block[at + point], uint32(block, at + 4) >> 7 * point & 127, i)


def _iq2_xxs_group_scale(block: Block, group: int) -> Value:
    return _odd_scale(block[9 + 8 * group] >> 4)


def _iq2_xs_code(block: Block, i: int) -> Value:
    both = uint16(block, 2 + i // 8 * 2)
    return _iq2_code("IQ2_XS", both & 511, both >> 9, i)


def _iq2_s_code(block: Block, i: int) -> Value:
    point = block[2 + i // 8] | (block[66 + i // 32] >> i // 8 % 4 * 2 & 3) << 8
    levels, signs = lookup(point, _book("IQ2_S", _as_8_signs_land)), block[34 + i // 8] * _COPIES_OF_8
    return pick(_index(levels, signs >> 1, _as_8_signs_land(i)), _iq2_table())


def _iq3_code(sizes: Value, signs: Value, byte: int) -> Value:
    return negated(sizes >> byte % 4 * 8 & 255, signs >> byte % 4 * 8 + 7 & 1)


def _iq3_xxs_code(block: Block, i: int) -> Value:
    seven = uint32(block, 66 + i // 32 * 4) >> i // 8 % 4 * 7 & 127
    signs = _with_parity(seven, 3) if i & 4 else seven * (_COPIES_OF_7 << 7)
    return _iq3_code(lookup(block[2 + i // 4], _book("IQ3_XXS", in_order)), signs, i)


def _iq3_xxs_group_scale(block: Block, group: int) -> Value:
    return _odd_scale(block[69 + 4 * group] >> 4)


def _iq3_s_code(block: Block, i: int) -> Value:
    point = block[2 + i // 4] | (block[66 + i // 32] >> i // 4 % 8 & 1) << 8
    signs = block[74 + i // 8] * (_COPIES_OF_8 if i & 4 else _COPIES_OF_8 << 4)
    return _iq3_code(lookup(point, _book("IQ3_S", _backwards)), signs, _backwards(i))


_EIGHTHS, _QUARTERS = half_at(0, times=0.125), half_at(0, times=0.25)

FAMILY = (
    Coding("IQ1_S", 256, 50, _iq1_s_code, _EIGHTHS, group_scale=_iq1_s_group_scale, lead_bytes=2),
    Coding("IQ1_M", 256, 56, _iq1_m_code, _iq1_m_scale, group_weights=16, group_scale=_iq1_m_group_scale),
    Coding(
        "IQ2_XXS",
        256,
        66,
        _iq2_xxs_code,
        _EIGHTHS,
        group_scale=_iq2_xxs_group_scale,
        lead_bytes=2,
        place=_as_7_signs_land,
    ),
    Coding(
        "IQ2_XS",
        256,
        74,
        _iq2_xs_code,
        _EIGHTHS,
        group_weights=16,
        group_scale=_nibble_scales(66),
        lead_bytes=2,
        place=_as_7_signs_land,
    ),
    Coding(
        "IQ2_S",
        256,
        82,
        _iq2_s_code,
        _EIGHTHS,
        group_weights=16,
        group_scale=_nibble_scales(74),
        lead_bytes=2,
        place=_as_8_signs_land,
    ),
    Coding("IQ3_XXS", 256, 98, _iq3_xxs_code, _QUARTERS, group_scale=_iq3_xxs_group_scale, lead_bytes=2),
    Coding(
        "IQ3_S",
        256,
        110,
        _iq3_s_code,
        half_at(0),
        group_scale=_nibble_scales(106),
        lead_bytes=2,
        place=_backwards,
    ),
)
