"""Holding what a model's files claim to the limits, before any work grows with it."""

import threading
from collections import Counter
from collections.abc import Iterable

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import (
    MOST_AMOUNT,
    MOST_EXPERTS,
    MOST_LAYERS,
    MOST_NAME_CHARACTERS,
    MOST_PAIRS,
    MOST_TOP_K,
)
from strata_compile.formats.model import Attention


class Tally:
    """What the headers of one model's shards have claimed so far. Threads share it."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, source: str, amount: int, what: str, most: int) -> None:
        with self._lock:
            self._totals[what] += amount
            total = self._totals[what]
        require_within(source, total, what, most)


def require_within(source: str, amount: int, what: str, most: int) -> None:
    """`what` is the plural that follows the amount, such as "layers"."""
    if amount > most:
        raise InputError(
            f"{source}: the model claims {amount:,} {what}, and the limit is {most:,}.\n"
            "If its files are not damaged, it cannot be used in this format."
        )


def check_counts(source: str, layer_count: int, experts: int, top_k: int) -> None:
    require_within(source, layer_count, "layers", MOST_LAYERS)
    require_within(source, experts, "experts in a layer", MOST_EXPERTS)
    require_within(source, layer_count * experts, "experts in all its layers", MOST_PAIRS)
    require_within(source, top_k, "experts for a token", MOST_TOP_K)
    if top_k > experts > 0:
        raise InputError(
            f"{source}: the model claims to route each token to {top_k:,} of {experts:,} experts.\n"
            "Download or convert it again."
        )


def known_attention(source: str, layers: Iterable[Attention]) -> tuple[Attention, ...]:
    """Empty where no layer caches anything, since the settings then go by unknown names."""
    layers = tuple(layers)
    for layer in layers:
        require_within(
            source, layer.token_values + layer.state_values, "values that a layer keeps", MOST_AMOUNT
        )
    return layers if any(layer.token_values for layer in layers) else ()


def printable(text: str) -> str:
    """A file's text made fit for one line of a message, a manifest or a kernel's comment."""
    return "".join(each if each.isprintable() else "?" for each in text[:MOST_NAME_CHARACTERS])
