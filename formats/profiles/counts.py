"""Counts of how often each expert was routed to, whichever file they come from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_COUNT
from strata_compile.formats.profiles.narrow import Narrow, spans
from strata_compile.formats.profiles.numbering import layers_in
from strata_compile.formats.profiles.shape import check_shape


@dataclass(frozen=True, eq=False)
class Counts:
    uses: NDArray[np.float64]  # [layers, experts]
    named_layers: tuple[int, ...] | None = None  # None if the file has a row for every layer
    states_experts: bool = True  # if not, the model may have more than the file names
    models: tuple[str, ...] = ()  # the names that the file gives its model


def dump_counts(uses: Mapping[int, NDArray[np.int64]], models: tuple[str, ...] = ()) -> bytes:
    lines = [json.dumps({"layer": layer, "heat": row.tolist()}) for layer, row in uses.items()]
    named = f', "model": {json.dumps(models)}' if models else ""
    return ('{"layers": [\n' + ",\n".join(lines) + f"\n]{named}}}\n").encode()


def check_uses(uses: NDArray[Any], origin: Path) -> None:
    if not uses.size or not (float(uses.min()) >= 0 and 0 < float(uses.max()) <= MOST_COUNT):  # NaN fails too
        raise bad_counts(origin, f"they must be numbers from 0 up to {MOST_COUNT:,}, and not all zero")


def counts_of_pairs(layer: Narrow, expert: Narrow, count: NDArray[Any], origin: Path) -> Counts:
    """From a count for each (layer, expert). Those of a pair that repeats add up."""
    check_uses(count, origin)
    layers, experts = int(layer.max()) + 1, int(expert.max()) + 1
    check_shape(layers, experts, origin)
    uses = np.zeros((layers, experts))
    for span in spans(len(count)):
        np.add.at(uses, (layer[span], expert[span]), count[span].astype(np.float64))
    return Counts(uses, tuple(layers_in(layer)), states_experts=False)


def counts_of_steps(logical_count: NDArray[Any], origin: Path) -> Counts:
    """From SGLang's [steps, layers, experts] or [layers, experts]."""
    if logical_count.ndim not in (2, 3):
        raise bad_counts(
            origin,
            f"logical_count has the shape {list(logical_count.shape)}, "
            "not [steps, layers, experts] or [layers, experts]",
        )
    layers, experts = logical_count.shape[-2:]
    check_shape(layers, experts, origin)
    check_uses(logical_count, origin)
    return Counts(logical_count.reshape(-1, layers, experts).sum(axis=0, dtype=np.float64))


def bad_counts(origin: Path, fault: str) -> InputError:
    return InputError(f"{origin}: cannot use these counts: {fault}.\nSave the profile again.")
