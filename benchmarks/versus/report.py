"""The benchmarks of this package, by name."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.versus import models
from benchmarks.versus.duel import Duel
from benchmarks.versus.file import Recipe
from benchmarks.versus.setting import Setting
from benchmarks.versus.side import Work
from benchmarks.versus.split import Split
from strata_compile.cli.measuring.measure import measure
from strata_compile.runtime.probe import probe_machine


def qwen3(peer: Path) -> Iterator[str]:
    return _duel(models.qwen3(), Work(models.QWEN3.vocabulary), peer)


def flash_next(peer: Path) -> Iterator[str]:
    return _duel(models.flash_next(), Work(models.FLASH_NEXT.vocabulary), peer)


def split() -> Iterator[str]:
    with (
        Setting(models.qwen3(), probe_machine(), Work(models.QWEN3.vocabulary)) as setting,
        Split(setting) as pair,
    ):
        pair.load()
        yield from pair.report()


def _duel(recipe: Recipe, work: Work, peer: Path) -> Iterator[str]:
    yield f"{recipe.title}.\n"
    with Setting(recipe, measure(probe_machine()), work) as setting, Duel(setting, peer) as duel:
        duel.load()
        yield from duel.report()
