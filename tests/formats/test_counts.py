from pathlib import Path

import numpy as np
import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.counts import dump_counts
from support.profile_files import parse_profile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_counts_read_back_in_order_of_layer(encoding):
    text = dump_counts({10: np.array([0, 7, 1]), 2: np.array([5, 0, 0])}).decode()
    profile = parse_profile(text.encode(encoding), Path("seen"))
    assert profile.counts.tolist() == [[5, 0, 0], [0, 7, 1]]
    assert profile.pairs.tolist() == [[1, 1], [0, 0], [1, 2]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"layers": [', "not valid JSON"),
        ('{"heat": [1]}', 'it needs "layers"'),
        ('{"layers": [{"heat": [1, 2]}, {"heat": [1]}]}', "all of one length"),
        ('{"layers": [{"layer": 0, "heat": [1]}, {"layer": 0, "heat": [1]}]}', "a layer twice"),
        ('{"layers": [{"heat": [1, -1]}]}', "from 0 up"),
        ('{"layers": [{"heat": [0, 0]}]}', "not all zero"),
    ],
)
def test_bad_counts_are_named(text, cause):
    with pytest.raises(InputError, match=f"seen: cannot use these counts: .*{cause}"):
        parse_profile(text.encode(), Path("seen"))
