"""How a weight type is described, once, for every kernel of every back end.

A description is a few plain functions of a block's bytes. Both back ends call them on symbolic bytes
(tracing.py) to learn which bits go where. They may therefore compute anything from the index, but from the
bytes only with `>>`, `<<`, `&`, `|`, `+`, `-`, `*` and the primitives below. Integers have 32 bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

Block = Any  # a sequence of bytes, real or symbolic
Value = Any  # what comes of them

PART_WEIGHTS = 32  # activations are quantised in parts of this many, so a block is whole parts


def in_order(i: int) -> int:
    return i


@dataclass(frozen=True)
class Coding:
    """Weight i of a block, which lies in group g = i // group_weights, is

        scale * group_scale(g) * (code(i) - bias) - minimum * group_minimum(g)

    Codes fit an int8, and the two group factors are small integers. A type has a bias or a minimum, never
    both. In a float type, which has no scale, the code is the weight.

    Kernels decode four codes at once, and put code i of a part, and its activation, at `place(i)`. That may
    move and flip the five bits of i, within a group. It affects speed alone.
    """

    name: str
    block_weights: int
    block_bytes: int
    code: Callable[[Block, int], Value]
    scale: Callable[[Block], Value] | None = None
    bias: int = 0
    minimum: Callable[[Block], Value] | None = None
    group_weights: int = PART_WEIGHTS  # or half of it
    group_scale: Callable[[Block, int], Value] | None = None
    group_minimum: Callable[[Block, int], Value] | None = None
    lead_bytes: int = 0  # a slot moves these to the block's end, so that the codes start on a word
    place: Callable[[int], int] = in_order

    @property
    def quantised(self) -> bool:
        return self.scale is not None


@singledispatch
def half(bits: Value) -> Value:
    """The float16 with these 16 bits."""
    return float(np.uint16(bits).view(np.float16))


@singledispatch
def single(bits: Value) -> Value:
    """The float32 with these 32 bits."""
    return float(np.uint32(bits).view(np.float32))


@singledispatch
def signed(byte: Value) -> Value:
    """The int8 with these 8 bits."""
    return (byte ^ 128) - 128


@singledispatch
def e4m3(byte: Value) -> Value:
    """The FP8 number with these 8 bits. What a kernel makes of its two NaN is left open."""
    return 256 * half((byte & 127) << 7 | (byte & 128) << 8)


@singledispatch
def ones(bits: Value) -> Value:
    """How many bits are set."""
    return bits.bit_count()


@singledispatch
def lookup(index: Value, book: NDArray[np.uint32]) -> Value:
    """A word of a code book. It is a read of memory, so a word should serve several codes."""
    return book[index].item()


@singledispatch
def pick(index: Value, table: tuple[int, ...]) -> Value:
    """A code from a table of 8 or 16, which kernels keep in registers."""
    return table[index]


@singledispatch
def negated(size: Value, sign: Value) -> Value:
    """A code: a byte of a code book, from 1 to 63, negated where the sign bit is set."""
    return -size if sign else size
