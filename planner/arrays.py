"""Array types, and the one piece of arithmetic that several modules share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def capped_shares(weights: Floats, caps: Floats | float, total: float) -> Floats:
    """Divides `total` along the last axis in proportion to positive `weights`, no share above its cap."""
    full = np.zeros(weights.shape, bool)
    while True:
        rest = total - np.where(full, caps, 0).sum(axis=-1, keepdims=True)
        open_weight = np.where(full, 0, weights).sum(axis=-1, keepdims=True)
        shares = np.where(full, caps, rest * (weights / np.where(open_weight > 0, open_weight, 1)))
        if not (shares > caps).any():
            return shares
        full |= shares > caps
