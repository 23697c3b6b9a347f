"""Devices for the stand-in, and artifacts for them."""

from dataclasses import replace
from itertools import count

import numpy as np

from strata_compile.codegen.build import build_artifact
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.runtime.cuda.device.cards import visible_cards
from strata_compile.runtime.diagnostics.reference import relative_errors
from support.artifacts import GeneratedModel
from support.stand_in.device import Device


def gpu(name="RTX 3090", slots=None, **changes):
    return replace(find_gpu(name), max_experts=slots, **changes)


def devices_for(*gpus):
    return [Device(each.name, each.arch, each.memory_bytes, each.uuid) for each in gpus]


def devices_like_the_card_at_hand(number):
    """Those for which `build_for` builds."""
    card = find_gpu("H200")
    arch = next((visible.arch for visible in visible_cards()), card.arch)
    return [Device(f"{card.name} {ordinal}", arch, card.memory_bytes) for ordinal in range(number)]


class TinyModel(GeneratedModel):
    """Eight layers of eight experts, so that each of eight cards can have some."""

    def __init__(self, folder):
        super().__init__(folder, hidden=64, ffn=32, experts=8, top_k=2, layers=[("Q8_0",) * 3] * 8)
        self._numbers = count()

    def artifact_for(self, *gpus, **options):
        folder = self.folder / f"artifact-{next(self._numbers)}"
        build_artifact(plan(self.model, Machine(Host(), gpus), options=PlanOptions(**options)), folder)
        return folder

    def answers(self, experts, tokens=9):
        """Every layer's results, which must also be right."""
        arguments = self.tokens(tokens)
        results = [experts.forward(layer, *arguments) for layer in experts.layers]
        for layer in (0, -1):
            expected = self.reference(experts.layers[layer], *arguments).rounded
            assert relative_errors(results[layer], expected).max() < 0.01, f"layer {layer} is wrong"
        return np.array(results)


def use_several_cards(shares, peer_access, stand_in, monkeypatch):
    """Those shares of the real card, or else three cards of the stand-in."""
    if shares:
        monkeypatch.setenv("STRATA_SHARE_CARD", shares)
    else:
        stand_in(devices_like_the_card_at_hand(3), peer_access=peer_access == "1")
    monkeypatch.setenv("STRATA_SPLIT_P2P", peer_access)
