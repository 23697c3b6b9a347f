"""Past a limit a profile is refused by name, and in little memory."""

import base64
import gzip
import json
import struct
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import pytest

from strata_compile.formats.disk import gzipped
from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles import profile_file
from strata_compile.formats.profiles.profile import read_profile
from strata_compile.formats.units import GIB, MIB
from strata_compile.planner.routing.mixture import merge
from support.mutation import refused
from support.profile_files import TENSOR, dump, mct, npy, parse_profile, pt

HEADER = b"seq,pos,layer,e0\n"
STORAGE = np.arange(12, dtype="<i4").tobytes()


def npy_claiming(shape):
    return npy([[[1]]]).replace(b"(1, 1, 1), }".ljust(40), f"{shape}, }}".ljust(40).encode())


def pt_claiming(size_bytes):
    """The directory's last record is the storage's."""
    data = bytearray(pt(TENSOR, STORAGE, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.rfind(b"PK\1\2") + 24, size_bytes)
    return bytes(data)


SMALL_FILES = {
    "4,294,967,295 layers × 0 experts": lambda: b"STRP" + struct.pack("<5I", 1, 2**32 - 1, 0, 0, 0),
    "2,000,000 ranks, and the limit": lambda: b"STRP" + struct.pack("<5I", 1, 1, 1, 2**31, 2_000_000),
    "4,000,000,000 groups": lambda: mct()[:12] + struct.pack("<I", 4 * 10**9),
    "1,000 layers × 60,001 experts": lambda: dump((999, [60_000])),
    "10,000 layers × 2 experts": lambda: b'{"9999,1": 1}',
    "1 layers × 100,000 experts": lambda: b'{"0,99999": 1}',
    "2,001 layers × 1 experts": lambda: b'{"layer_2000": [0]}',
    "1,025 layers × 1 experts": lambda: json.dumps({"layers": [{"heat": [1]}] * 1025}).encode(),
    "up to 9,007,199,254,740,992": lambda: b'{"logical_count": [[1e308, 1e308]]}',
    "only 2,256 ids for 2,001 tokens": lambda: dump((0, range(256))) + dump((0, [1])) * 2000,
    "recursion limit exceeded": lambda: b'{"layers":' + b"[" * 100_000,
    "more than 1,048,576 values": lambda: b'{"layers":[' + b"[]," * 600_000,
    "257 experts a token": lambda: b"seq,pos,layer" + b"".join(b",e%d" % k for k in range(257)),
    "more than 4,096 headers": lambda: HEADER * 4097,
    "more than 4,096 arrays": lambda: base64.b64encode(npy([[[1]]])) * 4097,
    "cut short, with 129 bytes": lambda: npy_claiming((10**9, 48, 8)),
    r"\[-1, 1, 1\], not integers": lambda: npy_claiming((-1, 1, 1)),
    "more than 4,096 records": lambda: b"PK\3\4" + b"PK\1\2" * 4097,
    "larger than 268,435,456 bytes": lambda: pt_claiming(GIB),
    "larger than 262,144 bytes": lambda: pt(b"N0" * MIB, b"", zipfile.ZIP_DEFLATED),
    "compressed in a way": lambda: pt(TENSOR, STORAGE, zipfile.ZIP_BZIP2),
    "larger than its storage": lambda: pt(TENSOR.replace(b"I3\nI4\nt(I4", b"I999\nI4\nt(I0"), STORAGE),
    # For pickle itself: a memo of 2**32 entries, and a key of 2**200 leaves.
    "no logical_count": lambda: pt(b"}r\xff\xff\xff\xffN" + b"2\x86" * 200 + b"Ns."),
    "200 times its size": lambda: gzip.compress(bytes(MIB)) * 4096,
}


@pytest.mark.parametrize("message", SMALL_FILES)
def test_a_small_file_cannot_ask_for_much(message):
    data = SMALL_FILES[message]()
    with refused(f"^big.*{message}", most_mib=32):
        parse_profile(data, Path("big"))


@pytest.mark.parametrize(
    ("opening", "size_bytes", "message"),
    [
        (HEADER, GIB + 1, "larger than 1,024 MiB"),
        (HEADER, GIB, "line 2: it has more than 1,048,576 characters"),
        (struct.pack("<Q", 9000) + b'{"__metadata__"', GIB, "not a profile"),
        (dump((0, [1])), GIB, "damaged at byte 16"),
        (npy_claiming((2**29, 1, 1))[:128], 128 + 2**29, "more than 268,435,456 expert ids"),
        (b"\x1f\x8b", 257 * MIB, "the limit for gzip"),
        (b"PK\3\4", 257 * MIB, r"the limit for a \.pt file"),
        (b'{"layers"', 65 * MIB, "the limit for JSON"),
        (b"k05VTVBZ", 65 * MIB, "the limit for base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_file_is_refused_unread(tmp_path, opening, size_bytes, message):
    with (tmp_path / "big").open("wb") as file:
        file.write(opening)
        file.truncate(size_bytes)
    with refused(message, most_mib=16):
        read_profile(tmp_path / "big")


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "data",
    [HEADER + b"0,0,0,3\n", b'{"0,3": 1}', dump((0, [3])), npy([[[3]]]), pt(TENSOR, STORAGE)],
    ids=["CSV", "JSON", "dump", "npy", "pt"],
)
def test_a_long_file_is_mapped_and_reads_the_same(tmp_path, monkeypatch, data, zipped):
    expected = parse_profile(data, Path("held")).counts
    monkeypatch.setattr(profile_file, "_HELD_BYTES", 4)
    (tmp_path / "long").write_bytes(gzip.compress(data) if zipped else data)
    assert np.array_equal(read_profile(tmp_path / "long").counts, expected)


def test_gzip_stops_at_the_limit_whether_or_not_it_states_its_size():
    member = gzip.compress(Random(0).randbytes(MIB // 8), 0)
    joined = member * 9
    with refused(r"^big unzips to more than 1 MiB, which is the limit\.", most_mib=2):
        gzipped.unzipped(joined, "big", MIB)
    with refused("more than 1 MiB, which is the limit, or else it is cut short", most_mib=1):
        gzipped.unzipped(member[:-4] + struct.pack("<I", GIB), "big", MIB)


def test_only_gzip_that_states_its_size_may_pass_the_limit_for_joined_files(monkeypatch):
    monkeypatch.setattr(gzipped, "MOST_JOINED_GZIP_BYTES", MIB)
    half = Random(0).randbytes(MIB // 2)
    assert gzipped.unzipped(gzip.compress(half * 3, 0), "single", GIB) == half * 3
    assert gzipped.unzipped(gzip.compress(half, 0) * 2, "joined", GIB) == half * 2
    with pytest.raises(InputError, match="more than 1 MiB, which is the limit for gzip files that are join"):
        gzipped.unzipped(gzip.compress(half, 0) * 3, "joined", GIB)


def test_gzip_may_be_padded_and_joined():
    assert gzipped.unzipped((gzip.compress(b"a") + bytes(5000)) * 3, "joined", MIB) == b"aaa"


@pytest.mark.parametrize("filler", [bytes(20), gzip.compress(b"")], ids=["padding", "empty parts"])
def test_gzip_that_gives_no_bytes_for_long_is_refused(monkeypatch, filler):
    monkeypatch.setattr(gzipped, "_MOST_READS", 1000)
    with pytest.raises(InputError, match="padding or of tiny gzip parts"):
        gzipped.unzipped(gzip.compress(b"a") + filler * 1000, "odd", MIB)


def test_two_profiles_cannot_merge_into_one_past_the_limit():
    deep, wide = (parse_profile(b'{"%s": 1}' % pair, Path("small")) for pair in (b"1000,0", b"0,60000"))
    with refused("1,001 layers × 60,001 experts", most_mib=1):
        merge([deep, wide], [1, 1])
