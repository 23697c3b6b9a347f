"""Look-up's search, as formats/kernels/matches.py describes it."""

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.kernels.matches import LEAST_MATCHED, MATCH_WORDS, MOST_MATCHED


def find_match(history: NDArray[np.int32], token: int) -> list[int]:
    """For the text that is the history and then the token."""
    ends, matched = np.flatnonzero(history == token), 1
    while len(ends) and matched < MOST_MATCHED:
        longer = ends[ends >= matched]
        longer = longer[history[longer - matched] == history[-matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < LEAST_MATCHED:
        return [0] * MATCH_WORDS
    following = [*history[ends[-1] + 1 :][:MATCH_WORDS].tolist(), token]
    return [matched, *following * MATCH_WORDS][:MATCH_WORDS]
