import numpy as np
import pytest

from strata_compile.formats.slot import Matrix, to_slot
from strata_compile.runtime.cpu import kernels
from strata_compile.runtime.reference import dequantise
from support.codings import ALL_CODINGS, sample_blocks


@pytest.mark.parametrize("coding", ALL_CODINGS, ids=lambda coding: coding.name)
def test_fill_then_the_identity_gives_ggufs_weights(coding):
    matrix = Matrix(coding, 32, 512, 0)
    raw = sample_blocks(coding, matrix.rows * matrix.row_blocks).ravel()
    slot = np.empty_like(raw)
    kernels.fill(matrix, raw, slot)
    np.testing.assert_array_equal(slot, to_slot([matrix], [raw]))

    expected = dequantise(coding.name, raw).reshape(32, 512).T
    product = kernels.multiply(matrix, slot, np.eye(512, dtype=np.float32))
    np.testing.assert_allclose(product, expected, atol=1e-6 * np.abs(expected).max())
