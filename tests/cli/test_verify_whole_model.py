"""What `verify` and `bench` do with a model that has a family."""

import json
from dataclasses import replace

import numpy as np
import pytest

from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.cuda.executor import CudaExecutor
from strata_compile.runtime.model import verify
from support.artifacts import build_for
from support.command import run
from support.family_models import EXPERTS, model_tensors, write_model


def verified(artifact, backend):
    outcome = run("verify", artifact, "--backend", backend, "--json")
    return outcome.status, json.loads(outcome.stdout)


@pytest.fixture
def short(talker):
    return talker.artifact(6, context=12)


def test_a_card_gives_the_cpus_logits(talker, card):
    status, report = verified(talker.artifact(6), card)
    assert (status, report["faults"]) == (0, [])
    assert set(report["whole_model"]) == {"prompt_error", "window_error", "single_error", "tipped_share"}
    assert all(0 < error < 0.005 for key, error in report["whole_model"].items() if "error" in key)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss", "qwen35moe"])
def test_so_it_does_with_int8_tipped_routers_and_a_share_on_the_cpu(tmp_path, card, architecture):
    path = write_model(tmp_path, architecture, quantised=True, layers=4)
    status, report = verified(build_for(path, tmp_path / "artifact", 12, cpu_share=0.5), card)
    assert (status, report["faults"]) == (0, [])
    assert max(report["whole_model"].values()) < 0.1


@pytest.mark.parametrize(
    ("mode", "regime"), [(Mode.PROMPT, "a prompt"), (Mode.VERIFY, "a window"), (Mode.DECODE, "single tokens")]
)
@pytest.mark.stand_in_sweep(mode=[Mode.VERIFY])
def test_one_wrong_row_of_any_regime_fails_and_is_not_timed(short, card, monkeypatch, mode, regime):
    logits = CudaExecutor.logits

    def last_row_shifted(executor, batch, at_router=None):
        rows = logits(executor, batch, at_router)
        rows[-1:] = np.roll(rows[-1:], batch.mode == mode)
        return rows

    monkeypatch.setattr(CudaExecutor, "logits", last_row_shifted)
    status, report = verified(short, card)
    assert status == 1 and report["faults"][0].startswith(f"the logits of {regime} are")
    assert sum("from the CPU's" in fault for fault in report["faults"]) == 1
    timed = run("bench", short, "--backend", card)
    assert timed.status == 1 and "nothing was timed" in timed.stderr
    assert timed.stdout.endswith("all bytes right\n")


def test_another_rotation_fails(short, card, monkeypatch):
    start = verify.start_model

    def with_other_pairs(backend, artifact, graph, *rest, **options):
        rotations = tuple(replace(each, adjacent=not each.adjacent) for each in graph.rotations)
        return start(backend, artifact, replace(graph, rotations=rotations), *rest, **options)

    monkeypatch.setattr(verify, "start_model", with_other_pairs)
    assert sum("from the CPU's" in fault for fault in verified(short, card)[1]["faults"]) == 3


def test_a_router_that_chooses_otherwise_fails(short, card, monkeypatch):
    tell = CudaExecutor._tell_and_launch

    def neighbours(executor, at_router, call):
        tell(executor, lambda layer, ids: at_router(layer, (ids + 1) % EXPERTS), call)

    monkeypatch.setattr(CudaExecutor, "_tell_and_launch", neighbours)
    assert "of the chosen experts are not the CPU's" in verified(short, card)[1]["faults"][-1]


def test_a_replay_that_is_one_bit_off_fails(short, card, monkeypatch):
    logits = CudaExecutor.logits

    def nudged(executor, batch, at_router=None):
        rows = logits(executor, batch, at_router)
        return rows if at_router else np.nextafter(rows, np.float32(0))

    monkeypatch.setattr(CudaExecutor, "logits", nudged)
    (fault,) = verified(short, card)[1]["faults"]
    assert fault.startswith("replayed single tokens")


def test_the_dense_part_of_another_model_is_not_verified(tmp_path):
    artifact = build_for(write_model(tmp_path), tmp_path / "artifact")
    router = {"blk.1.ffn_gate_inp.weight": model_tensors("qwen3moe", seed=1)["blk.1.ffn_gate_inp.weight"]}
    same, tuned = write_model(tmp_path / "same"), write_model(tmp_path / "tuned", tensors=router)
    outcome = run("verify", artifact, "--backend", "cpu", "--dense", tuned)
    assert outcome.status == 2 and "routers differ in 1 of 2 layers" in outcome.stderr
    assert run("verify", artifact, "--backend", "cpu", "--dense", same).status == 0


def test_what_is_not_compared_or_timed_is_said(talker, small):
    assert verified(talker.artifact(6), "cpu")[1]["whole_model"] is None
    assert "not compared whole, since" in run("verify", small.artifact(), "--backend", "cpu").stdout
    timed = json.loads(run("bench", small.artifact(), "--backend", "cpu", "--json").stdout)
    assert timed["decode_tokens_per_s"] is timed["prompt_tokens_per_s"] is timed["prompt_tokens"] is None


def test_bench_times_the_whole_model_within_its_context(short, backend):
    timed = json.loads(run("bench", short, "--backend", backend, "--json").stdout)
    assert timed["prompt_tokens"] == 6
    assert timed["prompt_tokens_per_s"] > 0 < timed["decode_tokens_per_s"]
