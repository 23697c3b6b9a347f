"""Past a limit a machine, a cluster or a text is refused by name, and in little memory."""

import gzip
from pathlib import Path

import pytest

from strata_compile.formats.disk.text_file import decode_text
from strata_compile.formats.errors import InputError
from strata_compile.formats.machines.cluster_file import read_cluster
from strata_compile.formats.machines.machine_file import parse_machine, read_machine
from strata_compile.formats.units import GIB, MIB
from strata_compile.planner.options import PlanOptions
from support.clusters import NETWORK
from support.machine_files import CSV, TOPOLOGY, XML
from support.mutation import refused

GPU = '[[gpu]]\nname = "T4"\n'
LOG = "<nvidia_smi_log>{}</nvidia_smi_log>"
MACHINES = {
    "larger than 256 KiB": GPU + "#" * 300_000,
    "TOML: it is nested too deeply": "a = " + "[" * 10_000,
    "a line has more than 128 dots": '"#".' * 10_000 + "a = 1",
    "uuid of gpu0 must be a name": GPU + "uuid = " + ("{" + "a." * 3 + "a = ") * 32 + "1" + "}" * 32,
    "TOML: .*5000 digits": GPU + "memory = " + "9" * 5000,
    "name of gpu0 should have at most 256": GPU.replace("T4", "T" * 300),
    "must be a name in quotes": GPU + 'uuid = "\\u007f"',
    "65 cards, and the limit is 64": GPU * 65,
    "more than 1024 TiB": GPU + 'memory = "99999999999 TiB"',
    "960 is less than 100 kB/s": GPU + "bandwidth = 960",
    "nan is not a rate": GPU + "link = nan",
    "inf is not a size": GPU + "memory = inf",
    "10 s at most": GPU + 'hop_time = "999999 ms"',
    "must be 1,000,000,000 at most": GPU + f"max_experts = {2**64}",
    "XML is cut off or damaged": LOG.format("<a>" * 1000),
    "more than 262,144 tags": LOG.format("<a/>" * 300_000),
    "the XML has 65 cards": LOG.format("<gpu/>" * 65),
    "undefined entity": '<!DOCTYPE x [<!ENTITY a "T4">]>' + XML.replace("T4", "&a;"),
    "more than 32 runs": XML * 33,
    "more than 4,096 lines": "name\n" + "T4\n" * 5000,
    "more than 64 cards": "name\n" + "T4\n" * 65,
    "name is longer than 256": "name\n" + "T" * 300,
    "no PCIe generation": CSV.replace("1, 4, 16", "1, 99, 16"),
    "not valid TOML": "| 0" + " " * 100_000 + "x",  # over which a pattern once took cubic time
}


@pytest.mark.parametrize("message", MACHINES)
def test_a_machine(message):
    data = MACHINES[message].encode()
    with refused(f"^big.*{message}", most_mib=16):
        parse_machine(data, Path("big"))


def test_xml_may_be_as_deep_as_its_tags_allow():
    deep = XML.replace("</gpu>", "<a>" * 130_000 + "</a>" * 130_000 + "</gpu>")
    assert parse_machine(deep.encode(), Path("deep")) == parse_machine(XML.encode(), Path("plain"))


def test_a_card_is_never_its_own_peer():
    machine = parse_machine((CSV + TOPOLOGY.replace(" X ", "NV4")).encode(), Path("cards"))
    assert [gpu.peer_access for gpu in machine.gpus] == [(1,), (0,)]


@pytest.mark.parametrize("read", [read_machine, read_cluster])
def test_a_model_given_by_mistake_is_not_read(tmp_path, read):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.truncate(GIB)
    with refused("model.gguf is larger than 4 MiB", most_mib=1):
        read(tmp_path / "model.gguf")


def test_gzip_bombs():
    bomb = gzip.compress(bytes(MIB)) * 1024
    with refused("big unzips to more than 4 MiB", most_mib=16):
        parse_machine(bomb, Path("big"))
    with refused("big unzips to more than 200 times its size", most_mib=32):
        decode_text(bomb, "big")


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ("[[host]]\n" * 65, "65 hosts, and the limit"),
        ('[[host]]\nname = "a"\nmachine = "\\u0000"', "machine of host a must be a name"),
    ],
    ids=["many", "no path"],
)
def test_a_cluster(tmp_path, hosts, message):
    (tmp_path / "cluster.toml").write_text(NETWORK + hosts)
    with pytest.raises(InputError, match=message):
        read_cluster(tmp_path / "cluster.toml")


def test_a_flag():
    with pytest.raises(InputError, match=r"--context is .* up to 1,000,000,000"):
        PlanOptions(context=2**64)
