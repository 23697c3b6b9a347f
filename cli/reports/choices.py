"""What else could have been chosen: other plans, and other quantisations. The page shows the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.table import Table

from strata_compile.cli.common.output import new_table
from strata_compile.cli.reports.speed import format_speed
from strata_compile.cli.reports.times import format_us
from strata_compile.formats.manifest import Alternative, Manifest
from strata_compile.formats.units import format_size

if TYPE_CHECKING:
    from strata_compile.planner.advice.quantisations import Quantisation


@dataclass(frozen=True)
class TextRows:
    """The first column has words, and the others figures."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def table(self) -> Table:
        table = new_table(self.headings[:1], self.headings[1:])
        for row in self.rows:
            table.add_row(*row)
        return table


def alternative_rows(manifest: Manifest) -> TextRows:
    """The plan itself comes first."""
    from strata_compile.planner.timing.speed import PROMPT_WEIGHT, turn_us

    prediction, speed, settings = manifest.prediction, manifest.prediction.speed, manifest.settings
    own = Alternative(
        settings.policy,
        settings.layout,
        tuple(card.gpu for card in manifest.cards),
        prediction.miss_rate,
        prediction.times.expert_us,
        prediction.times.token_us,
        *((speed.decode.tokens_per_s, speed.prompt.tokens_per_s) if speed else ()),
    )

    def figures(plan: Alternative) -> tuple[float, list[str]]:
        if plan.decode_tokens_per_s and plan.prompt_tokens_per_s:
            rates = plan.decode_tokens_per_s, plan.prompt_tokens_per_s
            return turn_us(*rates), [f"{rate:,.1f}" if rate < 100 else f"{rate:,.0f}" for rate in rates]
        return plan.token_us, [format_us(plan.expert_us), format_us(plan.token_us)]

    def row(plan: Alternative) -> list[str]:
        (time_us, cells), own_us = figures(plan), figures(own)[0]
        against = "chosen" if plan is own else f"{time_us / own_us - 1:+.1%}" if own_us else ""
        name = f"{plan.policy}, {plan.layout} on {','.join(map(str, plan.gpus))}"
        return [name, f"{1 - plan.miss_rate:.1%}", *cells, against]

    return TextRows(
        [
            "policy, layout, cards",
            "hit rate",
            *(("decode", "prompt") if speed else ("experts", "token")),
            "time",
        ],
        [row(plan) for plan in (own, *prediction.alternatives)],
        f"Speeds are tokens a second. The time is for {PROMPT_WEIGHT} tokens of prompt and one of answer."
        * bool(speed),
    )


def quantisation_rows(found: Sequence["Quantisation"]) -> TextRows:
    rows = [
        [
            each.name,
            format_size(each.weights_bytes),
            format_size(each.ram_bytes) + " !" * (not each.fits_the_host),
            f"{1 - each.miss_rate:.0%}",
            format_speed(each.speed.decode.tokens_per_s),
            format_speed(each.speed.prompt.tokens_per_s),
        ]
        for each in found
    ]
    note = "Speeds are tokens a second on these cards. Smaller files answer less well."
    if not all(each.fits_the_host for each in found):
        note += " A ! marks more than the host can hold or pin."
    return TextRows(["quantisation", "file", "RAM", "hit rate", "decode", "prompt"], rows, note)
