"""Types with blocks of 256 codes, and a small integer scale for each group of them."""

from strata_compile.formats.codings.coding import Block, Coding, Value, pick, signed
from strata_compile.formats.codings.fields import as_nibbles_lie, half_at, nibble, values_of


def _one_bit(block: Block, at: int, i: int) -> Value:
    return block[at + i % 32] >> i // 32 & 1


def _two_bits(block: Block, at: int, i: int) -> Value:
    return block[at + i // 128 * 32 + i % 32] >> i // 32 % 4 * 2 & 3


def _four_bits(block: Block, at: int, i: int) -> Value:
    return block[at + i // 64 * 32 + i % 32] >> i // 32 % 2 * 4 & 15


def _q2_k_code(block: Block, i: int) -> Value:
    return _two_bits(block, 16, i)


def _q2_k_group_scale(block: Block, group: int) -> Value:
    return block[group] & 15


def _q2_k_group_minimum(block: Block, group: int) -> Value:
    return block[group] >> 4


def _q3_k_code(block: Block, i: int) -> Value:
    return _two_bits(block, 32, i) | _one_bit(block, 0, i) << 2


def _q3_k_group_scale(block: Block, group: int) -> Value:
    low = block[96 + group % 8] >> group // 8 * 4 & 15
    high = block[104 + group % 4] >> group // 4 * 2 & 3
    return (low | high << 4) - 32


def _q4_k_code(block: Block, i: int) -> Value:
    return _four_bits(block, 16, i)


# Q4_K and Q5_K pack sixteen 6-bit factors into bytes 4 to 15. Later groups borrow earlier ones' top bits.
def _q4_k_group_scale(block: Block, group: int) -> Value:
    if group < 4:
        return block[4 + group] & 63
    return block[8 + group] & 15 | block[group] >> 6 << 4


def _q4_k_group_minimum(block: Block, group: int) -> Value:
    if group < 4:
        return block[8 + group] & 63
    return block[8 + group] >> 4 | block[4 + group] >> 6 << 4


def _q5_k_code(block: Block, i: int) -> Value:
    return _four_bits(block, 48, i) | _one_bit(block, 16, i) << 4


def _q6_k_code(block: Block, i: int) -> Value:
    low = block[i // 128 * 64 + i % 64] >> i // 64 % 2 * 4 & 15
    return low | _two_bits(block, 128, i) << 4


def _q6_k_group_scale(block: Block, group: int) -> Value:
    return signed(block[192 + group])


def _iq4_xs_code(block: Block, i: int) -> Value:
    return pick(nibble(block, 8 + i // 32 * 16, i), values_of("IQ4_NL"))


def _iq4_xs_group_scale(block: Block, group: int) -> Value:
    low = block[4 + group // 2] >> group % 2 * 4 & 15
    high = block[2 + group // 4] >> group % 4 * 2 & 3
    return (low | high << 4) - 32


FAMILY = (
    Coding(
        "Q2_K",
        256,
        84,
        _q2_k_code,
        half_at(80),
        minimum=half_at(82),
        group_weights=16,
        group_scale=_q2_k_group_scale,
        group_minimum=_q2_k_group_minimum,
    ),
    Coding(
        "Q3_K", 256, 110, _q3_k_code, half_at(108), bias=4, group_weights=16, group_scale=_q3_k_group_scale
    ),
    Coding(
        "Q4_K",
        256,
        144,
        _q4_k_code,
        half_at(0),
        minimum=half_at(2),
        group_scale=_q4_k_group_scale,
        group_minimum=_q4_k_group_minimum,
    ),
    Coding(
        "Q5_K",
        256,
        176,
        _q5_k_code,
        half_at(0),
        minimum=half_at(2),
        group_scale=_q4_k_group_scale,
        group_minimum=_q4_k_group_minimum,
    ),
    Coding(
        "Q6_K", 256, 210, _q6_k_code, half_at(208), bias=32, group_weights=16, group_scale=_q6_k_group_scale
    ),
    Coding(
        "IQ4_XS",
        256,
        136,
        _iq4_xs_code,
        half_at(0),
        group_scale=_iq4_xs_group_scale,
        lead_bytes=8,
        place=as_nibbles_lie,
    ),
)
