"""The order in which experts are placed, and how much use each is expected to get.

A *pair* is a layer with one of its experts. Here layers are counted among the MoE layers, from 0.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError


@dataclass(frozen=True, eq=False)
class Ranking:
    pairs: NDArray[np.int64]  # [layers × experts, 2]: every pair once, hottest first
    heat: NDArray[np.float64]  # [layers × experts], by rank; zero for the pairs that no profile named


def rank(named: NDArray[np.int64], layers: int, experts: int) -> Ranking:
    """Completes `named` [ranks, 2], dropping repeats and appending the pairs that it lacks.

    Those come expert by expert, and within that layer by layer, so that any prefix of them is spread
    evenly over the layers.
    """
    if layers <= 0 or experts <= 0:
        raise InputError("The model has no routed experts, so there is nothing to place.")
    if ((named < 0) | (named >= (layers, experts))).any():
        raise InputError(f"The profile names a pair outside {layers} layers × {experts} experts.")
    keys = np.concatenate([named[:, 1] * layers + named[:, 0], np.arange(layers * experts)])
    firsts = np.sort(np.unique(keys, return_index=True)[1])
    expert, layer = np.divmod(keys[firsts], layers)
    heat = np.where(firsts < len(named), 1 / np.sqrt(np.arange(1, len(firsts) + 1)), 0.0)
    return Ranking(np.stack([layer, expert], axis=1), heat)
