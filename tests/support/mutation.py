"""Seeded damage to files of any format, and what every parser must make of it."""

import os
import re
import tracemalloc
import warnings
from contextlib import contextmanager

import numpy.ma  # noqa: F401 - or its import at first use would count as what a refusal allocates
import pytest

from strata_compile.formats.errors import InputError

SCALE = int(os.environ.get("STRATA_FUZZ_SCALE", "1"))  # for a longer run by hand

_WORDS = [0, 1, 2, 255, 256, 257, 1023, 1024, 65535, 65536, 2**24, 2**31 - 1, 2**31, 2**32 - 1]
_NUMBERS = [*map(str, _WORDS), "-1", "-2", "0.5", "1e3", "1e308", "1e-320", "1e999", "9" * 19, "9" * 5000]
_NUMBERS += ["nan", "NaN", "inf", "Infinity", "-Infinity", "0x" + "f" * 5000, "", "\u0663", "\u00b2"]
_TOKENS = ["true", "null", "[]", "{}", "[[]]", '""', '"', "\\", '"\\u0000"', '"\\ud800"', "1979-05-27", "#"]
_TOKENS += [",", ";", ".", "\n", "\r", "\0", "\x7f", "\ufeff", "\U0001f600", "N/A", "...", "<a>", "&a;"]


def mutated(data, random):
    """With one to three changes: to bytes, binary words, numbers, other tokens or lines."""
    for _ in range(random.choice([1, 1, 2, 3])):
        data = random.choice([_bytes, _word, _number, _number, _token, _lines])(data, random)
    return data


def _bytes(data, random):
    start, stop = sorted(random.randint(0, len(data)) for _ in range(2))
    noise = random.randbytes(random.randint(1, 4))
    return random.choice(
        [
            data[:start],
            data[:start] + data[stop:],
            data[:stop] + data[start:],
            data[:start] + noise + data[start:],
            data[:start] + noise + data[start + len(noise) :],
        ]
    )


def _word(data, random):
    start = random.randint(0, len(data)) // (step := random.choice([1, 4])) * step
    return data[:start] + random.choice(_WORDS).to_bytes(4, "little") + data[start + 4 :]


def _number(data, random):
    return _replaced(data, rb"\d+", _NUMBERS, random)


def _token(data, random):
    pattern = rb'"[^"\n]*"|\w+|\S'
    own = [token.decode("latin-1") for token in re.findall(pattern, data)]
    return _replaced(data, pattern, random.choice([own, _TOKENS, _NUMBERS]), random)


def _replaced(data, pattern, choices, random):
    if not (matches := list(re.finditer(pattern, data))):
        return data
    match = random.choice(matches)
    return data[: match.start()] + random.choice(choices).encode() + data[match.end() :]


def _lines(data, random):
    lines = data.splitlines(keepends=True) or [b""]
    lines[random.randrange(len(lines))] = random.choice(lines) * random.randint(0, 2)
    return b"".join(lines)


def outcome(function, *arguments, naming=""):
    """The result, or None for a clear refusal. Any warning but the project's own is a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", re.escape(naming) or "(?!)", UserWarning)
        try:
            return function(*arguments)
        except InputError as error:
            assert str(error).startswith(naming)
            assert len(str(error)) < 1500
            return None


@contextmanager
def refused(message, most_mib):
    """Expects the refusal, after no more than so much was allocated at once."""
    with pytest.raises(InputError, match=message):
        tracemalloc.start()
        try:
            yield
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert peak <= most_mib << 20
