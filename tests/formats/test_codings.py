import numpy as np
import pytest

from strata_compile.formats.quant import TYPES_BY_NAME
from strata_compile.runtime.dequantise import dequantise
from support.codings import ALL_CODINGS, sample_blocks


def weight(coding, block, i):
    """The formula in Coding's docstring, to the letter."""
    if not coding.quantised:
        return coding.code(block, i)
    group = i // coding.group_weights
    factors = [rule(block, group) if rule else 1 for rule in (coding.group_scale, coding.group_minimum)]
    minimum = coding.minimum(block) if coding.minimum else 0
    assert -128 <= coding.code(block, i) <= 127
    return coding.scale(block) * factors[0] * (coding.code(block, i) - coding.bias) - minimum * factors[1]


@pytest.mark.parametrize("coding", ALL_CODINGS, ids=lambda coding: coding.name)
def test_a_description_gives_ggufs_weights(coding):
    assert TYPES_BY_NAME[coding.name].size_bytes(coding.block_weights) == coding.block_bytes
    blocks = sample_blocks(coding, 8)
    described = [weight(coding, block, i) for block in blocks.tolist() for i in range(coding.block_weights)]
    expected = dequantise(coding.name, blocks.ravel())
    np.testing.assert_allclose(described, expected, atol=1e-6 * np.abs(expected).max())


def test_q2_0_is_code_minus_one_times_d_from_the_low_bits_up():
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11_10_01_00] + [0b01_01_01_01] * 15), np.uint8)
    assert dequantise("Q2_0", block).tolist() == [-0.5, 0, 0.5, 1] + [0] * 60
