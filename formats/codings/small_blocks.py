"""Types with one scale for a block of 32 or 64 weights."""

from strata_compile.formats.codings.coding import Block, Coding, Value, pick, signed, single
from strata_compile.formats.codings.fields import as_nibbles_lie, half_at, nibble, uint32, values_of

_MXFP4_BIAS = 12  # a table without negative codes takes fewer instructions


def _q2_0_code(block: Block, i: int) -> Value:
    return block[2 + i // 4] >> i % 4 * 2 & 3


def _q2_0_place(i: int) -> int:
    return i // 16 * 16 + i % 4 * 4 + i // 4 % 4


def _q4_0_code(block: Block, i: int) -> Value:
    return nibble(block, 2, i)


def _q4_1_code(block: Block, i: int) -> Value:
    return nibble(block, 4, i)


def _five_bits(block: Block, at: int, i: int) -> Value:
    """The product moves four neighbouring fifth bits to a byte each."""
    fifths = (uint32(block, at) >> i // 4 * 4 & 15) * 0x02040810
    return nibble(block, at + 4, i) | fifths >> i % 4 * 8 & 16


def _q5_0_code(block: Block, i: int) -> Value:
    return _five_bits(block, 2, i)


def _q5_1_code(block: Block, i: int) -> Value:
    return _five_bits(block, 4, i)


def _q8_0_code(block: Block, i: int) -> Value:
    return signed(block[2 + i])


def _iq4_nl_code(block: Block, i: int) -> Value:
    return pick(nibble(block, 2, i), values_of("IQ4_NL"))


def _mxfp4_code(block: Block, i: int) -> Value:
    return pick(nibble(block, 1, i), tuple(value + _MXFP4_BIAS for value in values_of("MXFP4")))


def _mxfp4_scale(block: Block) -> Value:
    """The least exponent gives 0, not 2⁻¹²⁸. The greatest, which the format reserves, gives infinity."""
    return single(block[0] << 23) * 0.5


FAMILY = (
    Coding("Q2_0", 64, 18, _q2_0_code, half_at(0), bias=1, lead_bytes=2, place=_q2_0_place),
    Coding("Q4_0", 32, 18, _q4_0_code, half_at(0), bias=8, lead_bytes=2),
    Coding("Q4_1", 32, 20, _q4_1_code, half_at(0), minimum=half_at(2, times=-1.0), lead_bytes=4),
    Coding("Q5_0", 32, 22, _q5_0_code, half_at(0), bias=16, lead_bytes=6),
    Coding("Q5_1", 32, 24, _q5_1_code, half_at(0), minimum=half_at(2, times=-1.0), lead_bytes=8),
    Coding("Q8_0", 32, 34, _q8_0_code, half_at(0), lead_bytes=2),
    Coding("IQ4_NL", 32, 18, _iq4_nl_code, half_at(0), lead_bytes=2, place=as_nibbles_lie),
    Coding("MXFP4", 32, 17, _mxfp4_code, _mxfp4_scale, bias=_MXFP4_BIAS, lead_bytes=1, place=as_nibbles_lie),
)
