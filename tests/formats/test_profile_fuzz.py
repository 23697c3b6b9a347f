"""Any profile is read or refused, and one that is read is planned with or refused."""

import base64
import gzip
import json
import pickle
import zipfile
from collections import OrderedDict
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_compile.formats.manifest_file import dump_manifest, parse_manifest
from strata_compile.formats.profiles.readers import csv_text
from strata_compile.formats.profiles.readers.counts_pt import unpickle
from strata_compile.planner.advice.outlook import outlook
from strata_compile.planner.plan import plan
from strata_compile.planner.routing.mixture import hottest_share, merge
from strata_compile.planner.timing.simulate import simulate
from support.mutation import SCALE, mutated, outcome
from support.plans import machine_of, strp, toy_gpu, toy_model, wide_csv
from support.profile_files import TENSOR, dump, imatrix, mct, npy, parse_profile, pt

ORIGIN = Path("fuzzed")
MODEL = toy_model([1000, 1000], experts=4, first_layer=1)
MACHINE = machine_of(toy_gpu(max_experts=5))
IDS = np.array([[[0, 1], [2, 0]], [[1, 2], [3, 1]], [[1, 0], [0, 2]]])  # [tokens, MoE layers, top_k]
USES = [[0, 0, 0, 0], [2, 3, 1, 0], [2, 1, 2, 1]]
RECORDS = [(layer + 1, IDS[token, layer]) for token in range(3) for layer in range(2)]
STORAGE = np.array(USES, "<f4").tobytes()
FLOATS = TENSOR.replace(b"Int", b"Float")
WIDE = wide_csv(MODEL, IDS.swapaxes(0, 1))
BY_USE = [f"{layer},{expert}" for layer, ids in RECORDS for expert in ids]
BY_PAIR = {f"{layer},{expert}": int(count) for (layer, expert), count in np.ndenumerate(USES)}
FILES = {
    "STRP": strp(2, 4, [(1, 3), (0, 0), (1, 2)]),
    "dump": dump(*RECORDS),
    "MCT1": mct(*RECORDS),
    "npy": npy(IDS, "i2") * 2,
    "base64": base64.b64encode(npy(IDS)) * 2,
    "pt": pt(FLOATS, STORAGE),
    "deflated pt": pt(FLOATS, STORAGE, zipfile.ZIP_DEFLATED),
    "gzip": gzip.compress(WIDE.encode(), mtime=0) * 2,
    "wide CSV": WIDE * 2,
    "UTF-16 CSV": WIDE.encode("utf-16"),
    "CSV of counts": "layer,expert,count\n" + "\n".join(f"{pair},{n}" for pair, n in BY_PAIR.items()),
    "CSV of uses": "layer,expert\n" + "\n".join(BY_USE),
    "CSV of routes": "phase,pos,slot,layer,expert\n"
    + "\n".join(f"go,{n // 4},{n % 2},{pair}" for n, pair in enumerate(BY_USE)),
    "heat": json.dumps({"layers": [{"layer": layer, "heat": USES[layer]} for layer in (1, 2)]}),
    "logical_count": json.dumps({"logical_count": [USES] * 2}),
    "pairs": json.dumps(BY_PAIR),
    "rankings": json.dumps({"layer_1": [1, 0, 2], "layer_2": [3]}),
    "answer": json.dumps({"choices": [{"routed_experts": base64.b64encode(npy(IDS)).decode()}]}),
}
# Damage inside a wrapper that is itself sound.
WRAPPED = {
    "pickle": (FLOATS, lambda data: pt(data, STORAGE)),
    "storage": (STORAGE, lambda data: pt(FLOATS, data)),
    "npy in base64": (npy(IDS), base64.b64encode),
    "CSV in gzip": (WIDE.encode(), gzip.compress),
}
quickly = settings(derandomize=True, database=None, deadline=None, max_examples=60 * SCALE)


@cache
def unprofiled_plan():
    return plan(MODEL, MACHINE)


def content_of(profile):
    return profile.pairs.tobytes(), None if profile.counts is None else profile.counts.tobytes()


def fuzz(name, data, wrap=bytes):
    random = Random(name)
    sound = parse_profile(wrap(data), ORIGIN)
    plans_left, seen = SCALE, {content_of(sound)}
    for _ in range(100 * SCALE):
        damaged = wrap(mutated(data, random))
        profile = outcome(parse_profile, damaged, ORIGIN, random.choice([None, 4]), naming="fuzzed")
        if profile is None:
            continue
        assert (profile.pairs >= 0).all() and (profile.pairs < (profile.layers, profile.experts)).all()
        if content_of(profile) in seen or not plans_left:
            continue
        seen.add(content_of(profile))
        if (share := outcome(hottest_share, profile, 0.5)) is not None:
            assert 0 <= share <= 1
        if merged := outcome(merge, [profile, sound], [1, 1]):
            assert np.isfinite(merged.uses).all()
        outcome(simulate, unprofiled_plan(), profile)
        if planned := outcome(plan, MODEL, MACHINE, [profile]):
            assert parse_manifest(dump_manifest(planned), ORIGIN) == planned
            if profile.trace:
                outcome(outlook, planned, profile)
            plans_left -= 1


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file(name):
    fuzz(name, FILES[name].encode() if isinstance(FILES[name], str) else FILES[name])


@pytest.mark.parametrize("name", WRAPPED)
def test_damaged_contents(name):
    fuzz(name, *WRAPPED[name])


def test_a_damaged_imatrix(tmp_path):
    tensors = {f"blk.{layer}.ffn_down_exps.weight.counts": USES[layer] for layer in (1, 2)}
    fuzz("imatrix", imatrix(tmp_path / "imatrix.gguf", tensors).read_bytes())


KEYS = ["layers", "layer", "heat", "logical_count", "choices", "routed_experts", "1,2", "layer_1", "layer_2"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.integers() | st.floats() | st.sampled_from(["", "1"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=8,
)


@quickly
@given(st.sampled_from(KEYS), VALUES)
def test_json_of_any_structure(key, value):
    if profile := outcome(parse_profile, json.dumps({key: value}).encode(), ORIGIN, naming="fuzzed"):
        assert len(profile.pairs)


@quickly
@given(st.integers(1, 30), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-16"]))
def test_where_a_csv_is_cut_into_pieces_changes_no_line(piece_bytes, line_end, encoding):
    data = f"\ufeff# é\n{WIDE}{WIDE}".replace("\n", line_end).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_text, "_PIECE_BYTES", piece_bytes)
        found = [
            (lines.before + number, text)
            for lines in csv_text.lines_under(data, ORIGIN, "e0", csv_text.ModelNotes())
            for number, text in enumerate(lines.text.splitlines(), 1)
        ]
    assert found == [(number, text) for number, text in enumerate((WIDE * 2).split(), 2) if "e0" not in text]


PICKLED = st.recursive(
    st.none() | st.integers() | st.text("a\né", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.text("a\né", max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@quickly
@given(PICKLED, st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_plain_data_unpickles_as_it_was_among_other_objects(value, protocol):
    others = [1.5, {2}, b"bytes", ORIGIN, np.int64(3)]
    saved = OrderedDict(first=value, others=others, again=value)
    assert unpickle(pickle.dumps(saved, protocol)).items == {"first": value, "others": None, "again": value}
