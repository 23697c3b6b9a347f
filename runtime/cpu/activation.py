"""What formats/form.py describes, in float32. Every comparison is written so that NaN passes."""

import math
from typing import Any

import numpy as np

from strata_compile.runtime.cpu.native import floats_at, native
from strata_compile.runtime.cpu.tables import GELU, GELU_TANH, RELU, SILU

_ZERO, _HALF, _ONE, _ROOT_HALF = map(np.float32, (0, 0.5, 1, math.sqrt(0.5)))
# (1 + tanh(z)) / 2 is sigmoid(2z).
_TANH_LINEAR, _TANH_CUBIC = (np.float32(factor * math.sqrt(8 / math.pi)) for factor in (1, 0.044715))


@native
def activate(form: Any, gate: int, up: int, count: int) -> None:
    """Turns so many results at the address `gate` into down's input. Without a gate, they are up's."""
    values, lifted = floats_at(gate), floats_at(up)
    for i in range(count):
        value = _function(form, _at_most(values[i], form["gate_limit"]))
        if form["gated"]:
            clamped = -_at_most(-_at_most(lifted[i], form["up_limit"]), form["up_limit"])
            value = _at_most(value, form["value_limit"]) * (clamped + form["up_offset"])
        values[i] = value


@native
def _function(form: Any, value: Any) -> Any:
    if form["function"] == SILU:
        return value / (_ONE + np.exp(-form["alpha"] * value))
    if form["function"] == GELU_TANH:
        return value / (_ONE + np.exp(-value * (_TANH_LINEAR + _TANH_CUBIC * value * value)))
    if form["function"] == GELU:
        return _HALF * value * np.float32(math.erfc(-_ROOT_HALF * value))
    positive = _ZERO if value < _ZERO else value
    return positive if form["function"] == RELU else positive * positive


@native
def _at_most(value: Any, limit: Any) -> Any:
    return limit if value > limit else value
