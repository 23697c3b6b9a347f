import json

import pytest

from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.machines.cluster_file import read_cluster
from strata_compile.formats.plans.cluster import Cluster, Network
from support.clusters import NETWORK, write_cluster
from support.command import run
from support.stand_in.machines import devices_like_the_card_at_hand

HOST = '[[host]]\nname = "a"\ngpu = [{name = "RTX 3090"}]\n'


def test_a_host_is_inline_or_a_machine_file(tmp_path):
    (tmp_path / "b.toml").write_text('[[gpu]]\nname = "RTX 4090"\n')
    (tmp_path / "c.toml").write_text(
        f'{NETWORK}{HOST}ram = "1 GiB"\n[[host]]\nname = "b"\nmachine = "b.toml"'
    )
    hosts = {
        "a": Machine(Host(2**30), (find_gpu("RTX 3090"),)),
        "b": Machine(Host(), (find_gpu("RTX 4090"),)),
    }
    assert read_cluster(tmp_path / "c.toml") == Cluster(hosts, Network(10**10, 5.0))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (HOST, [], "[network] needs"),
        (NETWORK, [], "no hosts"),
        (NETWORK.replace("GB/s", "Gb/s") + HOST, [], "counts bits"),
        (NETWORK + 'transport = "mpi"\n' + HOST, [], "be 'gloo' or 'nccl'"),
        (NETWORK + HOST + HOST, [], "two hosts are named a"),
        (NETWORK + HOST.replace('"a"', '"../a"'), [], "needs a name"),
        (NETWORK + HOST + 'machine = "m.toml"', [], "either machine"),
        (NETWORK + HOST + "rom = 1", [], "Did you mean 'ram'"),
        (NETWORK + '[[host]]\nname = "a"', [], "no card"),
        (NETWORK + '[[host]]\nname = "a"\nmachin = "a.toml"', [], "Did you mean 'machine'"),
        (NETWORK + '[[host]]\nname = "a"\n[[host.gpus]]\nname = "T4"', [], "Did you mean 'gpu'"),
        ("[[host", [], "not valid TOML"),
        (NETWORK + HOST, ["--gpu", "H200"], "neither --machine nor --gpu"),
        (NETWORK + HOST, ["--layer-split", "1"], "one machine's cards"),
        (NETWORK + HOST, ["-o", "manifest.json"], "drop -o"),
    ],
)
def test_bad_input_is_named(small, tmp_path, text, flags, message):
    (tmp_path / "cluster.toml").write_text(text)
    outcome = run("plan", small.path, "--cluster", tmp_path / "cluster.toml", *flags)
    assert outcome.status == 2
    assert message in outcome.stderr


def test_each_hosts_artifact_verifies_and_a_new_build_replaces_them(small, tmp_path):
    out, file = tmp_path / "out", write_cluster(tmp_path / "cluster.toml", a=12, b=12)
    hosts = json.loads(run("build", small.path, "--cluster", file, "-o", out, "--json").stdout)["hosts"]
    assert [(host["name"], host["first_layer"], host["end_layer"]) for host in hosts] == [
        ("a", 0, 2),
        ("b", 2, 3),
    ]
    assert [run("verify", out / name, "--backend", "cpu").status for name in "ab"] == [0, 0]
    for command in ("chat", "verify", "explain"):
        assert f"is a folder of artifacts, such as {out / 'a'}" in run(command, out).stderr
    assert "as --cluster" in run("plan", small.path, "--machine", file).stderr
    assert "one host's part" in run("export", out / "b", "--to", "csv").stderr

    outcome = run("build", small.path, "--cluster", write_cluster(file, a=12, c=24), "-o", out)
    assert "Host a is left out" in outcome.stdout
    assert [path.name for path in out.iterdir()] == ["c"]
    (out / "notes.txt").touch()
    assert "notes.txt" in run("build", small.path, "--cluster", file, "-o", out).stderr


def test_a_later_hosts_artifact_verifies_on_the_cuda_back_end(small, tmp_path, stand_in):
    stand_in(devices_like_the_card_at_hand(1))
    run(
        "build",
        small.path,
        "--cluster",
        write_cluster(tmp_path / "c.toml", a=12, b=12),
        "-o",
        tmp_path / "out",
    )
    outcome = run("verify", tmp_path / "out" / "b", "--backend", "cuda")
    assert outcome.status == 0, outcome.stderr


@pytest.mark.parametrize(("size", "message"), [("", "runs alone"), ("3", "world size is 3")])
def test_a_wrong_world_size_is_named(small, tmp_path, monkeypatch, size, message):
    run(
        "build",
        small.path,
        "--cluster",
        write_cluster(tmp_path / "c.toml", a=12, b=12),
        "-o",
        tmp_path / "out",
    )
    monkeypatch.setenv("WORLD_SIZE", size)
    for folder in (tmp_path / "out", tmp_path / "out" / "b"):
        for outcome in run("generate", folder, "--prompt", "a"), run("serve", folder, "--port", 0):
            assert outcome.status == 2
            assert message in outcome.stderr
