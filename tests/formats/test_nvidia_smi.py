import gzip
import json
from pathlib import Path

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.machines.machine_file import parse_machine, read_machine
from strata_compile.formats.units import MIB
from support.command import run
from support.machine_files import CSV, TABLE, TOPOLOGY, XML
from support.real_data import DATA

REAL = DATA / "nvidia-smi"


def parse(data):
    return parse_machine(data.encode() if isinstance(data, str) else data, Path("cards.txt"))


def memory_mib(machine):
    return [(gpu.memory_bytes / MIB, gpu.in_use_bytes / MIB) for gpu in machine.gpus]


def test_memory_picks_the_model_and_the_link_is_not_the_idle_one():
    machine = parse(CSV)
    assert memory_mib(machine) == [(16376, 500), (12288, 0)]
    assert [gpu.name for gpu in machine.gpus] == ["RTX 4070 Ti Super", "RTX 3080 12GB"]
    assert [gpu.link_bytes_per_s for gpu in machine.gpus] == [25 * 10**9, 3_125_000_000]


@pytest.mark.parametrize(
    "data",
    [
        CSV.replace("\n", "\r\n").encode("utf-16"),
        CSV.encode("utf-8-sig") * 2,
        CSV.encode("utf-16") * 2,
        CSV.replace(" ", "\N{NO-BREAK SPACE}").encode("cp1252"),
        gzip.compress(CSV.encode()),
        CSV.replace(", ", ";"),
        CSV.replace(", ", "\t").upper(),
        CSV.replace(" MiB", ""),
        f"My cards\n\n{CSV},,,\n",
    ],
)
def test_how_it_was_saved_makes_no_difference(data):
    assert parse(data) == parse(CSV)


def test_the_table_tells_windows_and_a_cut_name_that_only_one_card_fits():
    machine = parse(TABLE)
    assert (machine.host.system, machine.gpus[0].name) == ("windows", "RTX 4070 Ti Super")
    assert memory_mib(machine) == [(16376, 500)]


def test_xml_counts_the_whole_card_and_all_that_is_not_free():
    assert memory_mib(parse(XML)) == [(15360, 360)]


def test_joined_forms_list_each_card_once_and_nvlink_is_peer_access():
    assert [gpu.peer_access for gpu in parse(TABLE + CSV + TOPOLOGY).gpus] == [(1,), (0,)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TABLE.replace("16376", "12282"), "could be RTX 4070 Super, RTX 4070 Ti"),
        (CSV.replace("3080", "3085"), r"(?s)gpu1.*RTX 3080.*add arch, bandwidth:.*memory = \"12 GiB\""),
        (CSV[:-12], "has 5 values, and its header 8"),
        (CSV.replace("16376", "16.376"), "thousands"),
        (CSV.replace("500 MiB", "50000 MiB"), "more than memory.total"),
        (CSV + CSV.replace("3080", "3080 Ti"), "two computers"),
        (CSV.partition("\n")[2], "CSV with a header"),
        ("name\nTesla T4\n" * 2, "same cards or different"),
        (CSV.encode() + TOPOLOGY.encode("utf-16"), "joins UTF-16 with UTF-8"),
        (CSV.encode("utf-16") + TOPOLOGY.encode(), "joins UTF-16 with UTF-8"),
        (XML[:-30], "cut off"),
        (gzip.compress(CSV.encode())[:-9], "cut short"),
        (TOPOLOGY, "topology alone"),
        (TABLE + TOPOLOGY, "topology has 2 cards and the listing 1"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(data, message):
    with pytest.raises(InputError, match=message) as error:
        parse(data)
    assert str(error.value).startswith("cards.txt")


def test_memory_in_use_can_count_as_free(tmp_path):
    (tmp_path / "cards").write_text(TABLE)
    command = "plan", "qwen3.8-flash-next-q2_0", "--machine", tmp_path / "cards", "--json"
    busy, free = (json.loads(run(*command, *flag).stdout)["cards"][0] for flag in ([], ["--ignore-in-use"]))
    assert free["budget_bytes"] - busy["budget_bytes"] == busy["reserves"]["in use"] == 500 * MIB


@pytest.mark.skipif(not REAL.is_dir(), reason="no real nvidia-smi output")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("2x2080ti.xml", [(10989, 0)] * 2),
        ("a100-sxm4-v12.xml", [(81920, 921)]),
        ("linux-3x3090.table.txt", [(24576, 4225), (24576, 18529), (24576, 16063)]),
        ("linux-4080super-595.allfields.csv", [(16376, 1028)]),
        ("rtx-3080-v12.xml", [(10240, 1302)]),
        ("rtx-3090-v12.xml", [(24576, 318)]),
        ("windows-2080super-610.allfields.csv", [(8192, 1001)]),
        ("windows-2080super-610.table.txt", [(8192, 797)]),
    ],
)
def test_real_output(name, expected):
    assert memory_mib(read_machine(REAL / name)) == expected
