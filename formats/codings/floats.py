"""Types whose weights multiply float activations."""

from strata_compile.formats.codings.coding import Block, Coding, Value, e4m3, half, single
from strata_compile.formats.codings.fields import uint16, uint32


def _f32_weight(block: Block, i: int) -> Value:
    return single(uint32(block, 4 * i))


def _f16_weight(block: Block, i: int) -> Value:
    return half(uint16(block, 2 * i))


def _bf16_weight(block: Block, i: int) -> Value:
    return single(uint16(block, 2 * i) << 16)


def _f8_block_weight(block: Block, i: int) -> Value:
    return e4m3(block[i]) * single(uint32(block, 128))


FAMILY = (
    Coding("F32", 32, 128, _f32_weight),
    Coding("F16", 32, 64, _f16_weight),
    Coding("BF16", 32, 64, _bf16_weight),
    Coding("F8_BLOCK", 128, 132, _f8_block_weight),
)
