import struct
from pathlib import Path

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.profile import read_profile
from support.plans import strp
from support.profile_files import parse_profile

GOOD = strp(2, 300, [(1, 299), (0, 0), (1, 299)])


def patched(offset, layout, value):
    data = bytearray(GOOD)
    struct.pack_into(layout, data, offset, value)
    return bytes(data)


def test_ranks_are_read_in_order(tmp_path):
    (tmp_path / "hot.strp").write_bytes(GOOD)
    profile = read_profile(tmp_path / "hot.strp")
    assert (profile.layers, profile.experts) == (2, 300)
    assert profile.pairs.tolist() == [[1, 299], [0, 0], [1, 299]]


def test_a_profile_may_have_more_slots_than_ranks():
    assert len(parse_profile(patched(16, "<I", 600), Path("hot.strp")).pairs) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a profile"),
        (b"layer,other\n", "not a profile"),
        (GOOD[:10], "cut short inside its header"),
        (GOOD[:30], "cut short, with 30 bytes instead of 2,436"),
        (GOOD[:-1], "cut short"),
        (GOOD + b"\0", "too long"),
        (patched(4, "<I", 2), "version 2"),
        (patched(16, "<I", 2), "3 ranks for 2 slots"),
        (patched(28, "<H", 2), "rank 1 names expert 0 of layer 2"),
        (patched(26, "<H", 300), "rank 0 names expert 300 of layer 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(data, message):
    with pytest.raises(InputError, match=f"^hot.strp.*{message}"):
        parse_profile(data, Path("hot.strp"))
