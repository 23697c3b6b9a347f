"""What the cases of a run share: model files, compiled kernels and machines, all prepared side by side."""

import itertools
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.versus import models
from benchmarks.versus.card import ANY_MACHINE, CardMemory, Prober
from benchmarks.versus.cases import SHARES, Case
from benchmarks.versus.file import RandomFile
from benchmarks.versus.routing import sequence
from benchmarks.versus.worker import Worker
from strata_compile.formats.machine import Machine
from strata_compile.formats.machines.machine_file import dump_machine
from strata_compile.formats.tokenizer import open_tokenizer

_RECIPES = {
    "qwen3": (models.qwen3, models.QWEN3),
    "qwen36": (models.qwen36, models.QWEN36),
    "gpt-oss": (models.gpt_oss, models.GPT_OSS),
    "flash-next": (models.flash_next, models.FLASH_NEXT),
}
_MINIATURE = replace(models.TINY, layers=12)  # with fewer, one tie in a router shows in the logits
_TEXT = ("execmodel", "objects", "types")  # chapters of Python's manual, which comes with Python


@dataclass(frozen=True)
class Options:
    peer: Path | None = None
    granite: Path | None = None
    skip: Sequence[str] = ()
    miniature: bool = False

    def wants(self, side: str) -> bool:
        return not any(word in side for word in self.skip)


@dataclass(frozen=True)
class ModelFile:
    title: str
    path: Path
    vocabulary: int | None = None  # of a generated one

    def tokens(self, count: int) -> list[int]:
        if self.vocabulary:
            return sequence(self.vocabulary, 0, count)
        text = " ".join(word for topic in _TEXT for word in topics[topic].split())
        return open_tokenizer(str(self.path)).encode(text)[:count]


class Setting(ExitStack):
    """Its files lie in /dev/shm, or in TMPDIR. With no card all runs on the CPU, to try a benchmark out."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options, self._began, self._numbers = options, time.perf_counter(), itertools.count()
        parent = os.environ.get("TMPDIR", "/dev/shm")
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        self._threads = self.enter_context(ThreadPoolExecutor(32))
        self._background: dict[tuple[str, str | None], Future[Any]] = {}  # by model and task
        self._files: dict[str, ModelFile] = {}
        self._found = Prober().probe(measured=False)
        self._machines: dict[str, Machine] = {"nominal": self._found or ANY_MACHINE}
        self.backend, self.memory = "cuda" if self._found else "cpu", CardMemory(self._found)

    def prepare(self, case: Case) -> None:
        """Starts writing its weights, and filling the cache with its kernels and those of the probe."""
        if case.model not in self._files:
            self._files[case.model] = self._start_file(case.model)
        inputs = {"machine": self._machine_file(self._machines["nominal"])}
        for side in case.ours:
            if (
                self.options.wants(side.name)
                and (task := (case.model, side.code_path)) not in self._background
            ):
                arguments = self._files[case.model].path, inputs, side.code_path, self.new_path()
                self._background[task] = self._threads.submit(_once, "ours:Compiled", {}, "build", *arguments)
        if case.machine == "measured" and ("", "probe") not in self._background:
            self._background["", "probe"] = self._threads.submit(_once, "card:Prober", {}, "probe", True)

    def file(self, model: str) -> ModelFile:
        """Once it is whole. A build that failed will fail again, in its own row."""
        wait([future for (name, _), future in self._background.items() if name == model])
        if filling := self._background.get((model, "weights")):
            filling.result()
        return self._files[model]

    def machine(self, case: Case) -> Path:
        if case.machine not in self._machines:
            self.wait_for_quiet()
            environment = SHARES if case.machine == "shares" else {}
            found = _once("card:Prober", environment, "probe", case.machine == "measured")
            self._machines[case.machine] = found or replace(
                ANY_MACHINE, gpus=ANY_MACHINE.gpus * (1 + bool(environment))
            )
        machine = self._machines[case.machine]
        if case.card_bytes:
            machine = replace(machine, gpus=(replace(machine.gpus[0], memory_bytes=case.card_bytes),))
        return self._machine_file(machine)

    def wait_for_quiet(self) -> None:
        wait(self._background.values())

    def new_path(self) -> Path:
        return self._folder / str(next(self._numbers))

    def tell(self, progress: str) -> None:
        print(f"[{time.perf_counter() - self._began:.0f} s] {progress}", file=sys.stderr, flush=True)

    def _start_file(self, model: str) -> ModelFile:
        if model not in _RECIPES:
            assert self.options.granite
            return ModelFile(self.options.granite.name, self.options.granite)
        make, shape = _RECIPES[model]
        shape = _MINIATURE if self.options.miniature else shape
        (folder := self.new_path()).mkdir()
        file = RandomFile(recipe := make(shape), folder)
        self._background[model, "weights"] = self._threads.submit(file.fill)
        return ModelFile(recipe.title, file.path, shape.vocabulary)

    def _machine_file(self, machine: Machine) -> Path:
        (path := self.new_path().with_suffix(".toml")).write_bytes(dump_machine(machine))
        return path


def _once(factory: str, environment: Mapping[str, str], method: str, *arguments: Any) -> Any:
    with closing(Worker(factory, environment)) as worker:
        return worker.call(method, *arguments)
