"""One model on both sides: first with every expert resident, then with half of ours and as much memory for
llama.cpp. Every side loads at once, and is timed while the others sleep."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.resident import TableError
from benchmarks.versus.llama import Context
from benchmarks.versus.rows import HEADER, PEER, Row, ratios
from benchmarks.versus.setting import Setting
from benchmarks.versus.worker import Worker, WorkerError
from strata_compile.formats.units import MIB
from strata_compile.planner.options import PlanOptions

_ALL, _HALF = "all resident", "half resident"
_LEAN_BATCH = 512  # llama.cpp's default, which leaves the most memory to experts
_CPU_SHARES = (0.0, 0.5, 0.75)


class Duel(ExitStack):
    def __init__(self, setting: Setting, peer: Path) -> None:
        super().__init__()
        self._setting, self._peer, self._work = setting, peer, setting.work
        self._layers = len(setting.model.layers)
        self._experts_bytes = sum(layer.slot_bytes for layer in setting.model.layers) * setting.model.experts
        self._failures: list[str] = []
        self._rows: list[Row] = []
        self._idle_bytes = setting.used_bytes()

    def load(self) -> None:
        setting, options = self._setting, PlanOptions(layout="single", context=self._work.capacity)
        self._resident, *self._halves = workers = [self._worker("ours:Ours") for _ in range(3)]
        self._their_resident, self._their_cache = (self._worker("llama:Llama") for _ in range(2))
        gpu = setting.machine.gpus[0]
        whole, half = (
            replace(setting.machine, gpus=(replace(gpu, expert_budget_bytes=budget_bytes),))
            for budget_bytes in (None, self._experts_bytes // 2)
        )
        plans = (whole, options), (half, options), (half, replace(options, cpu_share=0))
        artifacts = [setting.build(*each) for each in plans]
        setting.wait_for_weights()
        for worker, artifact in zip(workers, artifacts, strict=True):
            worker.begin("load", artifact, setting.backend, self._work, True)
        self._begin_llama(self._their_resident, 0)
        self._begin_llama(self._their_cache, self._layers)
        for worker in (*workers, self._their_resident, self._their_cache):
            with self._survived("loading"):
                worker.result()

    def report(self) -> Iterator[str]:
        yield HEADER
        yield from self._case(self._all_of_ours)
        if not self._rows:
            raise TableError("\n".join(self._failures))
        yield from self._case(self._all_of_theirs)
        yield from self._case(lambda: (self._ours(_HALF, worker) for worker in self._halves))
        if self._rows[-1].case == _HALF:
            yield from self._case(self._half_of_theirs)
        yield ""
        yield from ratios(self._rows, self._dense_us)
        fixed, lru = self._miss_rates
        yield f"\nWith half of each layer resident, fixed placement misses {fixed:.1%}, and LRU {lru:.1%}."
        wrong = [row for row in self._rows if not row.agrees_with(self._rows[0])]
        self._failures += [f"{row.case}, {row.side}: the logits differ." for row in wrong]
        if self._failures:
            raise TableError("\n".join(self._failures))

    def _case(self, rows: Callable[[], Iterator[Row]]) -> Iterator[str]:
        with self._survived(f"after {len(self._rows)} rows"):
            for row in rows():
                self._rows.append(row)
                yield row.line(self._rows[0])

    def _all_of_ours(self) -> Iterator[Row]:
        self._miss_rates = self._resident.call("routing", self._work)
        experts_us = self._resident.call("experts_us")
        row = self._ours(_ALL, self._resident)
        self._dense_us = 1e6 / row.decode.tokens_per_s - experts_us
        yield row

    def _ours(self, case: str, worker: Worker) -> Row:
        decode, prompt = worker.call("short", self._work), worker.call("long", self._work)
        hit_rate, side = worker.call("hit_rate"), worker.call("describe")
        return Row(case, side, self._freed_by(worker), hit_rate, decode, prompt)

    def _all_of_theirs(self) -> Iterator[Row]:
        worker, rows = self._their_resident, []
        for batch in (self._work.long_prompt // 2, self._work.long_prompt):
            row = self._theirs(_ALL, worker, Context(batch), f"-ub {batch}", long=True)
            rows.append(replace(row, hit_rate=1))
        self._freed_by(worker)
        others_bytes = self._setting.used_bytes() - self._idle_bytes
        yield from (replace(row, card_bytes=row.card_bytes - others_bytes) for row in rows)

    def _half_of_theirs(self) -> Iterator[Row]:
        """All the others have ended, so what the card holds is llama.cpp's. Rounding is in its favour."""
        for other in (self._their_resident, *self._halves):
            other.close()
        worker = self._their_cache
        allowed_bytes = max(row.card_bytes for row in self._rows if row.case == _HALF)
        lean, wide = (
            self._room_bytes(allowed_bytes, batch) for batch in (_LEAN_BATCH, self._work.long_prompt)
        )
        speeds = {}
        for share in _CPU_SHARES:
            yield (row := self._cached(Context(_LEAN_BATCH, lean // MIB + 1, share), long=False))
            speeds[share] = row.decode.tokens_per_s
        best = max(speeds, key=speeds.__getitem__)
        yield self._cached(Context(self._work.long_prompt, wide // MIB + 1, best), long=True)
        worker.close()

        worker = self._worker("llama:Llama")
        on_card = math.ceil(lean / self._experts_bytes * self._layers)
        self._begin_llama(worker, on_host := max(self._layers - on_card, 0))
        worker.result()
        flags = f"--n-cpu-moe {on_host} -ub {self._work.long_prompt}"
        row = self._theirs(_HALF, worker, Context(self._work.long_prompt), flags, long=True)
        yield replace(row, hit_rate=1 - on_host / self._layers)

    def _room_bytes(self, allowed_bytes: int, batch: int) -> int:
        """For experts."""
        self._their_cache.call("open", self._work, Context(batch))
        self._their_cache.call("touch", self._work, min(batch, self._work.long_prompt))
        return max(allowed_bytes - (self._setting.used_bytes() - self._idle_bytes), self._setting.least_bytes)

    def _cached(self, context: Context, *, long: bool) -> Row:
        flags = (
            f"--moe-cache-mib {context.cache_mib} --moe-cache-cpu-share {context.cpu_share:g} "
            f"-ub {context.micro_batch}"
        )
        return self._theirs(_HALF, self._their_cache, context, flags, long=long)

    def _theirs(self, case: str, worker: Worker, context: Context, flags: str, *, long: bool) -> Row:
        """Its memory is that of all the sides that are still there."""
        worker.call("open", self._work, context)
        decode, prompt = worker.call("short", self._work), worker.call("long", self._work) if long else None
        card_bytes = self._setting.used_bytes() - self._idle_bytes
        return Row(case, f"{PEER} `{flags}`", card_bytes, worker.call("close") or 0, decode, prompt)

    def _freed_by(self, worker: Worker) -> int:
        before = self._setting.used_bytes()
        worker.close()
        return before - self._setting.used_bytes()

    def _worker(self, factory: str) -> Worker:
        return self.enter_context(closing(Worker(f"benchmarks.versus.{factory}")))

    def _begin_llama(self, worker: Worker, host_layers: int) -> None:
        worker.begin("load", self._peer, self._setting.path, host_layers, self._setting.backend == "cuda")

    @contextmanager
    def _survived(self, name: str) -> Iterator[None]:
        """The other rows are still worth having."""
        try:
            yield
        except WorkerError as error:
            self._failures.append(f"{name}: {error}")
