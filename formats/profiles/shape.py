"""Refuses a profile that is larger than any model's, before arrays are made for it."""

from pathlib import Path

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_EXPERTS, MOST_LAYERS, MOST_PAIRS, MOST_TRACE_IDS


def check_shape(layers: int, experts: int, origin: Path | str) -> None:
    if not (0 < layers <= MOST_LAYERS and 0 < experts <= MOST_EXPERTS and layers * experts <= MOST_PAIRS):
        raise InputError(
            f"{origin} is for {layers:,} layers × {experts:,} experts, and no model is. The limits are "
            f"{MOST_LAYERS:,} layers, {MOST_EXPERTS:,} experts and {MOST_PAIRS:,} in all.\n"
            "Check the file, or record it again."
        )


def check_length(ids: int, origin: Path) -> None:
    """`ids` is a trace's layers × tokens × top-k."""
    if ids > MOST_TRACE_IDS:
        raise InputError(
            f"{origin}: the trace has more than {MOST_TRACE_IDS:,} expert ids, which is the limit.\n"
            "Give a shorter one."
        )
