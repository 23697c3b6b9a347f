"""A generated model and its artifacts, in a temporary folder. Set TMPDIR to choose where."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pynvml

from benchmarks.versus.file import RandomFile, Recipe
from benchmarks.versus.side import Work
from strata_compile.codegen.build import build_artifact
from strata_compile.formats.machine import Machine
from strata_compile.formats.models.source import read_model
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan

_SETTLING_S = 0.2


class Setting(ExitStack):
    def __init__(self, recipe: Recipe, machine: Machine, work: Work, backend: str = "cuda") -> None:
        """The cpu back end serves to try a benchmark out."""
        super().__init__()
        self.machine, self.work, self.backend = machine, work, backend
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()
        file = RandomFile(recipe, self._folder)
        # Read before any weight is written, all samples are zeros, which a load does not compare. Artifacts
        # can thus be built while the file fills.
        self.path, self.model = file.path, read_model(str(file.path))
        self.least_bytes = self.model.largest_slot_bytes * self.model.top_k * len(self.model.layers)
        self._filled = self.enter_context(ThreadPoolExecutor(1)).submit(file.fill)

    def wait_for_weights(self) -> None:
        self._filled.result()

    def build(self, machine: Machine, options: PlanOptions) -> Path:
        folder = self._folder / f"artifact{next(self._numbers)}"
        build_artifact(plan(self.model, machine, None, options), folder)
        return folder

    def used_bytes(self) -> int:
        """Of the card, by all processes, once the driver has finished taking back what one had."""
        if self.backend == "cpu":
            return 0
        pynvml.nvmlInit()
        card, before = pynvml.nvmlDeviceGetHandleByUUID(self.machine.gpus[0].uuid), None
        while (used := int(pynvml.nvmlDeviceGetMemoryInfo(card).used)) != before:
            before = used
            time.sleep(_SETTLING_S)
        pynvml.nvmlShutdown()
        return used
