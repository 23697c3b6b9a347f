"""What a layer should give: float64 on `gguf`'s dequantised weights. The kernels share none of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.coding import PART_WEIGHTS
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.slot import slot_matrices
from strata_compile.runtime.dequantise import dequantise

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Reference:
    exact: Doubles
    rounded: Doubles  # with the input of each quantised matrix rounded to int8, as the kernels do
    quantised: bool


@dataclass(frozen=True)
class Accuracy:
    """Relative L2 errors, over tokens."""

    median: float
    worst: float
    median_against_rounded: float
    quantised: bool

    @property
    def faults(self) -> list[str]:
        """The bounds that it exceeds. NaN exceeds all."""
        bounds = {"worst error": (self.worst, 0.15 if self.quantised else 0.005)}
        if self.quantised:
            bounds["median error"] = (self.median, 0.02)
            bounds["median error against int8 activations"] = (self.median_against_rounded, 0.002)
        return [
            f"{name} {seen:.2g} exceeds {bound}"
            for name, (seen, bound) in bounds.items()
            if not seen <= bound
        ]


def reference(
    weights: Weights, layer: MoeLayer, x: NDArray[Any], ids: NDArray[Any], routing: NDArray[Any]
) -> Reference:
    """`routing` holds the weights that `forward` takes."""
    matrices = slot_matrices(weights.model, layer)
    exact, rounded = np.zeros(x.shape), np.zeros(x.shape)
    for expert in np.unique(ids).tolist():
        tokens, ks = np.nonzero(ids == expert)
        gate, up, down = (
            dequantise(matrix.coding.name, raw).reshape(matrix.rows, matrix.columns).astype(np.float64)
            for matrix, raw in zip(matrices, weights.matrices(layer.index, expert), strict=True)
        )
        inputs = x[tokens].astype(np.float64)
        for total, rounds in ((exact, False), (rounded, True)):
            for_gate, for_up, for_down = (
                _round_to_int8 if rounds and matrix.coding.quantised else np.asarray for matrix in matrices
            )
            gated = for_gate(inputs) @ gate.T
            inner = gated * (1 + np.tanh(gated / 2)) / 2 * (for_up(inputs) @ up.T)
            np.add.at(
                total, tokens, routing[tokens, ks, None].astype(np.float64) * (for_down(inner) @ down.T)
            )
    return Reference(exact, rounded, any(matrix.coding.quantised for matrix in matrices))


def accuracy(y: NDArray[Any], expected: Reference) -> Accuracy:
    exact, rounded = relative_errors(y, expected.exact), relative_errors(y, expected.rounded)
    return Accuracy(
        float(np.median(exact)), float(exact.max()), float(np.median(rounded)), expected.quantised
    )


def relative_errors(y: NDArray[Any], expected: Doubles) -> Doubles:
    norms = np.maximum(np.linalg.norm(expected, axis=1), np.finfo(np.float64).tiny)
    return np.asarray(np.linalg.norm(y - expected, axis=1) / norms)


def _round_to_int8(values: Doubles) -> Doubles:
    """Codes are chosen in float32, as in the kernels, since 16-bit inputs often fall on an exact tie."""
    parts = values.reshape(-1, PART_WEIGHTS).astype(np.float32)
    peaks = np.abs(parts).max(axis=1, keepdims=True)
    inverses = np.divide(np.float32(127), peaks, out=np.zeros_like(peaks), where=peaks > 1e-30)
    return np.asarray(np.rint(parts * inverses) * peaks.astype(np.float64) / 127).reshape(values.shape)
