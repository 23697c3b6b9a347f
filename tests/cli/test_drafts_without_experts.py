"""Step's MTP layer and Gemma's assistant, as a user meets them. Neither has experts."""

import json
from dataclasses import replace

import numpy as np
import pytest

from strata_compile.engine.opening import open_model
from strata_compile.families import read_graph
from strata_compile.formats.graph.checks import graph_fault
from strata_compile.formats.graph.operators import borrows
from strata_compile.formats.kernels.batch import Mode
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.runtime.model.steps import Draw, Feed
from support.artifacts import machine_file_for
from support.command import run
from support.family_models import draft_layer, mild_scores, write_assistant, write_model
from support.feeding import EXACT, ROUNDED
from support.graphs import apart
from support.stand_in.machines import devices_like_the_card_at_hand

CARD = "--gpu", "RTX 3090"
ANSWER = "--prompt", "Tides come in, and tides go out.", "--max-tokens", 24, "--temperature", 0, "--json"
BOTH = pytest.mark.parametrize("architecture", ["step35", "gemma4"])


def written(folder, architecture, **changes):
    """Gemma has four layers, of which the assistant reads the last two."""
    if architecture == "step35":
        return write_model(folder / "model", architecture, **draft_layer(architecture))
    model = write_model(folder / "model", architecture, layers=4, tensors=mild_scores(4))
    write_assistant(model.with_name("gemma-4-26B-it-assistant-Q8_0.gguf"), **changes)
    return model


def succeeds(*arguments):
    outcome = run(*arguments)
    assert outcome.status == 0, outcome.stderr
    return outcome.stdout


def planned(model, *flags):
    succeeds("plan", model, *flags, "-o", file := model.parent.parent / "plan.json")
    return read_manifest(file)


@BOTH
def test_it_is_planned_as_a_last_layer_that_other_engines_do_not_see(tmp_path, architecture):
    model = written(tmp_path, architecture)
    plain, plan = planned(model, *CARD, "--draft", "lookup"), planned(model.parent, *CARD)
    assert plan.model.layer_count == plain.model.layer_count + 1
    assert (plan.model.layers, plan.trunk.model) == (plain.model.layers, plain.model)
    caches = [each.cards[0].reserves["KV cache"] for each in (plan, plain)]
    assert caches[0] > caches[1]


@BOTH
def test_the_answer_is_the_same_with_drafts_and_without(tmp_path, architecture):
    flags = "generate", written(tmp_path, architecture), *ANSWER, "--backend", "cpu", "--draft"
    drafted, plain = (json.loads(succeeds(*flags, each)) for each in ("mtp", "off"))
    assert drafted["drafted_tokens"] > plain["drafted_tokens"] == 0
    assert drafted["text"] == plain["text"]


def test_an_assistant_stays_on_the_card_whose_caches_it_reads(tmp_path):
    model, cards = written(tmp_path, "gemma4"), CARD * 4
    assert planned(model, *cards, "--layout", "split").cards[-1].first_layer <= 2
    assert planned(model, *cards, "--layer-split", 2).model.draft
    outcome = run("plan", model, *cards, "--layer-split", 3, "--draft", "mtp")
    assert "the assistant needs layers 2 and later on its card" in outcome.stderr
    assert planned(model, *cards, "--layer-split", 3).model.draft is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": {".embedding_length_out": 128}}, "its hidden size is 128, not 64"),
        ({"keys": {".attention.head_count_kv": 1}}, "reads 1 heads of 64, which this model does not cache"),
        ({"keys": {".attention.sliding_window_pattern": None}}, "sliding_window_pattern is missing"),
        ({"tensors": {"blk.1.attn_q.weight": None}}, "tensor blk.1.attn_q.weight is missing"),
        ({"tensors": {"blk.1.attn_k.weight": np.ones((2, 64), np.float32)}}, "attn_k.weight has no place"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(tmp_path, changes, cause):
    assert cause in run("plan", written(tmp_path, "gemma4", **changes), *CARD, "--draft", "mtp").stderr


@pytest.mark.parametrize(
    "changes", [{"lender": 0}, {"sliding_window": 5}, {"kv_type": "q8_0"}, {"kv_heads": 1}]
)
def test_a_graph_that_borrows_another_form_of_cache_is_refused(tmp_path, changes):
    model = written(tmp_path, "gemma4")
    graph = read_graph(str(model), str(next(model.parent.glob("*assistant*"))))
    edited = tuple(replace(each, **changes) if borrows(each) else each for each in graph.operators)
    assert "borrows from no cache of its own form" in graph_fault(replace(graph, operators=edited))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("architecture", "kv_type"), [("step35", "f16"), ("gemma4", "q8_0")])
def test_two_sequences_draft_in_an_emulated_split_as_on_the_cpu(tmp_path, stand_in, architecture, kv_type):
    """Step's last card has nothing but the MTP layer."""
    stand_in(devices_like_the_card_at_hand(2))
    flags = "--machine", machine_file_for(tmp_path, None, None), "--layer-split", 2, "--kv-type", kv_type
    succeeds("build", written(tmp_path, architecture), *flags, "--draft", "mtp", "-o", tmp_path / "a")
    results = []
    for backend in ("cpu", "cuda"):
        with open_model(tmp_path / "a", backend=backend, sequences=2) as lm:
            feeds = []
            for length in (1, 70):
                lm.logits([Feed(sequence := lm.new_sequence(), list(range(3, 3 + length)), 0)], Mode.PROMPT)
                feeds.append(Feed(sequence, [7, 8], 2))
            results.append((lm.verify(feeds, [Draw()] * 4, 3), lm.draft_logits(2).copy()))
    assert results[0][0] == results[1][0]
    assert apart(results[1][1], results[0][1]).max() < (EXACT if kv_type == "f16" else ROUNDED)
