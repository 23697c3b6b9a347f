"""A plan as one HTML page, which has no script and fetches nothing."""

from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from pathlib import PurePath

import jinja2
import numpy as np
from numpy.typing import NDArray

from strata_compile.cli.reports.choices import TextRows, alternative_rows
from strata_compile.cli.reports.placement import context_words, host_items
from strata_compile.cli.reports.speed import speed_of, speed_sentences
from strata_compile.cli.reports.times import format_us
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.profiles.profile import Profile
from strata_compile.formats.units import format_size
from strata_compile.planner.advice.outlook import heat_of, outlook
from strata_compile.planner.placement import placement_of

HEAT_STEPS = (0.5, 1, 2, 4)  # between shades, in multiples of an even share of the layer's uses


@dataclass(frozen=True)
class Owner:
    """Its part of the layer × expert map, as SVG paths. A cell is one unit, and a row is an MoE layer."""

    gpu: int | None  # None for the host
    experts: int
    use_share: float
    grouped: list[str]  # a path for each shade, with a row's experts ordered by owner and then by heat
    by_id: list[str]  # the same, with each expert at its id
    edge: str  # where its part of the grouped map ends


def owners_of(manifest: Manifest) -> list[Owner]:
    """The plan's cards and then the host, without those that hold nothing."""
    placement, heat, model = placement_of(manifest), heat_of(manifest), manifest.model
    owners = np.where(placement.on_host, len(manifest.cards), placement.spots // 2)
    shades = np.digitize((heat * model.experts / model.top_k).round(6), HEAT_STEPS)
    order = np.lexsort((-heat, owners))
    found = []
    for index, gpu in enumerate([*(card.gpu for card in manifest.cards), None]):
        if (owned := owners == index).any():
            cells = [owned & (shades == shade) for shade in range(len(HEAT_STEPS) + 1)]
            found.append(
                Owner(
                    gpu=gpu,
                    experts=int(owned.sum()),
                    use_share=float(heat[owned].sum() / heat.sum()),
                    grouped=[_path(np.take_along_axis(shaded, order, axis=1)) for shaded in cells],
                    by_id=[_path(shaded) for shaded in cells],
                    edge=_edge((owners <= index).sum(axis=1).tolist()),
                )
            )
    return found


def _edge(ends: list[int]) -> str:
    return f"M{ends[0]} 0" + "".join(f"H{end}v1" for end in ends)


def _path(cells: NDArray[np.bool_]) -> str:
    """A rectangle for each run of cells, as an element for each of 25,000 experts would stall a phone."""
    parts = []
    for y, row in enumerate(cells.tolist()):
        x = 0
        for filled, run in groupby(row):
            width = len(list(run))
            if filled:
                parts.append(f"M{x} {y}h{width}v1h-{width}z")
            x += width
    return "".join(parts)


def render_page(
    manifest: Manifest, trace: Profile | None, hit_rate_label: str, fixed_label: str, quantisations: TextRows
) -> bytes:
    # Names come from other people's files, so every value is escaped.
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"size": format_size, "us": format_us, "percent": "{:.1%}".format}
    template = files("strata_compile.cli.reports").joinpath("page.html.j2").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        model=manifest.model,
        gpus=manifest.machine.gpus,
        settings=manifest.settings,
        context=context_words(manifest),
        prediction=manifest.prediction,
        speeds=list(speed_sentences(manifest, speed_of(manifest))),
        hit_rate_label=hit_rate_label,
        fixed_label=fixed_label,
        host_items=host_items(manifest),
        alternatives=alternative_rows(manifest),
        quantisations=quantisations,
        cards=[(card, _memory_items(manifest, card)) for card in manifest.cards],
        owners=owners_of(manifest),
        heat_steps=HEAT_STEPS,
        outlook=outlook(manifest, trace),
        trace=trace and PurePath(trace.origin).name,
    )
    return page.encode(errors="replace")


def _memory_items(manifest: Manifest, card: Card) -> list[tuple[str, int]]:
    """They add up to the card's memory."""
    items = [("experts", card.arena_bytes), *sorted(card.reserves.items(), key=lambda item: -item[1])]
    rest_bytes = manifest.machine.gpus[card.gpu].memory_bytes - sum(size for _, size in items)
    return [*items, ("not planned", rest_bytes)] if rest_bytes > 0 else items
