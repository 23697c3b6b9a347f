"""Recorded traces and counts, against what the standard library reads in them."""

import csv
import gzip
import json
from collections import Counter

import numpy as np
import pytest

from strata_compile.formats.profiles.profile import read_profile
from support.real_data import DATA


@pytest.mark.parametrize("path", sorted(DATA.glob("traces/**/*.csv.gz")), ids=lambda path: path.name)
def test_a_trace_has_every_use_and_token(path):
    with gzip.open(path, "rt") as file:
        names, *rows = csv.reader(line for line in file if not line.startswith("#"))
    layer = names.index("layer")  # the columns before it name the token
    ids = [at for at, name in enumerate(names) if name == "expert" or name[1:].isdigit()]
    expected = Counter((row[layer], row[at]) for row in rows for at in ids)
    profile = read_profile(path)
    assert {tuple(map(str, pair)): n for pair, n in np.ndenumerate(profile.counts) if n} == expected
    assert profile.tokens == len({tuple(row[:layer]) for row in rows})


@pytest.mark.parametrize("path", sorted(DATA.glob("counts/*.json")), ids=lambda path: path.name)
def test_counts_have_the_totals_that_their_file_states(path):
    stated, counts = json.loads(path.read_text()), read_profile(path).counts
    assert counts.shape == (stated["n_layers"], stated["n_expert_per_layer"])
    assert (counts.sum(axis=1) == stated["n_decode_tokens"] * stated["k"]).all()
