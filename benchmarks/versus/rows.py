"""What was measured of each side, how its logits compare with the first side's, and both as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.versus.side import Decode, Logits, Prompt, Work
from strata_compile.formats.units import MIB

# Relative L2. Rounding gives a few hundredths, and wrong experts or wrong positions give over 0.2.
_MOST_APART = 0.1


@dataclass(frozen=True)
class Row:
    side: str
    card_bytes: int  # at its peak
    decode: Decode
    prompts: Sequence[Prompt]  # the first so many of the work's
    residents: int  # experts on the card
    hit_rate: float = 1.0

    @property
    def speeds(self) -> list[float]:
        pairs = ((prompt.tokens_per_s, prompt.then.tokens_per_s) for prompt in self.prompts)
        return [self.decode.tokens_per_s, *(speed for pair in pairs for speed in pair)]

    def pairs(self, other: "Row") -> list[tuple[Logits, Logits]]:
        """The logits that both have."""
        mine, its = ([row.decode, *(prompt.then for prompt in row.prompts)] for row in (self, other))
        return [(one.logits, two.logits) for one, two in zip(mine, its, strict=False)]

    def agrees_with(self, other: "Row") -> bool:
        return all(compare(*pair)[0] for pair in self.pairs(other))

    def has_bits_of(self, other: "Row") -> bool:
        return all(np.array_equal(*pair) for pair in self.pairs(other))

    def line(self, work: Work, first: "Row") -> str:
        speeds = [f"{speed:,.1f}" if speed < 1000 else f"{speed:,.0f}" for speed in self.speeds]
        speeds += [""] * (1 + 2 * len(work.prompts) - len(speeds))
        logits = "; ".join(compare(*pair)[1] for pair in self.pairs(first))
        logits = "" if first is self else "the same bits" if self.has_bits_of(first) else logits
        held = f"{self.card_bytes / MIB:,.0f}", f"{self.residents:,}", f"{self.hit_rate:.1%}"
        return table_row(self.side, *held, *speeds, logits)


def header(work: Work) -> str:
    prompts = [name for length in work.prompts for name in (f"prompt of {length:,}", "decode after it")]
    names = "MiB on the card", "resident experts", "hit rate", "decode", *prompts, "logits"
    return table_row("side", *names) + "\n|---|" + "--:|" * len(names)


def ratios(ours: Row, theirs: Sequence[Row]) -> str:
    """Column by column, of the rows whose logits agree with ours. The best memory is the least."""
    right = [row for row in theirs if row.agrees_with(ours)]
    speeds = [row.speeds for row in right]
    best = [max((each[n] for each in speeds if n < len(each)), default=0) for n in range(len(ours.speeds))]
    cells = [f"**{mine / its:.2f}×**" if its else "" for mine, its in zip(ours.speeds, best, strict=True)]
    held = (
        (ours.card_bytes, min((row.card_bytes for row in right), default=0)),
        (ours.residents, max((row.residents for row in right), default=0)),
    )
    sizes = (f"{mine / its:.3f}×" if its else "" for mine, its in held)
    return table_row(f"{ours.side}, over llama.cpp's best", *sizes, "", *cells, "")


def divergence(ours: Logits, theirs: Logits, tokens: Sequence[int]) -> str:
    """Of the logits after each of the tokens."""
    mine, its = log_softmax(ours), log_softmax(theirs)
    mean_kl = (np.exp(its) * (its - mine)).sum(axis=1).mean()
    perplexities = (np.exp(-each[np.arange(len(tokens) - 1), tokens[1:]].mean()) for each in (mine, its))
    return (
        f"Over {len(tokens):,} tokens of text, the mean KL to llama.cpp is {mean_kl:.4f}, and the perplexity "
        "is {:.3f} against {:.3f}.".format(*perplexities)
    )


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def compare(one: Logits, other: Logits) -> tuple[bool, str]:
    """Random logits have near ties at the top, so some choices may differ."""
    apart = (np.linalg.norm(one - other, axis=1) / np.linalg.norm(other, axis=1)).max()
    same = int((one.argmax(axis=1) == other.argmax(axis=1)).sum())
    holds = bool(apart <= _MOST_APART) and 2 * same > len(one)
    return holds, f"{apart:.3f}, {same}/{len(one)}" + ("" if holds else " WRONG")


def table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
