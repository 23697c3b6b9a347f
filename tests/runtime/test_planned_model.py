"""A whole model on cards of several kinds, as it was planned and stored."""

from dataclasses import replace

import numpy as np
import pytest

from strata_compile.codegen.build import build_artifact
from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.kernels.batch import Mode
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.plans.reserves import OF_THE_MACHINE
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.runtime.model.starting import start_model
from strata_compile.runtime.model.steps import Feed
from support.graphs import RandomModel, apart
from support.stand_in.machines import devices_for, gpu
from support.uncompiled import architecture_of

SHAPE = RandomModel()
CHUNK_TOKENS = 64


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """With the smallest chunks, so that a prompt of several is quick."""
    monkeypatch.setattr("strata_compile.planner.problem.choose_chunk_tokens", lambda *_: CHUNK_TOKENS)

    def build(cards, system=None, **options):
        model, machine = replace(SHAPE.model, graph=SHAPE.graph), Machine(Host(system=system), cards)
        build_artifact(plan(model, machine, (), PlanOptions(cpu_share=0, **options)), tmp_path / "a")
        return read_artifact(tmp_path / "a")

    return build


def started(artifact):
    return start_model("cuda", artifact, artifact.manifest.model.graph, SHAPE.weights, SHAPE, strict=True)


@pytest.mark.exhaustive
def test_each_card_of_a_mixed_split_runs_its_own_architectures_program(stand_in, stored):
    cards = gpu("RTX 3060"), gpu("RTX 2080 Ti")
    stand_in(devices_for(*cards))
    artifact, tokens = stored(cards, layer_split=(1,), context=64), SHAPE.tokens(21)
    assert {
        target.launches.arch: {architecture_of(kernel.cubin) for kernel in target.program.kernels}
        for target in artifact.targets
    } == {"sm_75": {"sm_75"}, "sm_86": {"sm_86"}}
    with started(artifact) as model:
        sequence = model.new_sequence()
        prompt = model.logits([Feed(sequence, tokens[:-1], 20)], Mode.PROMPT)
        step = model.logits([Feed(sequence, tokens[-1:])], Mode.DECODE)
    assert np.quantile(apart(np.concatenate([prompt, step]), SHAPE.logits(tokens)), 0.9) < 0.005


@pytest.mark.parametrize(
    ("one", "system"),
    [(gpu("RTX 3060"), "windows"), (gpu("RTX 2080 Ti", slots=6), "linux")],
    ids=["sm_86", "sm_75"],
)
@pytest.mark.sweep(system=["windows"])
def test_a_prompt_that_fills_the_context_takes_just_what_the_plan_reserves(stand_in, stored, one, system):
    driver = stand_in(devices_for(one))
    artifact, (device,), taken = stored((one,), system, context=4 * CHUNK_TOKENS), driver.devices, []
    (card,) = artifact.manifest.cards
    driver.before_call = lambda _: taken.append(device.memory_bytes - driver.memory.free_bytes(device))
    with started(artifact) as model:
        sequence = model.new_sequence()
        for seed in range(4):
            model.logits([Feed(sequence, SHAPE.tokens(CHUNK_TOKENS, seed))], Mode.PROMPT)
    planned = card.arena_bytes + sum(size for key, size in card.reserves.items() if key not in OF_THE_MACHINE)
    assert max(taken) == planned
