"""Where the kernels find each expert's matrices. One that must be converted is converted once, and kept."""

import copy
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap

import numpy as np

from strata_compile.formats.models.weights import Weights

Key = tuple[int, int]  # a layer and an expert


class Addresses:
    def __init__(self, weights: Weights, threads: int) -> None:
        model = weights.model
        # Gate, up and down; without a gate, up twice. Zeros stand for an expert that is not located.
        self.table = np.zeros((model.layer_count, model.experts, 3), np.int64)
        self._weights = copy.copy(weights)  # which stays open when the caller closes its own
        self._threads, self._lock = threads, threading.Lock()
        self._unlocated = {(layer.index, expert) for layer in model.layers for expert in range(model.experts)}
        self._owners: dict[int, object] = {}

    @property
    def complete(self) -> bool:
        return not self._unlocated

    def locate(self, keys: Iterable[Key] | None) -> None:
        """None means all. Keys that name no expert are passed over."""
        with self._lock, ThreadPoolExecutor(self._threads) as pool:
            new = sorted(self._unlocated if keys is None else self._unlocated.intersection(keys))
            if self._weights.converted:
                found = pool.map(lambda key: self._weights.matrices(*key), new)
            else:
                found = starmap(self._weights.matrices, new)
            for key, matrices in zip(new, found, strict=True):
                for matrix in matrices:  # each mapping is kept once, not each of its many views
                    owner = matrix if matrix.base is None else matrix.base
                    self._owners[id(owner)] = owner
                self.table[key] = [matrices[role].ctypes.data for role in (0, -2, -1)]
                self._unlocated.remove(key)
