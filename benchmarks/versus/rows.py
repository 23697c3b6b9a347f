"""What was measured of each side, as Markdown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from benchmarks.versus.side import Decode, Logits, Prompt, compare
from strata_compile.formats.units import MIB

PEER = "llama.cpp"
HEADER = (
    "| experts | side | MiB on the card | hit rate | decode, tokens/s | after the long prompt "
    "| prompt, tokens/s | logits: apart, same choice |\n|---|---|--:|--:|--:|--:|--:|--:|"
)


@dataclass(frozen=True)
class Row:
    case: str
    side: str
    card_bytes: int
    hit_rate: float
    decode: Decode
    prompt: Prompt | None

    def agrees_with(self, reference: "Row") -> bool:
        return all(compare(*pair).holds for pair in self._pairs(reference))

    def line(self, reference: "Row") -> str:
        prompt = self.prompt
        long = f"{prompt.then.tokens_per_s:.1f} | {prompt.tokens_per_s:,.0f}" if prompt else " | "
        apart = "" if reference is self else "; ".join(str(compare(*pair)) for pair in self._pairs(reference))
        return (
            f"| {self.case} | {self.side} | {self.card_bytes / MIB:,.0f} | {self.hit_rate:.1%} "
            f"| {self.decode.tokens_per_s:.1f} | {long} | {apart} |"
        )

    def _pairs(self, reference: "Row") -> Iterator[tuple[Logits, Logits]]:
        yield self.decode.logits, reference.decode.logits
        if self.prompt and reference.prompt:
            yield self.prompt.then.logits, reference.prompt.then.logits


def ratios(rows: Sequence[Row], dense_us: float) -> Iterator[str]:
    """The first row of each case against the best of llama.cpp's, column by column."""
    yield "| experts | decode | after the long prompt | prompt | the dense part's share of our token |"
    yield "|---|--:|--:|--:|--:|"
    for _, (ours, *others) in groupby(rows, lambda row: row.case):
        theirs = [row for row in others if row.side.startswith(PEER)]
        prompts = [row.prompt for row in theirs if row.prompt]
        if not (ours.prompt and prompts):
            continue
        decode = ours.decode.tokens_per_s / max(row.decode.tokens_per_s for row in theirs)
        late = ours.prompt.then.tokens_per_s / max(each.then.tokens_per_s for each in prompts)
        prompt = ours.prompt.tokens_per_s / max(each.tokens_per_s for each in prompts)
        share = dense_us * ours.decode.tokens_per_s / 1e6
        yield f"| {ours.case} | {decode:.2f}× | {late:.2f}× | {prompt:.2f}× | {share:.0%} |"
