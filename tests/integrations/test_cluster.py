"""Ranks on loopback, with gloo and the cpu back end unless a test says otherwise."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch.distributed as dist

from strata_compile.cli.build import compile_into
from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest_file import read_manifest
from strata_compile.formats.plans.cluster import Part
from strata_compile.integrations import load_model
from strata_compile.integrations.cluster.ranks import Ranks, check_agreement
from support.answers import Talker
from support.artifacts import build_for
from support.clusters import build_cluster
from support.command import run
from support.family_models import EXPERTS, draft_layer, write_model
from support.tiny_models import save_tiny

pytestmark = [pytest.mark.torch, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback")]

RUN_MAIN = "from strata_compile.cli.main import main; main()"
MAIN = [sys.executable, "-c", RUN_MAIN]
PROMPT = "Why are there tides?"
ASK = ["--backend", "cpu", "--raw", "--prompt", PROMPT]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "STRATA_CPU_THREADS": "1"}
PATIENCE_SECONDS = 300
NO_DEADLINES = {"STRATA_CLUSTER_START_SECONDS": "3000", "STRATA_CLUSTER_STEP_SECONDS": "3000"}
ON_THE_STAND_IN = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support.stand_in.driver import Driver
from support.stand_in.install import installed
from support.stand_in.machines import devices_like_the_card_at_hand

with installed(Driver(devices_like_the_card_at_hand(1))):
    {RUN_MAIN}
"""
JOIN = """
import pathlib, signal, sys, torch
from strata_compile.formats.artifact import read_artifact
from strata_compile.formats.errors import InputError
from strata_compile.integrations.cluster.ranks import Ranks, Terms

artifact = read_artifact(pathlib.Path(sys.argv[1]))
ranks = Ranks(artifact.manifest.part)
"""
JOIN_AND_HANG = f"""{JOIN}
ranks.meet(artifact.manifest.model.fingerprint)
ranks.agree(Terms())
ranks.start(torch.device("cpu"))
signal.pause()
"""
JOIN_AND_LIST_CHUNKS = f"""{JOIN}
from strata_compile.integrations.cluster.step import joined

ranks.meet("model")
with joined(ranks, artifact, backend="cpu", model=None, dense=None) as stepper:
    sizes = []
    stepper.lm.model.layers[0].register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[1]))
    stepper.follow() if ranks.part.rank else stepper.extend([5] * 600)
ranks.close()
print(sizes)
"""
JOIN_AND_LIST_THREADS = f"""{JOIN}
try:
    ranks.meet("model")
except InputError:
    print(*(file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
SHOW_UP_AND_DIE = """
from datetime import timedelta
from strata_compile.integrations.cluster.meeting import _open_store

_open_store(timedelta(seconds=300)).add("1", 1)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def pair(talker, tmp_path_factory):
    return build_cluster(talker.path, tmp_path_factory.mktemp("cluster") / "pair", a=EXPERTS, b=EXPERTS)


@pytest.fixture(scope="module")
def without_family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fallback")
    return build_cluster(save_tiny("deepseek_v3", folder / "model"), folder / "pair", a=16, b=8)


@pytest.fixture
def start():
    """Starts ranks as torchrun on separate machines would, where nothing but the ranks sees one go."""
    with ExitStack() as stack:

        def ranks(*commands, **variables):
            shared = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(len(commands))}
            for rank, command in enumerate(commands):
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
                env = shared | variables | {"RANK": str(rank)}
                process = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
                stack.callback(process.kill)
                yield process

        yield lambda *commands, **variables: list(ranks(*commands, **variables))


def generate(folder):
    return [*MAIN, "generate", folder, *ASK, "--max-tokens", "4000"]


def serve(folder):
    return [*MAIN, "serve", folder, "--backend", "cpu", "--port", "0"]


def ending(process):
    errors = process.communicate(timeout=PATIENCE_SECONDS)[1]
    return process.returncode, errors


def under_torchrun(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    pipes = {"capture_output": True, "text": True, "timeout": PATIENCE_SECONDS}
    result = subprocess.run([*torchrun, *MAIN, *arguments], env=os.environ | LOOPBACK, check=False, **pipes)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["tokens"], result.stderr


def port_of(server):
    said = []
    for line in server.stderr:
        if found := re.search(r":(\d+)/v1", line):
            return int(found[1])
        said.append(line)
    pytest.fail("".join(said))


def test_two_ranks_under_torchrun_give_the_exact_tokens(talker, pair):
    tokens, said = under_torchrun("generate", pair, *ASK, "--max-tokens", "24", "--json")
    assert tokens == talker.tokens(PROMPT, 24) and "transformers" not in said


def test_a_model_without_a_family_runs_in_transformers(without_family, tmp_path):
    flags = [*ASK, "--max-tokens", "24", "--json"]
    one = build_for(without_family.with_name("model"), tmp_path / "one")
    tokens, said = under_torchrun("generate", without_family, *flags)
    assert tokens == json.loads(run("generate", one, *flags).stdout)["tokens"] and len(set(tokens)) > 4
    assert said.count("runs in transformers, which is slower") == 1


def test_a_model_without_a_family_is_not_served(without_family, start):
    first, second = map(ending, start(serve(without_family), serve(without_family), **NO_DEADLINES))
    assert first[0] == 2 and "only `generate` runs such a model" in first[1]
    assert second[0] == 1


def test_artifacts_of_the_first_release_run_compiled(talker, pair, start, tmp_path):
    for host in "ab":
        plan = read_manifest(pair / host)
        compile_into(tmp_path / host, replace(plan, model=replace(plan.model, graph=None)))
    first, second = start(*([*generate(tmp_path / host), "--max-tokens", "8", "--json"] for host in "ab"))
    answer, errors = first.communicate(timeout=PATIENCE_SECONDS)
    assert (first.returncode, ending(second)[0], "transformers" in errors) == (0, 0, False), errors
    assert json.loads(answer)["tokens"] == talker.tokens(PROMPT)


@pytest.mark.parametrize(
    ("back_end", "transport", "hosts"),
    [
        pytest.param("cpu", "gloo", "abc", id="three on the cpu"),
        pytest.param("stand-in", "gloo", "ab", id="emulated"),
        pytest.param("cuda", "gloo", "ab", id="gloo", marks=pytest.mark.gpu),
        pytest.param("cuda", "nccl", "ab", id="nccl", marks=pytest.mark.gpu),
    ],
)
def test_ranks_give_the_exact_tokens(back_end, transport, hosts, start, tmp_path):
    talker = Talker(tmp_path / "model", layers=len(hosts))
    folder = build_cluster(talker.path, tmp_path / "parts", "--cpu-share", 0, **dict.fromkeys(hosts, EXPERTS))
    command = [sys.executable, "-c", ON_THE_STAND_IN] if back_end == "stand-in" else MAIN.copy()
    command += ["generate", folder, "--backend", back_end.replace("stand-in", "cuda"), *ASK[2:]]
    command += ["--max-tokens", "12", "--json"]
    # NCCL lets ranks share a card only if it takes them for different machines.
    commands = [["env", f"NCCL_HOSTID={host}", *command] for host in hosts]
    nccl = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG_FILE": "/dev/stderr"}
    first, *others = start(*commands, **nccl, STRATA_CLUSTER_TRANSPORT=transport)

    answer, errors = first.communicate(timeout=PATIENCE_SECONDS)
    endings = [(first.returncode, errors), *map(ending, others)]
    assert not any(status for status, _ in endings), endings
    assert json.loads(answer)["tokens"] == talker.tokens(PROMPT, 12)


def test_a_server_drafts_reuses_prefixes_outlasts_the_deadline_and_stops_all(start, tmp_path):
    talker = Talker(tmp_path / "model", "qwen35moe")
    draft = write_model(tmp_path / "draft", "qwen35moe", **draft_layer("qwen35moe", alone=True))
    folder = build_cluster(talker.path, tmp_path / "parts", "--draft-model", draft, a=EXPERTS, b=2 * EXPERTS)
    command = [*serve(folder), "--draft", "mtp"]
    first, second = start(command, command, STRATA_CLUSTER_STEP_SECONDS="6")
    address, opener = f"http://127.0.0.1:{port_of(first)}", build_opener(ProxyHandler({}))

    def complete(ids):
        body = json.dumps({"prompt": ids, "max_tokens": 8, "temperature": 0}).encode()
        request = Request(f"{address}/v1/completions", body, {"Content-Type": "application/json"})
        with opener.open(request, timeout=PATIENCE_SECONDS) as response:
            reply = json.load(response)
        assert reply["choices"][0]["text"] == talker.text(ids)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    ids = talker.tokenizer.encode(PROMPT * 4)
    assert complete(ids) == 0
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(8)
    assert complete([*ids, *talker.tokens(ids), 40, 41]) >= len(ids)
    with opener.open(f"{address}/metrics") as response:
        assert float(re.search(r"^\w*drafted_tokens_total (.*)", response.read().decode(), re.M)[1]) > 0
    first.send_signal(signal.SIGINT)
    assert [ending(first)[0], ending(second)[0]] == [0, 0]


@pytest.mark.parametrize("killed", [0, 1])
def test_an_idle_server_ends_with_a_killed_rank(killed, pair, start):
    ranks = start(serve(pair), serve(pair), **NO_DEADLINES)
    port_of(ranks[0])
    ranks[killed].kill()
    status, errors = ending(ranks[1 - killed])
    assert status == 1 and f"lost host {'ab'[killed]} (rank {killed})" in errors


def test_in_transformers_a_prompt_goes_in_the_smallest_chunk_of_any_host(without_family, start, tmp_path):
    plans = {host: read_manifest(without_family / host) for host in "ab"}
    assert plans["a"].settings.chunk_tokens > 600
    plans["b"] = replace(plans["b"], settings=replace(plans["b"].settings, chunk_tokens=256))
    for host, plan in plans.items():
        compile_into(tmp_path / host, plan)
    first, second = start(*([sys.executable, "-c", JOIN_AND_LIST_CHUNKS, tmp_path / host] for host in plans))
    sizes, errors = first.communicate(timeout=PATIENCE_SECONDS)
    assert (first.returncode, ending(second)[0]) == (0, 0), errors
    assert json.loads(sizes) == [256, 256, 88]


def test_a_killed_rank_ends_the_other_without_the_deadline(pair, start):
    first, second = start(generate(pair), generate(pair), **NO_DEADLINES)
    assert first.stdout.read(1), ending(first)
    second.kill()
    status, errors = ending(first)
    assert status == 1
    assert "error: Host a lost host b (rank 1)" in errors


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_before_the_meeting_tells_the_other_why(failing, pair, start, tmp_path):
    commands = [generate(tmp_path / "absent" if rank == failing else pair) for rank in range(2)]
    endings = list(map(ending, start(*commands, **NO_DEADLINES)))
    assert [status for status, _ in endings] == [1 + (rank == failing) for rank in range(2)], endings
    assert f"rank {failing} has failed: There is no {tmp_path / 'absent'}" in endings[1 - failing][1]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_slip_in_one_ranks_flags_ends_the_other(failing, pair, start):
    commands = [[*generate(pair), *["--kv-type", "q5"] * (rank == failing)] for rank in range(2)]
    endings = list(map(ending, start(*commands, **NO_DEADLINES)))
    assert [status for status, _ in endings] == [1 + (rank == failing) for rank in range(2)], endings


def test_a_rank_that_dies_at_the_meeting_ends_the_other(pair, start):
    first, _ = start(generate(pair), [sys.executable, "-c", SHOW_UP_AND_DIE], **NO_DEADLINES)
    status, errors = ending(first)
    assert status == 1 and "Host a lost host b (rank 1) before all had met" in errors


def test_under_torchrun_a_rank_that_never_comes_is_soon_given_up(pair, start):
    import torch.distributed as dist

    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    agent = {
        "TORCHELASTIC_RUN_ID": "x",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_PORT": str(store.port),
    }
    sooner = f"from strata_compile.integrations.cluster import ranks; ranks._TORCHRUN_SECONDS = 2; {RUN_MAIN}"
    first, _ = start([sys.executable, "-c", sooner, *generate(pair)[len(MAIN) :]], ["true"], **agent)
    status, errors = ending(first)
    assert status == 1 and "no answer within 2 s" in errors


def test_a_hung_rank_ends_the_other_at_the_deadline(pair, start):
    hung = [sys.executable, "-c", JOIN_AND_HANG, pair / "a"]
    _, second = start(hung, generate(pair), STRATA_CLUSTER_STEP_SECONDS="5")
    status, errors = ending(second)
    assert status == 1
    assert "error: Host b lost host a (rank 0): no answer within 5 s" in errors


def test_artifacts_of_different_builds_are_refused_by_all(talker, pair, start, tmp_path):
    other = build_cluster(talker.path, tmp_path / "other", "--context", 512, a=EXPERTS, b=EXPERTS)
    for status, errors in map(ending, start(generate(pair / "a"), generate(other / "b"))):
        assert status == 2
        assert "from different builds" in errors


def test_a_refused_rank_leaves_no_thread_that_could_abort_its_exit(pair, start):
    command = [sys.executable, "-c", JOIN_AND_LIST_THREADS, pair / "a"]
    for process in start(command, command):
        names, errors = process.communicate(timeout=PATIENCE_SECONDS)
        assert process.returncode == 0, errors
        assert names and "gloo" not in names


@pytest.mark.parametrize(
    ("second", "message"),
    [(["other", "1", "gloo", "b"], "different models"), (["model", "1", "gloo", "a"], "artifacts of a, a")],
)
def test_ranks_that_disagree_are_named(pair, second, message):
    with pytest.raises(InputError, match=message):
        check_agreement(read_manifest(pair / "a").part, [["model", "1", "gloo", "a"], second])


def test_ranks_that_poll_get_all_bytes_even_those_that_look_unwritten(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, sent = dist.HashStore(), [np.full(4096, byte, np.uint8) for byte in (0xFF, 0, 7)]

    def run_rank(rank):
        ranks, got = Ranks(Part("build", ("a", "b"), rank, rank, rank + 1)), []
        ranks._group = ranks._messages = dist.ProcessGroupGloo(store, rank, 2)
        ranks._polls = True
        for values in sent:
            if rank:
                ranks.receive_values(received := np.ones_like(values))
                ranks.tell(0, received.tobytes())
            else:
                ranks.send_values(values)
                got.append(ranks.listen(1))
        return got, ranks

    with ThreadPoolExecutor(2) as threads:
        (echoed, _), _ = threads.map(run_rank, range(2))
    assert echoed == [values.tobytes() for values in sent]


def test_a_part_is_no_whole_model(pair):
    with pytest.raises(InputError, match="only layers 1 to 1"):
        load_model(pair / "b", backend="cpu")
