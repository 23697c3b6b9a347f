"""The miss rate to expect of a placement, and what that figure and the plan rest on."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.machine import Machine
from strata_compile.formats.manifest import Card
from strata_compile.formats.model import Model
from strata_compile.formats.profile import Profile
from strata_compile.formats.units import format_size
from strata_compile.planner.ranking import Ranking, line_up


def miss_rate(ranking: Ranking, on_host: NDArray[np.bool_]) -> float:
    """The host's share of the heat, or of the experts where there is none. `on_host` is [layers, experts]."""
    missed = on_host[ranking.pairs[:, 0], ranking.pairs[:, 1]]
    share = ranking.heat[missed].sum() / ranking.heat.sum() if ranking.heat.any() else missed.mean()
    return round(float(share), 6)  # the last bits of a sum may vary with the CPU, and a manifest must not


def routing_assumptions(model: Model, profile: Profile | None, ranking: Ranking) -> Iterator[str]:
    ranked, total = np.count_nonzero(ranking.heat), len(ranking.heat)
    if ranked == 0:
        reason = "There is no profile" if profile is None else "The profile ranks no expert"
        yield f"{reason}, so every expert is taken to be used equally often."
    else:
        yield "A profile holds ranks, not counts: the expert at rank r is given a use of 1/sqrt(r + 1)."
    if 0 < ranked < total:
        yield (
            f"The profile ranks only {ranked:,} of {total:,} experts. The others are taken to be unused, "
            "so any of them on the host makes the true miss rate higher."
        )
    if profile is not None and (dense := len(profile.pairs) - len(line_up(profile, model))):
        yield (
            f"The plan ignores {dense:,} of the profile's ranks, for layers that are dense in this model. "
            "Check that it is this model's profile."
        )


def card_assumptions(machine: Machine, cards: Sequence[Card], peer: int | None) -> Iterator[str]:
    """`cards` are those in use, and `peer` is the position of the one that was offered experts."""
    used = {card.gpu for card in cards}
    for position, gpu in enumerate(machine.gpus):
        name = f"gpu{position} ({gpu.name})"
        if position == peer and position not in used:
            yield f"{name} is left out: the policy gives it no expert."
        elif position not in used:
            yield f"{name} is left out: the policy uses two cards, and --peer-device picks the second."
        elif gpu.expert_budget_bytes is not None:
            yield f"The expert_budget of {name} is taken to leave room for all else that runs on it."


def host_assumptions(model: Model, machine: Machine, on_host: NDArray[np.bool_]) -> Iterator[str]:
    counts = on_host.sum(axis=1).tolist()
    host_bytes = sum(count * layer.blob_bytes for count, layer in zip(counts, model.layers, strict=True))
    if host_bytes:
        yield "Residents never change, so every use of an expert on the host is a miss."
    if machine.host.ram_bytes is not None and host_bytes > machine.host.ram_bytes:
        yield (
            f"The host's experts take {format_size(host_bytes)}, which is more than its "
            f"{format_size(machine.host.ram_bytes)} of RAM."
        )
