"""Generated models, and artifacts of them for the card at hand."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from strata_compile.codegen.build import build_artifact
from strata_compile.formats.catalogue import find_gpu
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.models.source import open_weights, read_model
from strata_compile.formats.models.synthetic import write_random_gguf
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.runtime.cuda.cards import visible_cards
from strata_compile.runtime.reference import reference
from strata_compile.runtime.verify import random_tokens


def build_for(source, folder: Path, *slot_limits, **options) -> Path:
    """An artifact for as many cards as there are limits; by default one, which holds everything."""
    card = find_gpu("H200")
    for visible in visible_cards()[:1]:
        card = replace(card, arch=visible.arch)
    machine = Machine(Host(), tuple(replace(card, max_experts=limit) for limit in slot_limits or [None]))
    build_artifact(plan(read_model(str(source)), machine, options=PlanOptions(**options)), folder)
    return folder


class GeneratedModel:
    def __init__(self, folder: Path, **shape):
        self.folder, self.path = folder, folder / "model.gguf"
        write_random_gguf(self.path, **shape)
        self.weights = open_weights(str(self.path))
        self.model = self.weights.model

    def artifact(self, *slot_limits, **options) -> Path:
        folder = self.folder / "-".join(["artifact", *map(str, [*slot_limits, *chain(*options.items())])])
        return folder if folder.exists() else build_for(self.path, folder, *slot_limits, **options)

    def tokens(self, count, seed=0):
        return random_tokens(self.model, count, np.arange(self.model.experts), np.random.default_rng(seed))

    def reference(self, index, x, ids, routing):
        layer = next(layer for layer in self.model.layers if layer.index == index)
        return reference(self.weights, layer, x, ids, routing)


class SmallModel(GeneratedModel):
    """Layers 1 and 2, of 12 experts, after a dense one."""

    def __init__(self, folder: Path):
        layers = [("Q4_K", "Q4_K", "Q6_K"), ("Q2_0", "Q4_0", "Q8_0")]
        super().__init__(folder, hidden=512, ffn=256, experts=12, top_k=3, layers=layers, dense_layers=1)
