"""The compiled model on several hosts, which here are threads, against the same on one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import Queue

import numpy as np
import pytest

from benchmarks.versus.file import RandomFile
from benchmarks.versus.parts import Shape
from benchmarks.versus.sinkhorn_models import deepseek4, glm5
from strata_compile.engine.opening import open_model
from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.errors import StrataError
from strata_compile.formats.kernels.batch import Mode
from strata_compile.integrations.cluster.follower import Follower
from strata_compile.integrations.cluster.opening import RankOpener, follow, leading
from strata_compile.runtime.cpu.store import HostStore
from strata_compile.runtime.model.language_model import CacheFullError
from strata_compile.runtime.model.steps import Bias, Draw, Feed
from support.clusters import build_cluster
from support.command import run
from support.family_models import EXPERTS, FLASH_NEXT, VOCABULARY, draft_layer, write_assistant, write_model
from support.scheduling import answer, scheduler_of
from support.stand_in.machines import devices_like_the_card_at_hand

pytestmark = pytest.mark.torch

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=400).tolist()
PATIENCE_SECONDS = 120


class Queues:
    """In place of `Ranks`. None in a queue is a connection that has closed."""

    def __init__(self, part, queues, barrier):
        self.part, self._queues, self._barrier = part, queues, barrier

    def agree(self, terms=None):
        for rank in range(1, len(self.part.hosts)) if terms else ():
            self._queues[0, rank].put(terms)
        return terms or self._take(0)

    def start(self, _device):
        self._barrier.wait(PATIENCE_SECONDS)

    def tell(self, rank, message):
        self._queues[self.part.rank, rank].put(bytearray(message))

    def listen(self, rank):
        return self._take(rank)

    def send_values(self, values):
        self._queues[self.part.rank, self.part.rank + 1].put(values.copy())

    def receive_values(self, values):
        values[:] = self._take(self.part.rank - 1)

    def close(self):
        self._barrier.abort()
        for rank in range(len(self.part.hosts)):
            self._queues[self.part.rank, rank].put(None)

    def _take(self, rank):
        if (taken := self._queues[rank, self.part.rank].get(timeout=PATIENCE_SECONDS)) is None:
            raise StrataError(f"lost rank {rank}")
        return taken


@contextmanager
def cluster(folder, backends, edit=lambda artifact: artifact, **options):
    artifacts = [edit(read_artifact(path)) for path in sorted(folder.iterdir())]
    ranks, barrier = range(len(artifacts)), threading.Barrier(len(artifacts))
    queues = {(sender, receiver): Queue() for sender in ranks for receiver in ranks}
    first, *later = (
        RankOpener(Queues(each.manifest.part, queues, barrier), each, backends[n % len(backends)])
        for n, each in enumerate(artifacts)
    )

    def following(host):
        try:
            follow(host, host.ranks.agree())
        finally:
            host.ranks.close()

    with ThreadPoolExecutor(len(later)) as pool:
        followers = [pool.submit(following, host) for host in later]
        try:
            with leading(first, **options) as lm:
                yield lm
        finally:
            first.ranks.close()
        for each in followers:
            each.result()


def built(folder, architecture, held, *flags, cards=1, **model):
    """For one machine, and for hosts that hold the experts of so many layers."""
    path = write_model(folder / "model", architecture, **model)
    flags = "--cpu-share", 0, *flags
    assert run("build", path, "--gpu", "H200", "-o", folder / "one", *flags).status == 0
    slots = {name: count * EXPERTS // cards for name, count in zip("abc", held, strict=False)}
    flags += ("--layout", "split") * (cards > 1)
    return folder / "one", build_cluster(path, folder / "hosts", *flags, cards=cards, **slots)


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def back_end(request, stand_in):
    if request.param == "stand-in":
        stand_in(devices_like_the_card_at_hand(2))
    return "cpu" if request.param == "cpu" else "cuda"


def steps_of(lm, length=70):
    """Every kind of step and draw, on a sequence and its fork."""
    first, results = lm.new_sequence(), []
    for start in range(0, length, 32):
        lm.logits([Feed(first, TOKENS[start : min(start + 32, length)], 0)], Mode.PROMPT, goes_on=True)
    results += [lm.logits([Feed(first, TOKENS[:11], 10)], Mode.PROMPT)]
    second = lm.fork(first)
    results += [lm.logits([Feed(first, [5]), Feed(second, [6, 7], 2)], Mode.VERIFY)]
    seen, logits = np.arange(VOCABULARY) % 3 == 0, np.empty(VOCABULARY, np.float32)
    for draw in (
        Draw(),
        Draw(temperature=1.5, top_k=40, top_p=0.9, min_p=0.01, uniform=0.7, logits_out=logits),
        Draw(repetition_penalty=50.0, seen=seen),
        Draw(bias=Bias(np.array([3, 77]), np.float32([-9, 99]))),
        Draw(allowed=lambda: np.full(VOCABULARY // 8, 16, np.uint8)),
    ):
        results += [lm.sample([Feed(first, [8]), Feed(second, [9])], Mode.DECODE, [draw, Draw()])]
    assert results[-2][0] == 77 and results[-1][0] % 8 == 4
    return [*results, logits]


def assert_same(ours, theirs):
    for each, other in zip(ours, theirs, strict=True):
        assert np.isfinite(other).all()
        np.testing.assert_array_equal(each, other)


@pytest.mark.parametrize(
    "architecture", ["qwen3moe", "granitemoe", "gpt-oss", "qwen3next", FLASH_NEXT, "gemma4"]
)
def test_three_hosts_give_the_bits_of_one(architecture, back_end, tmp_path):
    one, hosts = built(tmp_path, architecture, (1, 1, 1), layers=3)
    with open_model(one, backend=back_end, sequences=2) as lm:
        expected = steps_of(lm)
    with cluster(hosts, [back_end], sequences=2) as lm:
        assert len(lm.experts.layers) == 1
        assert_same(steps_of(lm), expected)


@pytest.mark.parametrize("make", [glm5, deepseek4])
def test_hosts_hand_on_mixing_streams_and_chosen_blocks_and_have_their_own_rotations(
    make, back_end, tmp_path
):
    """GLM's last layer goes by the choice of an indexer on the host before."""
    recipe = make(Shape(8192, 1024, 8 if make is glm5 else 2, 1, 1, 0, EXPERTS, 2, 256))
    keys = {".attention.indexer.types": [True] * 7 + [False], ".attention.indexer.top_k": 8}
    (file := RandomFile(replace(recipe, keys=recipe.keys | keys), tmp_path)).fill()
    flags = "--cpu-share", 0, "--incomplete"  # it has no tokenizer
    assert run("build", file.path, "--gpu", "H200", "-o", tmp_path / "one", *flags).status == 0
    slots = dict.fromkeys("ab", EXPERTS * (3 if make is glm5 else 1))
    hosts, results = build_cluster(file.path, tmp_path / "hosts", *flags, **slots), []
    for opening in (
        partial(open_model, tmp_path / "one", backend=back_end),
        partial(cluster, hosts, [back_end]),
    ):
        with opening() as lm:
            sequence = lm.new_sequence()
            results += [[lm.logits([Feed(sequence, TOKENS[:38], 2)], Mode.PROMPT)]]
            results[-1] += [lm.logits([Feed(sequence, [5, 6], 2)], Mode.VERIFY)]
    assert_same(*results)


def test_each_host_may_have_a_split_and_the_first_chooses_the_kv_type(stand_in, tmp_path):
    stand_in(devices_like_the_card_at_hand(2))
    one, hosts = built(tmp_path, "qwen3moe", (2, 2), cards=2, layers=4)
    with open_model(one, backend="cuda", sequences=2, kv_type="q8_0") as lm:
        expected = steps_of(lm)
    with cluster(hosts, ["cuda"], sequences=2, kv_type="q8_0") as lm:
        assert len(lm.experts.handoffs) == 1
        assert_same(steps_of(lm), expected)


@pytest.mark.parametrize("backends", [("cpu", "cuda"), ("cuda", "cpu")])
def test_hosts_may_have_different_back_ends(backends, stand_in, tmp_path, monkeypatch):
    """Flash-Next passes on a value that is narrower than a warp. The card also takes its copy engine."""
    monkeypatch.setattr("strata_compile.runtime.cuda.executor.WINDOW_BYTES", 4096)
    stand_in(devices_like_the_card_at_hand(1))
    one, hosts = built(tmp_path, FLASH_NEXT, (1, 1))
    with open_model(one, backend="cpu") as lm:
        expected = lm.logits([Feed(lm.new_sequence(), TOKENS[:20], 20)], Mode.PROMPT)
    with cluster(hosts, backends) as lm:
        found = lm.logits([Feed(lm.new_sequence(), TOKENS[:20], 20)], Mode.PROMPT)
    assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.01


def test_drafts_and_parked_conversations_are_those_of_one_host(back_end, tmp_path):
    one, hosts = built(tmp_path, FLASH_NEXT, (1, 2), **draft_layer(FLASH_NEXT))

    def talk(lm):
        scheduler = scheduler_of(lm, draft="mtp")
        request, tokens = answer(scheduler, TOKENS[:70], 16)
        assert request.drafted_tokens
        while scheduler._conversations.make_room():
            pass
        assert scheduler.kept_tokens()["ram"] and not scheduler.kept_tokens()["card"]
        request, more = answer(scheduler, [*TOKENS[:70], *tokens, 1, 2, 3], 4)
        assert request.reused_tokens >= 70
        lm.write_history(sequence := lm.new_sequence(), [7, 4, 7])
        lm.logits([Feed(sequence, [7, 4, 7], 0)], Mode.PROMPT)
        seven = Draw(bias=Bias(np.array([7]), np.float32([99])))
        (verdict,) = lm.verify([Feed(sequence, [4, 5], 2)], [seven] * 2, 2, looks_up=True)
        assert (verdict.matched, verdict.following[:2]) == (3, [4, 7])
        pages = lm.save_pages(lm.hold(sequence, 0, 1))
        return [tokens, more, *verdict, lm.draft_logits(1), lm.page_bytes, len(pages[0])]

    with open_model(one, backend=back_end) as lm:
        expected = talk(lm)
    with cluster(hosts, [back_end]) as lm:
        assert_same(talk(lm), expected)


def test_an_assistant_is_on_the_host_whose_caches_it_reads(tmp_path):
    """The first host has room for three layers of four."""
    flags = "--draft-model", write_assistant(tmp_path / "assistant.gguf")
    one, hosts = built(tmp_path, "gemma4", (3, 2), *flags, layers=4)
    assert read_artifact(hosts / "b").manifest.part.layers == range(2, 5)

    def draft(lm):
        (verdict,) = lm.verify([Feed(lm.new_sequence(), [4, 5], 2)], [Draw()] * 2, 2)
        return [*verdict, lm.draft_logits(1)]

    with open_model(one, backend="cpu") as lm:
        expected = draft(lm)
    with cluster(hosts, ["cpu"]) as lm:
        assert_same(draft(lm), expected)


def small_reserve(artifact):
    plan = artifact.manifest
    return replace(artifact, manifest=replace(plan, settings=replace(plan.settings, context=64, grows=True)))


def test_a_later_hosts_lack_of_memory_changes_nothing(tmp_path, monkeypatch):
    one, hosts = built(tmp_path, "qwen3moe", (1, 1))
    with open_model(one, backend="cpu") as lm:
        expected = lm.logits([Feed(lm.new_sequence(), TOKENS[:100])], Mode.PROMPT)
    allocate = HostStore.allocate

    def only_on_the_first(store, size_bytes):
        return allocate(store, size_bytes) if threading.current_thread() is threading.main_thread() else None

    with cluster(hosts, ["cpu"], small_reserve) as lm:
        feeds = [Feed(sequence := lm.new_sequence(), TOKENS[:100])]
        with monkeypatch.context() as patch, pytest.raises(CacheFullError, match="On host b"):
            patch.setattr(HostStore, "allocate", only_on_the_first)
            lm.logits(feeds, Mode.PROMPT)
        assert lm.length(sequence) == 0
        np.testing.assert_array_equal(lm.logits(feeds, Mode.PROMPT), expected)
        lm.free(sequence)
        lm.trim()


def test_pages_take_a_later_hosts_slots_and_give_them_back(stand_in, tmp_path):
    def without_unused_memory(artifact):
        plan = small_reserve(artifact).manifest
        gpu = replace(
            plan.machine.gpus[0], memory_bytes=plan.cards[0].arena_bytes if plan.part.rank else 1 << 34
        )
        return replace(artifact, manifest=replace(plan, machine=replace(plan.machine, gpus=(gpu,))))

    def logits(lm):
        sequence = lm.new_sequence()
        lm.reserve(sequence, 100)
        for start in (0, 50):  # the hosts share one driver, so none may still work while another captures
            lm.logits([Feed(sequence, TOKENS[start : start + 50], 0)], Mode.PROMPT, goes_on=not start)
        return lm.logits([Feed(sequence, [1])], Mode.DECODE)

    stand_in(devices_like_the_card_at_hand(1))
    one, hosts = built(tmp_path, "qwen3moe", (1, 1), quantised=True)
    with open_model(one, backend="cuda") as lm:
        expected = logits(lm)
    with cluster(hosts, ["cuda"], without_unused_memory) as lm:
        np.testing.assert_array_equal(logits(lm), expected)
        assert lm.displaces_experts and lm.streams_misses and not lm.experts.residency[0].ceded
        lm.free(0)
        lm.trim()
        assert not (lm.displaces_experts or lm.streams_misses)


def test_the_first_host_goes_on_with_a_prompt_while_the_second_is_busy(tmp_path, monkeypatch):
    _, hosts = built(tmp_path, "qwen3moe", (1, 1))
    go_on, check = threading.Event(), Follower._check
    monkeypatch.setattr(Follower, "_check", lambda own: (go_on.wait(PATIENCE_SECONDS), check(own)))
    with cluster(hosts, ["cpu"]) as lm:
        sequence = lm.new_sequence()
        for start in (0, 20):
            lm.logits([Feed(sequence, TOKENS[start : start + 20], 0)], Mode.PROMPT, goes_on=True)
        assert lm.length(sequence) == 40 and not go_on.is_set()
        go_on.set()


def test_an_error_of_the_first_host_before_its_orders_is_only_that_steps(tmp_path):
    def refuse():
        raise KeyError

    with cluster(built(tmp_path, "qwen3moe", (1, 1))[1], ["cpu"]) as lm:
        feeds = [Feed(lm.new_sequence(), [5])]
        with pytest.raises(KeyError):
            lm.sample(feeds, Mode.DECODE, [Draw(allowed=refuse)])
        assert lm.sample(feeds, Mode.DECODE, [Draw()])[0] >= 0


def test_a_later_hosts_fault_ends_the_cluster(tmp_path, monkeypatch):
    def fail(_follower):
        raise StrataError("a fault")

    monkeypatch.setattr(Follower, "_check", fail)
    hosts, losses = built(tmp_path, "qwen3moe", (1, 1))[1], []
    with pytest.raises(StrataError, match="a fault"), cluster(hosts, ["cpu"], on_loss=losses.append) as lm:
        feeds = [Feed(lm.new_sequence(), [5])]
        for _ in range(2):
            with pytest.raises(StrataError, match="lost rank 1"):
                lm.logits(feeds, Mode.DECODE)
    assert len(losses) == 1


def test_saved_conversations_depend_on_a_later_hosts_weights(tmp_path):
    formats = set()
    for n, weight in enumerate((1, 1, 2)):
        norm = {"blk.1.ffn_norm.weight": np.full(64, weight, np.float32)}
        with cluster(built(tmp_path / str(n), "qwen3moe", (1, 1), tensors=norm)[1], ["cpu"]) as lm:
            formats.add(lm.cache_format)
    assert len(formats) == 2
