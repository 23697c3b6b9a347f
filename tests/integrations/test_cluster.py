"""Ranks on loopback, with gloo and the cpu back end unless a test says otherwise."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import Queue

import pytest
import torch

from strata_compile.cli.build import compile_into
from strata_compile.engine.generator import Generator
from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.integrations import load_model
from strata_compile.integrations.cluster.ranks import check_agreement
from strata_compile.integrations.cluster.step import ClusterStepper
from strata_compile.integrations.generation.decoder import TransformersDecoder
from strata_compile.integrations.generation.stepper import Stepper
from strata_compile.integrations.loading import load_part
from strata_compile.integrations.tokenizer import adapted
from support.artifacts import build_for
from support.clusters import write_cluster
from support.command import run
from support.tiny_gguf import TinyGguf
from support.tiny_models import FAMILIES, save_tiny, tiny_tokenizer

pytestmark = [pytest.mark.torch, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback")]

MAIN = [sys.executable, "-c", "from strata_compile.cli.main import main; main()"]
ASK = ["--backend", "cpu", "--raw", "--prompt", "Why are there tides?"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
PATIENCE_SECONDS = 300
JOIN_AND_HANG = """
import pathlib, signal, sys, torch
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.integrations.cluster.ranks import Ranks

plan = read_manifest(pathlib.Path(sys.argv[1]))
ranks = Ranks(plan.part, plan.model.fingerprint)
ranks.start(torch.device("cpu"), plan.settings.chunk_tokens)
signal.pause()
"""
JOIN_AND_LIST_CHUNKS = """
import json, pathlib, sys
from strata_compile.integrations.cluster.step import joined

with joined(pathlib.Path(sys.argv[1]), backend="cpu", model=None, dense=None) as stepper:
    sizes = []
    stepper.lm.model.layers[0].register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[1]))
    stepper.extend([5] * 600) if sys.argv[1].endswith("a") else stepper.follow()
print(json.dumps(sizes))
"""
JOIN_AND_LIST_THREADS = """
import pathlib, sys
from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.integrations.cluster.ranks import Ranks

try:
    Ranks(read_manifest(pathlib.Path(sys.argv[1])).part, "model")
except InputError:
    print(*(file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def build(checkpoint, folder, *flags, cards=1, **slot_limits):
    file = write_cluster(folder.with_suffix(".toml"), cards, **slot_limits)
    outcome = run("build", checkpoint, "--cluster", file, "-o", folder, *flags)
    assert outcome.status == 0, outcome.stderr
    assert sorted(path.name for path in folder.iterdir()) == list(slot_limits)
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def pair(tiny_qwen, tmp_path_factory):
    return build(tiny_qwen, tmp_path_factory.mktemp("cluster") / "pair", a=16, b=16)


@pytest.fixture
def start():
    """Starts ranks as torchrun on separate machines would, where nothing but the ranks sees one go."""
    with ExitStack() as stack:

        def ranks(*commands, **variables):
            shared = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(len(commands))}
            for rank, command in enumerate(commands):
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
                env = shared | variables | {"RANK": str(rank)}
                process = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
                stack.callback(process.kill)
                yield process

        yield ranks


def generate(folder):
    return [*MAIN, "generate", folder, *ASK, "--max-tokens", "4000"]


def ending(process):
    errors = process.communicate(timeout=PATIENCE_SECONDS)[1].decode()
    return process.returncode, errors


def test_two_ranks_under_torchrun_give_the_tokens_of_one_process(tiny_qwen, pair, tmp_path):
    flags = [*ASK, "--max-tokens", "24", "--json"]
    alone = json.loads(run("generate", build_for(tiny_qwen, tmp_path / "one"), *flags).stdout)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [*torchrun, *MAIN, "generate", pair, *flags]
    result = subprocess.run(
        command, env=os.environ | LOOPBACK, capture_output=True, timeout=PATIENCE_SECONDS, check=False
    )
    assert result.returncode == 0, result.stderr.decode()
    assert json.loads(result.stdout)["tokens"] == alone["tokens"]
    assert result.stderr.count(b"runs in transformers, which is slower") == 1
    assert len(set(alone["tokens"])) > 4


@pytest.mark.parametrize(
    ("back_end", "transport", "slot_limits"),
    [
        pytest.param("cpu", "gloo", {"a": 16, "b": 8, "c": 8}, id="three on the cpu"),
        pytest.param("cuda", "gloo", {"a": 16, "b": 16}, id="gloo", marks=pytest.mark.gpu),
        pytest.param("cuda", "nccl", {"a": 16, "b": 16}, id="nccl", marks=pytest.mark.gpu),
    ],
)
def test_ranks_give_the_tokens_of_one_process(back_end, transport, slot_limits, tiny_qwen, start, tmp_path):
    folder, prompt = build(tiny_qwen, tmp_path / "parts", "--cpu-share", 0, **slot_limits), ASK[-1]
    command = [*MAIN, "generate", folder, "--backend", back_end, "--raw", "--prompt", prompt]
    command += ["--max-tokens", "24", "--json"]
    # NCCL lets ranks share a card only if it takes them for different machines.
    commands = [["env", f"NCCL_HOSTID={host}", *command] for host in slot_limits]
    nccl = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG_FILE": "/dev/stderr"}
    ours = {"STRATA_CLUSTER_TRANSPORT": transport, "STRATA_CLUSTER_STEP_SECONDS": "30"}
    first, *others = start(*commands, **nccl, **ours)

    lm = load_model(build_for(tiny_qwen, tmp_path / "one", cpu_share=0.0), backend=back_end)
    with lm.routed_experts:
        tokenizer, stepper = tiny_tokenizer(), Stepper(lm, 64)
        pieces = Generator(TransformersDecoder(lm, stepper), adapted(tokenizer)).generate(
            tokenizer.encode(prompt), 24
        )
        alone = [piece.token for piece in pieces]

    answer, errors = first.communicate(timeout=PATIENCE_SECONDS)
    endings = [(first.returncode, errors.decode()), *map(ending, others)]
    assert not any(status for status, _ in endings), endings
    assert json.loads(answer)["tokens"] == alone
    assert len(set(alone)) > 4


def test_a_prompt_goes_in_the_smallest_chunk_of_any_host(pair, start, tmp_path):
    plans = {host: read_manifest(pair / host) for host in "ab"}
    assert plans["a"].settings.chunk_tokens > 600
    plans["b"] = replace(plans["b"], settings=replace(plans["b"].settings, chunk_tokens=256))
    for host, plan in plans.items():
        compile_into(tmp_path / host, plan)
    first, second = start(*([sys.executable, "-c", JOIN_AND_LIST_CHUNKS, tmp_path / host] for host in plans))
    sizes, errors = first.communicate(timeout=PATIENCE_SECONDS)
    assert (first.returncode, ending(second)[0]) == (0, 0), errors.decode()
    assert json.loads(sizes) == [256, 256, 88]


def test_a_killed_rank_ends_the_other_without_the_deadline(pair, start):
    first, second = start(generate(pair), generate(pair), STRATA_CLUSTER_STEP_SECONDS="3000")
    assert first.stdout.read(1), ending(first)
    second.kill()
    status, errors = ending(first)
    assert status == 1
    assert "error: Host a lost host b (rank 1)" in errors


def test_a_hung_rank_ends_the_other_at_the_deadline(pair, start):
    hung = [sys.executable, "-c", JOIN_AND_HANG, pair / "a"]
    _, second = start(hung, generate(pair), STRATA_CLUSTER_STEP_SECONDS="5")
    status, errors = ending(second)
    assert status == 1
    assert "error: Host b lost host a (rank 0): no answer within 5 s" in errors


def test_artifacts_of_different_builds_are_refused_by_all(tiny_qwen, pair, start, tmp_path):
    other = build(tiny_qwen, tmp_path / "other", "--context", 512, a=16, b=16)
    for status, errors in map(ending, list(start(generate(pair / "a"), generate(other / "b")))):
        assert status == 2
        assert "from different builds" in errors


def test_a_refused_rank_leaves_no_thread_that_could_abort_its_exit(pair, start):
    command = [sys.executable, "-c", JOIN_AND_LIST_THREADS, pair / "a"]
    for process in list(start(command, command)):
        names, errors = process.communicate(timeout=PATIENCE_SECONDS)
        assert process.returncode == 0, errors.decode()
        assert names and b"gloo" not in names


@pytest.mark.parametrize(
    ("second", "message"),
    [(["other", "1", "gloo", "b"], "different models"), (["model", "1", "gloo", "a"], "artifacts of a, a")],
)
def test_ranks_that_disagree_are_named(pair, second, message):
    with pytest.raises(InputError, match=message):
        check_agreement(read_manifest(pair / "a").part, [["model", "1", "gloo", "a"], second])


def test_a_part_is_no_whole_model(pair):
    with pytest.raises(InputError, match="only layers 2 to 3"):
        load_model(pair / "b", backend="cpu")


class Queues:
    """In place of `Ranks`, for hosts that are threads."""

    def __init__(self, part, inboxes):
        self.part, self._inbox, self._next = part, inboxes[part.rank], inboxes[(part.rank + 1) % len(inboxes)]

    def send(self, tensor):
        self._next.put(tensor.clone())

    def receive(self, shape, dtype):
        tensor = self._inbox.get(timeout=60)
        assert (tensor.shape, tensor.dtype) == (shape, dtype)
        return tensor


def logits_of(stepper):
    """Of two sequences, each with a prompt of several chunks that outlasts a sliding window."""
    rows = []
    for first in (5, 50):
        stepper.reset()
        rows += [stepper.extend(range(first, first + 13)), *(stepper.step(token) for token in (7, 8, 9))]
    return torch.stack(rows)


def assert_parts_equal_the_whole(source, folder, *flags, **slot_limits):
    whole = load_model(build_for(source, folder / "one"), backend="cpu")
    artifacts = sorted(build(source, folder / "parts", *flags, **slot_limits).iterdir())
    inboxes = [Queue() for _ in artifacts]
    parts = [load_part(path, backend="cpu", model=None, dense=None) for path in artifacts]
    leader, *followers = (
        ClusterStepper(lm, Queues(read_manifest(path).part, inboxes), 64, 5)
        for lm, path in zip(parts, artifacts, strict=True)
    )
    with ThreadPoolExecutor(len(followers)) as pool:
        following = [pool.submit(follower.follow) for follower in followers]
        try:
            logits = logits_of(leader)
        finally:
            for inbox in inboxes[1:]:
                inbox.put(torch.tensor([0, 0, 0]))
            for each in following:
                each.result()
    assert torch.equal(logits, logits_of(Stepper(whole, 64, 5)))
    return parts


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "nemotron_h"])
def test_three_parts_give_the_logits_of_the_whole_and_hold_only_their_own(family, tmp_path):
    first = 8 if family == "laguna" or "first_k_dense_replace" in FAMILIES[family] else 16
    parts = assert_parts_equal_the_whole(save_tiny(family, tmp_path / "model"), tmp_path, a=first, b=8, c=8)

    def held(lm):
        names = [name for name, each in lm.state_dict().items() if each.ndim == 2 and any(each.stride())]
        layers = {int(name.split(".")[2]) for name in names if name.startswith("model.layers.")}
        return layers, "model.embed_tokens.weight" in names, "lm_head.weight" in names

    assert list(map(held, parts)) == [({0, 1}, True, False), ({2}, False, False), ({3}, False, True)]
    assert [len(lm.routed_experts.layers) for lm in parts] == [first // 8, 1, 1]


def test_parts_of_a_model_whose_layers_each_do_one_thing(tmp_path):
    kinds = ["mamba", "moe", "attention", "moe", "mamba", "moe"]
    source = save_tiny("nemotron_h", tmp_path / "model", layers_block_type=kinds, num_hidden_layers=6)
    assert_parts_equal_the_whole(source, tmp_path, a=8, b=8, c=8)


def test_parts_scale_positions_by_the_whole_prompt(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
    source = save_tiny("qwen3_moe", tmp_path / "model", max_position_embeddings=8, rope_parameters=rope)
    assert_parts_equal_the_whole(source, tmp_path, a=16, b=16)


def test_parts_of_a_gguf(tmp_path):
    assert_parts_equal_the_whole(TinyGguf().write(tmp_path)[0], tmp_path, a=8, b=8)


def test_a_host_may_split_its_layers_among_its_cards(tiny_qwen, tmp_path):
    parts = assert_parts_equal_the_whole(tiny_qwen, tmp_path, "--layout", "split", cards=2, a=8, b=8)
    assert [len(lm.routed_experts.handoffs) for lm in parts] == [1, 1]
