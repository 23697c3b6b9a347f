"""A model's rotation, with any scaling folded into its frequencies."""

import math

import numpy as np
from numpy.typing import NDArray

from strata_compile.families.builder import Builder
from strata_compile.families.errors import NoFamilyError, faulty
from strata_compile.families.keys import Keys
from strata_compile.formats.graph.operators import Rotation
from strata_compile.formats.limits import MOST_WIDTH
from strata_compile.formats.models.bounds import printable, require_within

_DIVISORS = "rope_freqs.weight"  # how a GGUF holds Llama 3's scaling
_BASE, _SLIDING_BASE, _TURNING = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
_TYPE, _FACTOR, _ORIGINAL = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"

_Floats = NDArray[np.float64]


def read_rotation(
    g: Builder, keys: Keys, *, adjacent: bool = False, base: float | None = None, truncates: bool = True
) -> Rotation:
    """`base` and `truncates`, which rounds YaRN's range to whole pairs, are for a file that does not say."""
    keys.require_usual(_SLIDING_BASE, keys.values.get(_BASE))
    return _scaled(g, keys, keys.number(_BASE, base, above=1), adjacent=adjacent, truncates=truncates)


def partial_rotation(g: Builder, keys: Keys) -> Rotation:
    keys.count(_TURNING)  # without which the whole head would turn
    return read_rotation(g, keys)


def read_rotations(g: Builder, keys: Keys, *, halved: bool = False) -> tuple[Rotation, Rotation]:
    """That of the layers that see everything, and the unscaled one of those that slide.

    If `halved`, the first turns half as many numbers as the file says.
    """
    base, turning = (
        own if own in keys else usual
        for own, usual in ((_SLIDING_BASE, _BASE), (f"{_TURNING}_swa", _TURNING))
    )
    sliding = _rounded(_frequencies(keys.sliding, keys.number(base, above=1), turning), False, 1.0)
    return _scaled(g, keys, keys.number(_BASE, above=1), share=2 if halved else 1), sliding


def _frequencies(keys: Keys, base: float, key: str, share: int = 1) -> _Floats:
    require_within(keys.source, keys.head_dim, "numbers in a head", MOST_WIDTH)
    turning = keys.count(key, keys.head_dim)
    if turning % (2 * share) or turning > keys.head_dim:
        rule = "even" if share == 1 else f"a multiple of {2 * share}"
        key = key if key in keys else "attention.key_length"
        raise keys.wrong(key, f"{rule}, and at most a head's {keys.head_dim} numbers")
    return base ** (-np.arange(0, turning, 2 * share) / turning)


def _scaled(
    g: Builder, keys: Keys, base: float, *, adjacent: bool = False, truncates: bool = True, share: int = 1
) -> Rotation:
    frequencies, scale = _frequencies(keys, base, _TURNING, share), 1.0

    # Files from before the converter stated LongRoPE have just its factors.
    match "longrope" if "rope_factors_long.weight" in g.tensors else keys.text(_TYPE, "linear"):
        case "none" | "default":
            pass
        case "linear":  # for which llama.cpp has an older key too, and takes 0 as 1
            stated = [key for key in (_FACTOR, "rope.scale_linear") if keys.values.get(key)]
            frequencies /= keys.number(stated[0]) if stated else 1
        case "yarn":
            frequencies, scale = _yarn(keys, frequencies, base, truncates), _yarn_scale(keys)
        case "llama3":
            frequencies = _llama3(keys, frequencies)
        case "proportional":  # as a checkpoint has it. A GGUF has huge divisors for the pairs that stay
            frequencies[int(keys.number("rope.turning_share") * len(frequencies)) :] = 0
            frequencies /= keys.number(_FACTOR, 1.0)
        case "dynamic" | "longrope" | "su" as kind:
            raise NoFamilyError(keys.source, f"its {kind} RoPE changes with the sequence's length")
        case kind:
            raise NoFamilyError(keys.source, f"no family has RoPE of the type {printable(kind[:60])}")

    if _DIVISORS in g.tensors:
        divisors = g.tensors.numbers(_DIVISORS, share * len(frequencies))[: len(frequencies)]
        if not (np.isfinite(divisors) & (divisors > 0)).all():
            raise faulty(keys.source, f"tensor {_DIVISORS} must hold finite numbers above zero")
        frequencies /= divisors
    return _rounded(frequencies, adjacent, scale * keys.number("rope.scaling.attn_factor", 1.0))


def _rounded(frequencies: _Floats, adjacent: bool, scale: float) -> Rotation:
    with np.errstate(over="ignore"):  # the graph's checks refuse what is not finite
        return Rotation(tuple(float(str(each)) for each in frequencies.astype(np.float32)), adjacent, scale)


def _yarn(keys: Keys, frequencies: _Floats, base: float, truncates: bool) -> _Floats:
    """Pairs that turn often in the original context stay, and slow ones are stretched. A ramp joins them."""
    keys.require_usual("rope.scaling.yarn_ext_factor", 1, -1)
    pairs, original = len(frequencies), keys.count(_ORIGINAL)

    def pair_with(turns: float) -> float:
        return pairs * math.log(original / (math.tau * turns), base)

    first = pair_with(keys.number("rope.scaling.yarn_beta_fast", 32.0))
    last = pair_with(keys.number("rope.scaling.yarn_beta_slow", 1.0))
    if keys.flag("rope.scaling.yarn_truncate", truncates):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return _stretched(keys, frequencies, (np.arange(pairs) - first) / (last - first or 0.001))


def _yarn_scale(keys: Keys) -> float:
    keys.require_usual("rope.scaling.yarn_log_multiplier", 0)
    return keys.number("rope.scaling.yarn_attn_factor", 1 + math.log(max(keys.number(_FACTOR), 1)) / 10)


def _llama3(keys: Keys, frequencies: _Floats) -> _Floats:
    """As YaRN, with a ramp over the number of turns."""
    fewest = keys.number("rope.scaling.low_freq_factor")
    most = keys.number("rope.scaling.high_freq_factor")
    turns = keys.count(_ORIGINAL) * frequencies / math.tau
    return _stretched(
        keys, frequencies, (most - turns) / (most - fewest) if most > fewest else turns < fewest
    )


def _stretched(keys: Keys, frequencies: _Floats, ramp: NDArray[np.float64 | np.bool_]) -> _Floats:
    share = np.clip(ramp.astype(np.float64), 0, 1)
    return frequencies * (1 - share + share / keys.number(_FACTOR))
