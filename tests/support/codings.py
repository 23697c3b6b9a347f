"""Descriptions of types that have no kernels, each hard in its own way, to hold the scheme to its claim."""

import gguf.quants
import numpy as np

from strata_compile.formats.coding import Coding, half, lookup
from strata_compile.formats.codings import CODINGS
from strata_compile.formats.models.synthetic import random_blocks

gguf.quants.IQ2_XXS.init_grid()
gguf.quants.IQ1_M.init_grid()
IQ2_GRID = gguf.quants.IQ2_XXS.grid.astype(np.int8).ravel()
IQ1_GRID = gguf.quants.IQ1_M.grid.astype(np.int8).ravel()
SIGN_BITS = np.unpackbits(np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8), bitorder="little")
SIGNS = 1 - 2 * SIGN_BITS.astype(np.int8)
IQ4_VALUES = np.array(gguf.quants.IQ4_NL.kvalues, np.int8)
FP4_VALUES = np.array(gguf.quants.MXFP4.kvalues, np.int8)
FP4_SCALES = np.exp2(np.arange(256) - 128.0).astype(np.float32)


def first_half(b):
    return half(b[0] | b[1] << 8)


def q5_1_code(b, i):
    return b[8 + i % 16] >> i // 16 * 4 & 15 | (b[4 + i // 8] >> i % 8 & 1) << 4


def q5_1_minimum(b):
    return 0 - half(b[2] | b[3] << 8)


def q2_k_code(b, i):
    return b[16 + i // 128 * 32 + i % 32] >> i // 32 % 4 * 2 & 3


def q2_k_scale(b):
    return half(b[80] | b[81] << 8)


def q2_k_minimum(b):
    return half(b[82] | b[83] << 8)


def q2_k_group_scale(b, g):
    return b[g] & 15


def q2_k_group_minimum(b, g):
    return b[g] >> 4


def q3_k_code(b, i):
    return b[32 + i // 128 * 32 + i % 32] >> i // 32 % 4 * 2 & 3 | (b[i % 32] >> i // 32 & 1) << 2


def q3_k_scale(b):
    return half(b[108] | b[109] << 8)


def q3_k_group_scale(b, g):
    return (b[96 + g % 8] >> g // 8 * 4 & 15 | (b[104 + g % 4] >> g // 4 * 2 & 3) << 4) - 32


def iq4_xs_code(b, i):
    return lookup(b[8 + i // 32 * 16 + i % 16] >> i // 16 % 2 * 4 & 15, IQ4_VALUES)


def iq4_xs_group_scale(b, g):
    return (b[4 + g // 2] >> g % 2 * 4 & 15 | (b[2 + g // 4] >> g % 4 * 2 & 3) << 4) - 32


def mxfp4_code(b, i):
    return lookup(b[1 + i % 16] >> i // 16 * 4 & 15, FP4_VALUES)


def mxfp4_scale(b):
    return lookup(b[0], FP4_SCALES)


def iq2_xxs_code(b, i):
    at = 2 + i // 32 * 8
    signs = (b[at + 4] | b[at + 5] << 8 | b[at + 6] << 16 | b[at + 7] << 24) >> i // 8 % 4 * 7 & 127
    return lookup(b[at + i // 8 % 4] * 8 + i % 8, IQ2_GRID) * lookup(signs * 8 + i % 8, SIGNS)


def iq2_xxs_scale(b):
    return half(b[0] | b[1] << 8) * 0.125


def iq2_xxs_group_scale(b, g):
    return 2 * (b[9 + g * 8] >> 4) + 1


def iq1_m_code(b, i):
    high = b[32 + i // 16] >> i // 8 % 2 * 4
    return 8 * lookup((b[i // 8] | (high & 7) << 8) * 8 + i % 8, IQ1_GRID) + 1 - 2 * (high >> 3 & 1)


def iq1_m_scale(b):
    return half(b[49] >> 4 | b[51] & 0xF0 | (b[53] & 0xF0) << 4 | (b[55] & 0xF0) << 8) * 0.125


def iq1_m_group_scale(b, g):
    return 2 * ((b[48 + g // 4 * 2] | b[49 + g // 4 * 2] << 8) >> g % 4 * 3 & 7) + 1


HARD_CODINGS = (
    Coding("Q5_1", 32, 24, q5_1_code, first_half, minimum=q5_1_minimum, lead_bytes=8),
    Coding("Q2_K", 256, 84, q2_k_code, q2_k_scale, 0, q2_k_minimum, 16, q2_k_group_scale, q2_k_group_minimum),
    Coding("Q3_K", 256, 110, q3_k_code, q3_k_scale, 4, group_weights=16, group_scale=q3_k_group_scale),
    Coding("IQ4_XS", 256, 136, iq4_xs_code, first_half, group_scale=iq4_xs_group_scale, lead_bytes=8),
    Coding("MXFP4", 32, 17, mxfp4_code, mxfp4_scale, lead_bytes=1),
    Coding("IQ2_XXS", 256, 66, iq2_xxs_code, iq2_xxs_scale, group_scale=iq2_xxs_group_scale, lead_bytes=2),
    Coding("IQ1_M", 256, 56, iq1_m_code, iq1_m_scale, group_weights=16, group_scale=iq1_m_group_scale),
)
ALL_CODINGS = (*CODINGS.values(), *HARD_CODINGS)


def sample_blocks(coding, count):
    """[count, block bytes] of random bits. Without bit 6 in odd bytes of floats, none is infinite or huge."""
    rng = np.random.default_rng(coding.block_bytes)
    if coding.name in CODINGS:
        weights_each = 1 if coding.quantised else coding.block_weights
        return random_blocks(coding.name, count * weights_each, 0.02, rng).reshape(count, -1)
    blocks = rng.integers(0, 256, (count, coding.block_bytes), np.uint8)
    exponents = {"Q5_1": [1, 3], "Q2_K": [81, 83], "Q3_K": [109], "IQ1_M": [55]}.get(coding.name, [1])
    blocks[:, exponents] &= 0xBF
    if coding.name == "MXFP4":
        blocks[:, 0] = rng.integers(118, 130, count)
    return blocks
