import csv
import gzip
import random
from pathlib import Path

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.profile import read_profile, read_trace
from support.plans import strp
from support.profile_files import dump, parse_profile
from support.real_data import DATA

REAL_TRACE = DATA / "traces" / "gpt-oss-20b" / "cs.csv.gz"

HEADER = "seq,pos,layer,e0,e1\n"
ROWS = "0,9,2,3,1\n0,9,10,0,2\n0,10,2,3,0\n0,10,10,2,4\n1,0,2,1,3\n1,0,10,2,0\n"
CSV = HEADER + ROWS
TRACE = {2: [[3, 1], [3, 0], [1, 3]], 10: [[0, 2], [2, 4], [2, 0]]}


def parse(data, experts=None):
    return parse_profile(data.encode() if isinstance(data, str) else data, Path("routes"), experts)


def ids_of(data, experts=None):
    return {layer: ids.tolist() for layer, ids in parse(data, experts).trace.items()}


def each_line(change):
    return "".join(change(line) + "\n" for line in CSV.splitlines())


DUMP = dump(*((layer, TRACE[layer][token]) for token in range(3) for layer in TRACE))
SPELLINGS = {
    "plain": CSV,
    "gzip": gzip.compress(CSV.encode()),
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "utf-16": CSV.encode("utf-16"),
    "semicolons": CSV.replace(",", ";"),
    "a line end doubled by Windows": CSV.replace("\n", "\r\r\n"),
    "a tab after each comma": CSV.replace(",", ",\t"),
    "a tab at each line's end": CSV.replace("\n", "\t\n"),
    "a semicolon in a name": each_line(lambda line: f"{line},a;b"),
    "a quoted name with a comma": each_line(lambda line: f'"a,b",{line}'),
    "bars": CSV.replace(",", "|"),
    "tabs": CSV.replace(",", "\t"),
    "spaces and case": CSV.upper().replace(",", ", "),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "columns reversed": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "a column of text": each_line(lambda line: f'"the, layer",{line}' if line[0] != "s" else f"text,{line}"),
    "preamble and gaps": "# by layer\n\n" + HEADER + ",,,,\n# go\n" + ROWS + "\n",
    "numpy": "# " + CSV,
    "floats": HEADER + ROWS.replace("\n", ".0\n"),
    "rows reversed": HEADER + "\n".join(ROWS.split()[::-1]),
    "a file for each layer": "\n".join([HEADER, *ROWS.split()[1::2], HEADER, *ROWS.split()[::2]]),
    "dump": DUMP,
    "gzipped dump": gzip.compress(DUMP),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_trace(spelling):
    assert list(ids_of(SPELLINGS[spelling]).items()) == list(TRACE.items())


def test_counts_and_ranks_follow_from_the_tokens():
    profile = parse(CSV)
    assert (profile.layers, profile.experts, profile.tokens) == (11, 5, 3)
    assert profile.counts[[2, 10]].tolist() == [[1, 2, 0, 3, 0], [2, 0, 3, 0, 1]]
    assert profile.counts.sum() == 12
    assert profile.pairs.tolist() == [[10, 2], [2, 3], [10, 0], [2, 1], [2, 0], [10, 4]]


@pytest.mark.parametrize(
    "joined",
    [
        CSV + CSV,
        CSV + ROWS,
        CSV.strip() + CSV,
        f"\ufeff{CSV}\ufeff{CSV.replace(',', ';')}",
        gzip.compress(CSV.encode()) * 2,
        DUMP * 2,
    ],
    ids=["headers", "one header", "no last line end", "boms", "gzip", "dump"],
)
def test_joined_files_replay_one_after_the_other(joined):
    assert ids_of(joined) == {layer: ids * 2 for layer, ids in TRACE.items()}


def test_joined_files_that_overlap_in_part_do_not_interleave():
    assert ids_of(f"{HEADER}0,5,0,1,2\n{HEADER}0,4,0,3,4\n0,5,0,5,6\n") == {0: [[1, 2], [3, 4], [5, 6]]}


def test_gaps_keep_the_layers_in_step():
    assert ids_of(HEADER + "0,0,0,1,\n0,1,0,-1,2\n0,1,1,3,4\n") == {
        0: [[1, -1], [-1, 2]],
        1: [[-1, -1], [3, 4]],
    }


def test_a_dump_skips_ids_out_of_range():
    data = dump((0, [1, -7]), (0, [2**31 - 1, 3]), (0, [8, 7]))
    assert ids_of(data) == {0: [[1, -1], [-1, 3], [8, 7]]}
    with pytest.warns(UserWarning, match="1 id.* skipped"):
        assert ids_of(data, experts=8) == {0: [[1, -1], [-1, 3], [-1, 7]]}


def test_a_dump_of_a_larger_model_is_refused_with_both_sizes():
    with pytest.raises(InputError, match="names 5 experts a layer, but the model has 2"):
        parse(DUMP, experts=2)


def test_a_dump_may_change_its_top_k():
    rng = random.Random(0)
    tokens = [rng.sample(range(9), 1 if token % 50 > 44 else 3) for token in range(200)]
    assert ids_of(dump(*((0, ids) for ids in tokens))) == {0: [[*ids, -1, -1][:3] for ids in tokens]}


@pytest.mark.parametrize("lost_bytes", [1, 12, 22])
def test_a_last_record_cut_short_is_left_out(lost_bytes):
    with pytest.warns(UserWarning, match="cut short"):
        assert ids_of(DUMP[:-lost_bytes]) == {2: TRACE[2], 10: [*TRACE[10][:2], [-1, -1]]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (HEADER, "no rows"),
        (HEADER + "0,0,0,-1,-1\n", "names no experts"),
        ("pos,layer,e0\n0,0,1\n", "line 1: the header lacks the column seq"),
        ("seq,pos,layer,e0,e0\n0,0,0,1,2\n", "2 columns named e0"),
        (CSV + "1,1,2,3", "line 8: the row has 4"),
        (HEADER + "0,0,0,1,2,3\n", "line 2: the row has 6"),
        ("title\n" + CSV + HEADER + "1,1,2,x,3\n", "line 10: e0 is 'x'"),
        (HEADER + "0,0,0,1.5,2\n", "e0 is '1.5', which is not a whole number"),
        (HEADER + "#REF!,0,0,1,2\n", "line 2: seq is '#ref!'"),
        (HEADER + "0,0,-1,1,2\n", "layer is -1, outside"),
        (HEADER + "0,0,0,1,70000\n", "e1 is 70000, outside"),
        (HEADER + "0,0,1000,1,60000\n", "1,001 layers × 60,001 experts, and no model is"),
        (HEADER + "".join(f"0,{n},{n},1,2\n" for n in range(300)), "only 600 ids for 300 tokens"),
        (CSV + "seq,pos,layer,e0\n0,0,0,1\n", "traces of 1 and 2 experts a token"),
        (gzip.compress(CSV.encode())[:-9], "cut short"),
        (b"\x1f\x8b" + bytes(20), "cannot be unzipped"),
        (DUMP[:12], "inside its first record"),
        (DUMP + b"\xff" * 24, "damaged at byte 144"),
        (bytes(64), "not a profile or a trace"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_is_named(data, message):
    with pytest.raises(InputError, match=f"^routes.*{message}"):
        parse(data)


def test_the_suffix_does_not_matter_and_ranks_cannot_be_replayed(tmp_path):
    (tmp_path / "a.strp").write_text(CSV)
    (tmp_path / "b.csv").write_bytes(strp(2, 4, [(1, 3)]))
    assert read_trace(tmp_path / "a.strp").tokens == 3
    assert read_profile(tmp_path / "b.csv").tokens == 0
    with pytest.raises(InputError, match="no tokens to replay"):
        read_trace(tmp_path / "b.csv")


@pytest.mark.skipif(not REAL_TRACE.exists(), reason="the recorded traces are absent")
def test_a_real_trace_matches_the_csv_module():
    with gzip.open(REAL_TRACE, "rt") as file:
        rows = sorted([int(cell) for cell in row] for row in list(csv.reader(file))[1:])
    expected = {layer: [row[3:] for row in rows if row[2] == layer] for layer in range(24)}
    assert ids_of(REAL_TRACE.read_bytes()) == expected
