"""The weight types that have kernels."""

from strata_compile.formats.coding import Block, Coding, Value, half, signed, single


def _leading_half(block: Block) -> Value:
    return half(block[0] | block[1] << 8)


def _second_half(block: Block) -> Value:
    return half(block[2] | block[3] << 8)


def _f16_weight(block: Block, i: int) -> Value:
    return half(block[2 * i] | block[2 * i + 1] << 8)


def _bf16_weight(block: Block, i: int) -> Value:
    return single(block[2 * i] << 16 | block[2 * i + 1] << 24)


def _q2_0_code(block: Block, i: int) -> Value:
    return block[2 + i // 4] >> i % 4 * 2 & 3


def _q4_0_code(block: Block, i: int) -> Value:
    return block[2 + i % 16] >> i // 16 * 4 & 15


def _q8_0_code(block: Block, i: int) -> Value:
    return signed(block[2 + i])


def _q4_k_code(block: Block, i: int) -> Value:
    return block[16 + i // 64 * 32 + i % 32] >> i // 32 % 2 * 4 & 15


# Q4_K packs sixteen 6-bit factors into bytes 4 to 15. The later groups borrow the top bits of the earlier.
def _q4_k_group_scale(block: Block, group: int) -> Value:
    if group < 4:
        return block[4 + group] & 63
    return block[8 + group] & 15 | block[group] >> 6 << 4


def _q4_k_group_minimum(block: Block, group: int) -> Value:
    if group < 4:
        return block[8 + group] & 63
    return block[8 + group] >> 4 | block[4 + group] >> 6 << 4


def _q6_k_code(block: Block, i: int) -> Value:
    low = block[i // 128 * 64 + i % 64] >> i // 64 % 2 * 4 & 15
    high = block[128 + i // 128 * 32 + i % 32] >> i // 32 % 4 * 2 & 3
    return low | high << 4


def _q6_k_scale(block: Block) -> Value:
    return half(block[208] | block[209] << 8)


def _q6_k_group_scale(block: Block, group: int) -> Value:
    return signed(block[192 + group])


CODINGS = {
    coding.name: coding
    for coding in (
        Coding("F16", 32, 64, _f16_weight),
        Coding("BF16", 32, 64, _bf16_weight),
        Coding("Q2_0", 64, 18, _q2_0_code, _leading_half, bias=1, lead_bytes=2),
        Coding("Q4_0", 32, 18, _q4_0_code, _leading_half, bias=8, lead_bytes=2),
        Coding("Q8_0", 32, 34, _q8_0_code, _leading_half, lead_bytes=2),
        Coding(
            "Q4_K",
            256,
            144,
            _q4_k_code,
            _leading_half,
            minimum=_second_half,
            group_scale=_q4_k_group_scale,
            group_minimum=_q4_k_group_minimum,
        ),
        Coding(
            "Q6_K",
            256,
            210,
            _q6_k_code,
            _q6_k_scale,
            bias=32,
            group_weights=16,
            group_scale=_q6_k_group_scale,
        ),
    )
}
