"""One case. Its sides load at once, as processes of their own, and each is timed while the others sleep."""

import math
import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.command import first_output_s, two_cores
from benchmarks.versus.cases import Case, Ours, Theirs
from benchmarks.versus.llama import Flags
from benchmarks.versus.rows import Row, divergence, header, ratios
from benchmarks.versus.setting import Setting
from benchmarks.versus.side import Logits
from benchmarks.versus.worker import DEADLINE_S, Worker, WorkerError
from strata_compile.formats.models.source import read_model
from strata_compile.formats.units import MIB

_LEAN_BATCH = 512  # llama.cpp's default, which leaves the most memory to experts
_CPU_SHARES = (0.0, 0.5)
_CACHE, _LAYERS = "llama.cpp `--moe-cache-mib`", "llama.cpp `--n-cpu-moe`"
_STARTS = 3


class Duel(ExitStack):
    """A side's memory is the card's at its peak, less what is left once that side has ended."""

    def __init__(self, setting: Setting, case: Case) -> None:
        super().__init__()
        self.failures: list[str] = []
        self._setting, self._case, self._work, self._memory = setting, case, case.work, setting.memory
        self._backend = "cpu" if case.on_cpu else setting.backend
        self._file, self._machine = setting.file(case.model), setting.machine(case)
        self._tokens = self._file.tokens(case.work.context)
        self._model = read_model(str(self._file.path))
        self._idle_bytes = self._memory.settled_bytes() if case.offloads else 0
        self._our_rows: list[Row] = []
        self._their_rows: list[Row] = []
        self._notes: list[str] = []
        self._scores: Logits | None = None  # our first side's

    def report(self) -> Iterator[str]:
        case, options = self._case, self._setting.options
        ours = [(side, *self._start_ours(side)) for side in case.ours if options.wants(side.name)]
        wanted = [side for side in case.theirs if self._wants(_name(side.environment, ""))]
        theirs = [(side, self._start_llama(0, side.environment)) for side in wanted]
        cached = self._start_llama(len(self._model.layers)) if case.offloads and self._wants(_CACHE) else None
        for worker in filter(None, [*(each[1] for each in ours), *(each[1] for each in theirs), cached]):
            worker.finish()
        self._setting.wait_for_quiet()
        self._setting.tell("loaded")

        yield f"{self._file.title}, {case.about}. Speeds are in tokens a second.\n\n{header(self._work)}"
        for side, worker, artifact in ours:
            with self._survived(side.name), closing(worker):
                yield from self._ours(side, worker, artifact)
        for process, worker in theirs:
            yield from self._theirs(process, worker)
        if cached and self._our_rows:
            yield from self._offloaded(cached)
        if self._our_rows and self._their_rows:
            if not any(row.agrees_with(self._our_rows[0]) for row in self._their_rows):
                self.failures.append("The first row's logits differ from all of llama.cpp's.")
            yield from (ratios(row, self._their_rows) for row in self._our_rows)
        yield from (f"\n{note}" for note in self._notes)

    def _start_ours(self, side: Ours) -> tuple[Worker, Path]:
        worker = self._worker("ours:Compiled", side.environment)
        inputs = {"machine": self._machine, "context": self._work.context, **side.inputs}
        if self._case.machine == "shares":
            inputs["layer_split"] = str(self._model.layer_count // 2)
        worker.begin("build", self._file.path, inputs, side.code_path, artifact := self._setting.new_path())
        worker.begin("load", artifact, self._backend)
        worker.begin("touch", self._tokens[: self._work.short_prompt])
        return worker, artifact

    def _start_llama(self, host_layers: int, environment: Mapping[str, str] | None = None) -> Worker:
        worker = self._worker("llama:Llama", environment or {})
        worker.begin(
            "load", self._setting.options.peer, self._file.path, host_layers, self._backend == "cuda"
        )
        return worker

    def _ours(self, side: Ours, worker: Worker, artifact: Path) -> Iterator[str]:
        case, is_first = self._case, not self._our_rows
        row = self._timed(", ".join([side.name, *worker.call("details")]), worker, long=True)
        hit_rate, planned_bytes = worker.call("hit_rate"), worker.call("planned_bytes")
        with self._survived(f"{side.name}, after its timing"):
            if self._work.scored:
                self._score_ours(side, worker.call("score", self._tokens[: self._work.scored]))
            if case.offloads:
                fixed, lru = worker.call("routing", self._tokens)
                self._notes.append(
                    f"With half of each layer held, fixed placement misses {fixed:.1%}, and LRU {lru:.1%}."
                )
        worker.close()
        row = replace(row, card_bytes=row.card_bytes - self._memory.settled_bytes(), hit_rate=hit_rate)
        yield self._line(row, self._our_rows)
        if side.same_bits and not row.has_bits_of(self._our_rows[0]):
            self.failures.append(f"{side.name}: its bits differ from the first row's.")
        if is_first and self._backend == "cuda":
            left = (
                f", and leaves {(case.card_bytes - row.card_bytes) / MIB:,.0f} free"
                if case.card_bytes
                else ""
            )
            self._notes.append(
                f"Without its margin, the first row's plan has {planned_bytes / MIB:,.0f} MiB. "
                f"The peak differs from that by {row.card_bytes / planned_bytes - 1:+.1%}{left}."
            )
        if is_first and case.first_token:
            command = (
                "generate",
                str(artifact),
                "--backend",
                self._backend,
                "--prompt",
                "Why is the sky blue?",
            )
            seconds = [first_output_s(*command, "--max-tokens", "1") for _ in range(_STARTS)]
            self._notes.append(
                f"`generate` prints its first token {statistics.median(seconds):.2f} s after its start "
                f"({min(seconds):.2f} to {max(seconds):.2f})."
            )

    def _score_ours(self, side: Ours, scores: Logits) -> None:
        if self._scores is None:
            self._scores = scores
        elif side.same_bits and np.array_equal(scores, self._scores):
            self._notes.append(f"{side.name} has the first row's bits after all {len(scores):,} tokens.")
        elif side.same_bits:
            self.failures.append(f"{side.name}: its bits differ from the first row's over the text.")

    def _theirs(self, process: Theirs, worker: Worker) -> Iterator[str]:
        rows = []
        for flags in process.flags:
            if self._wants(name := _name(process.environment, str(flags))):
                with self._survived(name):
                    worker.call("open", self._work.context, flags)
                    rows.append(self._timed(name, worker, long=True))
        if self._scores is not None and not self._their_rows:
            with self._survived("llama.cpp, over the text"):
                text = self._tokens[: self._work.scored]
                self._notes.append(divergence(self._scores, worker.call("score", text), text))
        worker.close()
        others_bytes = self._memory.settled_bytes()
        for row in rows:
            yield self._line(replace(row, card_bytes=row.card_bytes - others_bytes), self._their_rows)

    def _offloaded(self, cached: Worker) -> Iterator[str]:
        """All the others have ended, so what the card holds is llama.cpp's. Rounding is in its favour."""
        layers, wide = self._model.layers, Flags(self._work.prompts[-1])
        with self._survived(_CACHE), closing(cached):
            room_mib, lean_mib = (self._room_mib(cached, flags) for flags in (wide, Flags(_LEAN_BATCH)))
            speeds = {}
            for share in _CPU_SHARES:
                yield self._alone(cached, Flags(_LEAN_BATCH, lean_mib, share), long=False)
                speeds[share] = self._their_rows[-1].decode.tokens_per_s
            yield self._alone(cached, Flags(wide.micro_batch, room_mib, max(speeds, key=speeds.__getitem__)))
            cached.close()
            if self._wants(_LAYERS):
                layer_mib = statistics.mean(layer.blob_bytes for layer in layers) * self._model.experts / MIB
                on_host = max(len(layers) - math.ceil(room_mib / layer_mib), 0)
                with self._survived(_LAYERS):
                    yield self._alone(self._start_llama(on_host), wide, host_layers=on_host)

    def _room_mib(self, worker: Worker, flags: Flags) -> int:
        """For experts, which must at least hold those of one token."""
        worker.call("open", self._work.context, flags)
        worker.call("touch", self._tokens[: min(flags.micro_batch, self._work.prompts[-1])])
        taken_bytes, model = self._memory.settled_bytes() - self._idle_bytes, self._model
        room_bytes = max(row.card_bytes for row in self._our_rows) - taken_bytes
        return max(room_bytes, model.largest_slot_bytes * model.top_k * len(model.layers)) // MIB + 1

    def _alone(self, worker: Worker, flags: Flags, *, long: bool = True, host_layers: int = 0) -> str:
        worker.call("open", self._work.context, flags)
        name = _name({}, f"--n-cpu-moe {host_layers} {flags}" if host_layers else str(flags))
        row = self._timed(name, worker, long=long)
        hit_rate = worker.call("close") or 1 - host_layers / len(self._model.layers)
        row = replace(row, card_bytes=row.card_bytes - self._idle_bytes, hit_rate=hit_rate)
        return self._line(row, self._their_rows)

    def _timed(self, name: str, worker: Worker, *, long: bool) -> Row:
        """Its memory is that of all the sides that are still there."""
        work, tokens = self._work, self._tokens
        with self._memory.readings() as readings:
            decode = worker.call("short", work, tokens)
            prompts = [worker.call("long", work, tokens, length) for length in work.prompts if long]
        row = Row(name, max(readings), decode, prompts)
        self._setting.tell(f"{name}: {' '.join(f'{speed:.0f}' for speed in row.speeds)}")
        return row

    def _line(self, row: Row, rows: list[Row]) -> str:
        """Flags with which llama.cpp goes wrong are marked and left out of the ratios, but are no failure."""
        rows.append(row)
        first = (self._our_rows or self._their_rows)[0]
        if rows is self._our_rows and not row.agrees_with(first):
            self.failures.append(f"{row.side}: its logits differ from the first row's.")
        return row.line(self._work, first)

    def _wants(self, their_side: str) -> bool:
        return self._setting.options.peer is not None and self._setting.options.wants(their_side)

    def _worker(self, factory: str, environment: Mapping[str, str]) -> Worker:
        on_cpu = self._case.on_cpu
        environment = {**environment, "CUDA_VISIBLE_DEVICES": ""} if on_cpu else environment
        with two_cores() if on_cpu else nullcontext():
            worker = Worker(factory, environment, DEADLINE_S)
        return self.enter_context(closing(worker))

    @contextmanager
    def _survived(self, name: str) -> Iterator[None]:
        """The other rows are still worth having."""
        try:
            yield
        except (WorkerError, ChildProcessError) as error:
            self.failures.append(f"{name}: {error}")
            self._setting.tell(self.failures[-1])


def _name(environment: Mapping[str, str], flags: str) -> str:
    words = [*(f"{name}={value}" for name, value in environment.items()), flags]
    return f"llama.cpp `{' '.join(words)}`"
