"""Sizes, rates and times as people write them, such as "16 GiB", "960 GB/s" and "10 us"."""

import re
from decimal import Decimal
from fractions import Fraction

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_AMOUNT, MOST_LATENCY_US

MIB = 2**20
GIB = 2**30

_BINARY = {"TiB": 2**40, "GiB": GIB, "MiB": MIB, "KiB": 2**10}
_DECIMAL = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}
_NUMBER_AND_UNIT = r"(?P<number>\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*(?:(?P<prefix>[kmgt])(?P<i>i)?)?b?"
_SIZE = re.compile(_NUMBER_AND_UNIT, re.IGNORECASE)
_RATE = re.compile(_NUMBER_AND_UNIT + r"(?:\s*/\s*s(?:ec)?|ps)?", re.IGNORECASE)
_BITS = re.compile(r"[KMGT]i?b")


def parse_size(value: object, *, always_binary: bool = False) -> int:
    """Bytes, from an integer or from text. With `always_binary` a GB is a GiB, as on a card's box."""
    return _parse(value, _SIZE, 1024 if always_binary else 1000, 'a size such as "16 GiB"')


def parse_rate(value: object) -> int:
    """Bytes per second, from an integer or from text."""
    if isinstance(value, str) and _BITS.search(value):
        raise InputError(
            f'{value!r} counts bits. Give bytes per second, an eighth of that: 10 Gbit/s is "1.25 GB/s".'
        )
    return _parse(value, _RATE, 1000, 'a rate such as "25 GB/s"')


def _parse(value: object, pattern: re.Pattern[str], plain_base: int, wanted: str) -> int:
    text = str(value).strip()
    if re.search(r"\d,\d", text):
        raise InputError(
            f"the comma in {value!r} could mark decimals or thousands. Use a point for decimals, "
            "and nothing for thousands."
        )
    match = pattern.fullmatch(text)
    if match is None:
        raise InputError(f"{value!r} is not {wanted}.")
    number = Fraction(match["number"])
    if match["prefix"] is not None:
        number *= (1024 if match["i"] else plain_base) ** ("kmgt".index(match["prefix"].lower()) + 1)
    elif number.denominator != 1:
        raise InputError(f"{value!r} needs a unit. Give {wanted}.")
    if number > MOST_AMOUNT:
        raise InputError(f"{value!r} is more than {exact_size(MOST_AMOUNT)}, the limit. Give {wanted}.")
    return int(number)


def parse_microseconds(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*(?:[u\u00b5\u03bc]s|(ms))", str(value).strip())
    if match is None or (time_us := float(match[1]) * (1000 if match[2] else 1)) > MOST_LATENCY_US:
        raise InputError(f'{value!r} is not a time such as "10 us", of {MOST_LATENCY_US // 10**6} s at most.')
    return time_us


def exact_size(size_bytes: int) -> str:
    """Text that `parse_size` reads back to the byte."""
    return _exact(size_bytes, _BINARY)


def exact_rate(bytes_per_s: int) -> str:
    """Text that `parse_rate` reads back to the byte."""
    return f"{_exact(bytes_per_s, _DECIMAL)}/s"


def exact_microseconds(time_us: float) -> str:
    """Text that `parse_microseconds` reads back exactly."""
    return f"{Decimal(repr(time_us)).normalize():f} us"


def _exact(amount: int, units: dict[str, int]) -> str:
    for name, unit in units.items():
        tenths, rest = divmod(amount * 10, unit)
        if tenths >= 10 and not rest:
            return f"{tenths // 10}.{tenths % 10}".removesuffix(".0") + f" {name}"
    return f"{amount} B"


def format_size(size_bytes: int) -> str:
    """A size rounded for reading, such as "3.17 GiB" or "700 MiB"."""
    for name, unit in _BINARY.items():
        if size_bytes >= unit:
            amount = size_bytes / unit
            return f"{amount:.{0 if amount >= 100 else 1 if amount >= 10 else 2}f} {name}"
    return f"{size_bytes} B"
