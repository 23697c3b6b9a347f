"""A token on a card of 12 GiB beside its floor: the token with all experts resident, plus the missed bytes at
the rates of the link and the CPU together. All of these are measured in one run."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace

import numpy as np

from benchmarks.misses import link_ceiling
from benchmarks.resident import TableError
from benchmarks.versus.cases import CASES, Case
from benchmarks.versus.ours import OurSide
from benchmarks.versus.rows import compare, table_row
from benchmarks.versus.setting import Options, Setting
from benchmarks.versus.side import CHECKED_STEPS, Logits, Work
from benchmarks.versus.worker import Worker
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.models.source import open_weights
from strata_compile.runtime.cpu.experts.pool import CpuPool
from strata_compile.runtime.cpu.host import default_threads, threads_beside_caller
from strata_compile.runtime.cuda.device.cards import visible_cards
from strata_compile.runtime.cuda.transfers.link_timing import beside_copies

_CASES = ("qwen3-12gib", "flash-next-12gib")
_DESKTOP_THREADS, _ROUNDS, _CPU_PASSES = 6, 3, 3
_HEADER = (
    "| model | CPU threads | hit rate | missed MB | link GB/s | CPU GB/s | both at once | all resident, ms "
    "| floor, ms | ms | over the floor | tokens a second |\n|---|" + "--:|" * 11
)


@dataclass(frozen=True)
class Round:
    """Of a token."""

    seconds: float
    missed_bytes: float
    hit_rate: float


@dataclass(frozen=True)
class Rates:
    """In bytes a second."""

    link: float
    cpu: float
    at_once: float  # their sum while both read the host's memory


class MissingSide(OurSide):
    def rounds(self, work: Work, tokens: Sequence[int]) -> tuple[list[Round], Logits]:
        """One after the other along the text, and the logits that follow them."""
        self.read(tokens[: work.short_prompt])
        first, rounds = work.short_prompt + CHECKED_STEPS + work.warm_up, []
        self._feed(tokens[work.short_prompt : first])
        blob_bytes = {layer.index: layer.blob_bytes for layer in self._plan.model.layers}

        def seen() -> Logits:
            usage = self._experts.usage()
            return np.sum([(use.misses * blob_bytes[use.layer], use.hits, use.misses) for use in usage], 0)

        for start in range(first, first + _ROUNDS * work.timed, work.timed):
            before = seen()
            seconds = self._feed(tokens[start : start + work.timed])
            missed_bytes, hits, misses = (seen() - before).tolist()
            rounds.append(Round(seconds / work.timed, missed_bytes / work.timed, hits / (hits + misses)))
        last = tokens[first + _ROUNDS * work.timed :][:CHECKED_STEPS]
        logits = np.stack([self.logits_after(token) for token in last])
        self._experts.check()
        return rounds, logits

    def rates(self) -> Rates:
        """The CPU's is its best pass over all layers, in requests so large that latency does not count."""
        model, rng = self._plan.model, np.random.default_rng(0)
        rows = min(WINDOW_TOKENS, model.experts // model.top_k)
        x = rng.standard_normal((rows, model.hidden), np.float32)
        ids = [rng.permutation(model.experts)[: rows * model.top_k].astype(np.int32) for _ in model.layers]
        pass_bytes = rows * model.top_k * sum(layer.blob_bytes for layer in model.layers)

        def cpu_pass() -> float:
            began = time.perf_counter()
            for layer, some in zip(model.layers, ids, strict=True):
                pool.compute(layer.index, x, some.reshape(rows, -1))
            return pass_bytes / (time.perf_counter() - began)

        weights = open_weights(model.source)
        with closing(weights), closing(CpuPool(weights, threads_beside_caller())) as pool:
            cpu = max(cpu_pass() for _ in range(1 + _CPU_PASSES))  # the first maps the pages
            if self._experts.backend != "cuda":
                return Rates(0, cpu, cpu)
            at_once = beside_copies(
                visible_cards()[0], lambda: statistics.harmonic_mean([cpu_pass() for _ in range(_CPU_PASSES)])
            )
            return Rates(link_ceiling(), cpu, sum(at_once))

    def _feed(self, tokens: Sequence[int]) -> float:
        began = time.perf_counter()
        for token in tokens:
            self.choice_after(token)
        return time.perf_counter() - began


def report(options: Options) -> Iterator[str]:
    with Setting(options) as setting:
        cases = [CASES[name] for name in _CASES]
        if options.miniature:
            cases = [replace(case, work=Work((48,), 2, 4, short_prompt=8)) for case in cases]
        for case in cases:
            setting.prepare(case)
        yield _HEADER
        for case in cases:
            yield from _rows(setting, case)


def _rows(setting: Setting, case: Case) -> Iterator[str]:
    """The sides load at once, and are timed in turns. One plan serves both numbers of threads."""
    file, work = setting.file(case.model), case.work
    tokens = file.tokens(max(work.context, 1024))
    small, whole = setting.machine(case), setting.machine(replace(case, card_bytes=None))
    counts = [default_threads(), _DESKTOP_THREADS]
    workers = [Worker("miss_floor:MissingSide", {"STRATA_CPU_THREADS": str(n)}) for n in [counts[0], *counts]]
    try:
        for worker, machine in zip(workers, (whole, small, small), strict=True):
            inputs = {"machine": machine, "context": work.context}
            worker.begin("build", file.path, inputs, None, artifact := setting.new_path())
            worker.begin("load", artifact, setting.backend)
        for worker in workers:
            worker.finish()
        setting.tell("loaded")
        resident, expected = workers[0].call("rounds", work, tokens)
        for worker, threads in zip(workers[1:], counts, strict=True):
            rounds, logits = worker.call("rounds", work, tokens)
            agrees, distance = compare(logits, expected)
            if not agrees:
                raise TableError(f"{file.title}: the logits differ from those with all resident: {distance}.")
            rates = worker.call("rates")
            setting.tell(f"{threads} threads: {distance}, {[round(1e3 * r.seconds, 2) for r in rounds]} ms")
            yield _line(case.model, threads, _median(resident).seconds, _median(rounds), rates)
    finally:
        for worker in workers:
            worker.close()


def _median(rounds: Sequence[Round]) -> Round:
    seconds = statistics.median_low(each.seconds for each in rounds)
    return next(each for each in rounds if each.seconds == seconds)


def _line(model: str, threads: int, resident_s: float, timed: Round, rates: Rates) -> str:
    floor_s = resident_s + timed.missed_bytes / (rates.link + rates.cpu)
    return table_row(
        model,
        str(threads),
        f"{timed.hit_rate:.1%}",
        f"{timed.missed_bytes / 1e6:.0f}",
        *(f"{rate / 1e9:.1f}" for rate in astuple(rates)),
        *(f"{seconds * 1e3:.2f}" for seconds in (resident_s, floor_s, timed.seconds)),
        f"{timed.seconds / floor_s:.2f}×",
        f"{1 / timed.seconds:.0f}",
    )
