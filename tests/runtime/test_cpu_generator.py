import ctypes
import dataclasses

import numpy as np
import pytest

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.dtypes.dequantise import dequantise
from strata_compile.runtime.cpu.host import host_paths
from strata_compile.runtime.cpu.kernels import compiler
from strata_compile.runtime.cpu.kernels.generator import (
    BATCH,
    STRIP_ROWS,
    TILE,
    UNPACKED_BYTES,
    part_bytes,
    unpacked_blocks,
)
from strata_compile.runtime.diagnostics.reference import _round_to_int8
from support.codings import sample_blocks

COLUMNS = 512
PATHS = host_paths()
# Paths differ in their width, dot product and primitives, and these types use all of them.
ON_EVERY_PATH = ("F16", "BF16", "F8_BLOCK", "Q2_0", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "IQ3_XXS")
CASES = [
    pytest.param(coding, PATHS[0], marks=[pytest.mark.exhaustive] * (name not in ON_EVERY_PATH))
    for name, coding in CODINGS.items()
]
CASES += [
    pytest.param(CODINGS[name], path, marks=[pytest.mark.exhaustive] * (name not in ("F16", "Q4_K")))
    for name in ON_EVERY_PATH
    for path in PATHS[1:]
]
every_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)


def call(address, *arguments):
    numbers = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(numbers))(address)(*numbers)


def multiply(coding, path, raw, x, load=compiler.load_kernels):
    """A strip, at an odd address, times up to four vectors."""
    kernels, parts = load(coding, path), COLUMNS // 32
    prepared = np.zeros((len(x), parts * part_bytes(coding)), np.uint8)
    call(kernels.prepare, x, len(x) * parts, prepared)
    strip = np.concatenate([np.zeros(1, np.uint8), raw.ravel()])[1:]
    inputs, sums = np.array([row.ctypes.data for row in prepared]), np.zeros((BATCH, STRIP_ROWS), np.float32)
    call(kernels.multiply, strip, strip, COLUMNS // coding.block_weights, inputs, len(x), sums)
    return sums[: len(x)]


def random_strip(coding):
    return sample_blocks(coding, STRIP_ROWS * COLUMNS // coding.block_weights)


def random_x():
    return np.random.default_rng(0).standard_normal((BATCH, COLUMNS), np.float32)


def assert_matches_gguf(coding, path, raw, x):
    weights = dequantise(coding.name, raw.ravel()).reshape(STRIP_ROWS, COLUMNS).astype(np.float64)
    inputs = _round_to_int8(x) if coding.quantised else x
    bound = 2e-6 * np.abs(inputs) @ np.abs(weights).T
    assert (np.abs(multiply(coding, path, raw, x) - inputs @ weights.T) <= bound).all()


@pytest.mark.parametrize(("coding", "path"), CASES, ids=lambda each: each.name)
def test_a_strip_matches_gguf_and_a_batch_changes_no_bit(coding, path):
    raw, x = random_strip(coding), random_x()
    assert_matches_gguf(coding, path, raw, x)
    together = multiply(coding, path, raw, x)
    for count in (1, 2, 3):
        np.testing.assert_array_equal(multiply(coding, path, raw, x[-count:]), together[-count:])


@pytest.mark.parametrize(("coding", "path"), CASES, ids=lambda each: each.name)
def test_an_unpacked_strip_gives_the_same_bits_and_the_weights_themselves(coding, path):
    raw, kernels, count = random_strip(coding), compiler.load_kernels(coding, path), 2 * TILE + 2
    x = np.random.default_rng(0).standard_normal((count, COLUMNS), np.float32)
    prepared = np.zeros((count, COLUMNS // 32 * part_bytes(coding)), np.uint8)
    call(kernels.prepare, x, x.size // 32, prepared)
    inputs, sums = np.array([row.ctypes.data for row in prepared]), np.full((count, STRIP_ROWS), np.nan, "f")
    unpacked, first_row = np.zeros(2 * UNPACKED_BYTES, np.uint8), np.zeros(COLUMNS, np.float32)
    rows, blocks = raw.reshape(STRIP_ROWS, -1), unpacked_blocks(coding)
    parts = blocks * coding.block_weights // 32
    for n in range(COLUMNS // 32 // parts):
        call(kernels.unpack, rows[0, n * blocks * coding.block_bytes :], rows.shape[1], blocks, unpacked)
        call(kernels.accumulate, unpacked, parts, inputs, n * parts * part_bytes(coding), count, sums, raw, 0)
        call(kernels.extract, unpacked, parts, first_row[32 * n * parts :])
    assert not unpacked[UNPACKED_BYTES:].any()
    np.testing.assert_array_equal(sums, [multiply(coding, path, raw, row[None])[0] for row in x])
    weights = dequantise(coding.name, rows[0])
    np.testing.assert_allclose(first_row, weights, rtol=0, atol=2e-7 * np.abs(weights).max())


@every_path
@pytest.mark.parametrize("name", ["Q2_0", "Q4_0", "Q8_0", "Q4_K", "Q6_K"])
@pytest.mark.sweep(name=["Q8_0", "Q4_K"])
def test_the_largest_products_do_not_saturate(name, path):
    coding, x = CODINGS[name], np.repeat(np.float32([[1], [-1]]), COLUMNS, axis=1)
    factors = {"Q4_K": slice(0, 4), "Q6_K": slice(208, 210)}.get(name, slice(0, 2))
    for byte in (0x7F, 0x80, 0xFF):
        raw = np.full_like(random_strip(coding), byte)
        raw[:, factors] = random_strip(coding)[:, factors]
        assert_matches_gguf(coding, path, raw, x)


@every_path
@pytest.mark.parametrize(
    "name", ["MXFP4", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("Q5_0", "IQ4_NL", "IQ3_XXS"))]
)
def test_tables_and_books_do_not_saturate(name, path):
    coding, x = CODINGS[name], np.repeat(np.float32([[1], [-1]]), COLUMNS, axis=1)
    for byte in (0x00, 0x77, 0xFF):
        raw = random_strip(coding)
        raw[:, 2:] = byte
        assert_matches_gguf(coding, path, raw, x)


@every_path
def test_ties_round_to_even_and_special_values_carry_through(path):
    coding, x = CODINGS["Q4_K"], random_x()
    raw = random_strip(coding)
    x[0] = np.resize([127, *np.arange(-15, 16) + 0.5], COLUMNS)
    x[1] = 0
    assert_matches_gguf(coding, path, raw, x[:2])
    x[2, 100], x[3, 200] = np.nan, np.inf
    assert np.isnan(multiply(coding, path, raw, x)[2:]).all()


@every_path
def test_float16_is_read_exactly_from_subnormals_to_nan(path):
    x = np.eye(1, COLUMNS, dtype=np.float32)
    raw = np.zeros((STRIP_ROWS, COLUMNS), np.uint16)
    for bits in np.arange(0, 1 << 16, 16, dtype=np.uint16).reshape(-1, STRIP_ROWS):
        raw[:, 0] = bits
        product = multiply(CODINGS["F16"], path, raw.view(np.uint8), x)
        np.testing.assert_array_equal(product[0], bits.view(np.float16).astype(np.float32))


class TestCache:
    coding, load = CODINGS["Q4_0"], staticmethod(compiler.load_kernels.__wrapped__)

    @pytest.fixture
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("STRATA_CACHE_DIR", str(tmp_path / "cache"))
        return tmp_path / "cache"

    def product(self, coding=coding):
        return multiply(coding, PATHS[0], random_strip(self.coding), random_x(), self.load)

    def test_a_second_load_generates_nothing(self, folder, monkeypatch):
        first = self.product()
        monkeypatch.delattr(compiler, "generate")
        np.testing.assert_array_equal(self.product(), first)

    def test_a_damaged_entry_is_replaced(self, folder):
        first = self.product()
        (entry,) = folder.iterdir()
        whole = entry.read_bytes()
        entry.write_bytes(whole[:-100] + bytes(100))
        np.testing.assert_array_equal(self.product(), first)
        assert entry.read_bytes() == whole

    @pytest.mark.parametrize("change", [{"bias": 7}, {"code": lambda block, i: block[2 + i % 16] & 15}])
    def test_a_changed_description_is_compiled_anew(self, folder, change):
        assert not np.allclose(self.product(), self.product(dataclasses.replace(self.coding, **change)))

    def test_a_folder_that_cannot_be_written_only_warns(self, folder):
        folder.write_text("not a folder")
        with pytest.warns(UserWarning, match="STRATA_CACHE_DIR"):
            assert self.product().any()
