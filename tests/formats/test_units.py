import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_compile.formats.errors import InputError
from strata_compile.formats.units import GIB, exact_rate, exact_size, format_size, parse_rate, parse_size


@pytest.mark.parametrize(
    ("value", "size_bytes"),
    [
        (4096, 4096),
        (9e9, 9 * 10**9),
        ("4096", 4096),
        ("4096 B", 4096),
        ("16 GiB", 16 * GIB),
        (" 16gib ", 16 * GIB),
        ("16\u00a0GiB", 16 * GIB),
        ("1.5 TiB", 1536 * GIB),
        ("9 GB", 9 * 10**9),
        ("0.1G", 10**8),
    ],
)
def test_sizes(value, size_bytes):
    assert parse_size(value) == size_bytes


@pytest.mark.parametrize("value", [-1, True, 23.5, "", "GiB", "-1 GiB", "16 GB/s", "16 gigs", "1,5 GiB", [1]])
def test_what_is_not_a_size_is_quoted_back(value):
    with pytest.raises(InputError) as error:
        parse_size(value)
    assert repr(value) in str(error.value)


@pytest.mark.parametrize("value", ["25 GB/s", "25GBps", "25 gb/s", "0.025 TB / s", 25_000_000_000])
def test_rates(value):
    assert parse_rate(value) == 25 * 10**9


@pytest.mark.parametrize("value", ["25 Gb/s", "25 Gbps"])
def test_bits_are_not_taken_for_bytes(value):
    with pytest.raises(InputError, match="counts bits"):
        parse_rate(value)


@settings(derandomize=True, database=None)
@given(st.integers(0, 5000), st.sampled_from([1, 2**9, 2**20, 2**29, 10**8, 10**9]))
def test_exact_text_reads_back(count, unit):
    amount = count * unit
    assert parse_size(exact_size(amount)) == amount
    assert parse_size(exact_size(amount), always_binary=True) == amount
    assert parse_rate(exact_rate(amount)) == amount


def test_sizes_are_shown_to_three_figures():
    sizes = [0, 1023, 700 << 20, 3_400_000_000, 24 * GIB]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "700 MiB", "3.17 GiB", "24.0 GiB"]
