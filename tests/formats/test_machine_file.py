from dataclasses import replace
from pathlib import Path

import pytest

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Gpu, Host, Machine
from strata_compile.formats.machines.catalogue import find_gpu
from strata_compile.formats.machines.machine_file import dump_machine, parse_machine, read_machine
from strata_compile.formats.units import GIB

TEXT = """\
[host]
ram = "64 GiB"  # café
bandwidth = "45 GB/s"

[[gpu]]
name = "RTX 5080"
arch = "sm_120"
memory = "16 GiB"
bandwidth = "960 GB/s"
link = "25 GB/s"
expert_budget = "9 GiB"
max_experts = 3500
"""
MACHINE = Machine(
    Host(64 * GIB, 45 * 10**9),
    (Gpu("RTX 5080", "sm_120", 16 * GIB, 960 * 10**9, 25 * 10**9, None, 9 * GIB, 3500),),
)


def parse(text):
    return parse_machine(text.encode(), Path("machine.toml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_key_however_the_file_was_saved(encoding, newline):
    assert parse_machine(TEXT.replace("\n", newline).encode(encoding), Path("machine.toml")) == MACHINE


def test_no_break_spaces_are_spaces():
    assert parse(TEXT.replace(" ", "\N{NO-BREAK SPACE}")) == MACHINE


def test_the_catalogue_fills_only_what_is_left_out():
    (gpu,) = parse('[[gpu]]\nname = "rtx3090"\nlink = 1000000\nexpert_budget = 0').gpus
    assert gpu == replace(find_gpu("RTX 3090"), link_bytes_per_s=10**6, expert_budget_bytes=0)


def test_a_full_description_needs_no_name():
    (gpu,) = parse('[gpu]\narch = 8.6\nmemory = "24 GB"\nbandwidth = "1 TB/s"\nlink = "6 GB/s"').gpus
    assert gpu == Gpu("sm_86 card", "sm_86", 24 * GIB, 10**12, 6 * 10**9)


def test_only_a_cards_memory_reads_gb_as_gib():
    (gpu,) = parse('[[gpu]]\nname = "P40"\nmemory = "22 GB"\nexpert_budget = "9 GB"').gpus
    assert (gpu.memory_bytes, gpu.expert_budget_bytes) == (22 * GIB, 9 * 10**9)


def test_measured_constants():
    text = '[host]\npinnable = "8 GiB"\nsystem = "WSL"\n[[gpu]]\nname = "T4"\n[[gpu]]\nname = "T4"\n'
    text += (
        'layer_time = "3.25 us"\nhop_time = "0.02ms"\nmiss_time = "0 µs"\nmeasured = true\npeer_access = [0]'
    )
    machine = parse(text)
    assert machine.host == Host(pinnable_bytes=8 * GIB, system="wsl")
    constants = [(g.layer_us, g.hop_us, g.miss_us, g.measured, g.peer_access) for g in machine.gpus]
    assert constants == [(4, 10, 10, False, ()), (3.25, 20, 0, True, (0,))]
    assert parse_machine(dump_machine(machine), Path("machine.toml")) == machine


def test_a_written_file_reads_back():
    odd = Gpu('A "new" card', "sm_90", 143771 << 20, 4_814_000_001, 781_250_000, "GPU-1", 12345, 0)
    for machine in (MACHINE, Machine(Host(), (odd, find_gpu("T4")))):
        assert parse_machine(dump_machine(machine), Path("machine.toml")) == machine


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no card"),
        (TEXT.replace("memory =", "memroy ="), "gpu0 has an unknown key 'memroy'. Did you mean 'memory'"),
        (TEXT.replace("[[gpu]]", "[[gpus]]"), "Did you mean 'gpu'"),
        (TEXT.replace("ram =", "cores ="), "Its keys are ram, bandwidth"),
        (TEXT.replace('"16 GiB"', "16 GiB"), "not valid TOML.*line 8"),
        (TEXT.replace("16 GiB", "lots"), "memory of gpu0: 'lots' is not a size"),
        (TEXT.replace("25 GB/s", "0 GB/s"), "link of gpu0: '0 GB/s' is less than 100 kB/s"),
        (TEXT.replace("16 GiB", "0 GiB"), "memory of gpu0 must be more than zero"),
        (TEXT.replace("3500", "-1"), "max_experts of gpu0"),
        (TEXT.replace("3500", "true"), "max_experts of gpu0 must be a whole number"),
        (TEXT.replace('"16 GiB"', "[16]"), "memory of gpu0: give one number"),
        (TEXT.replace("memory =", "memory_bytes ="), "unknown key 'memory_bytes'"),
        (TEXT + "peer_access = 1", "peer_access of gpu0 must be a list"),
        (TEXT.replace("sm_120", "Blackwell"), "not an architecture"),
        (TEXT.replace("sm_120", "sm_90a"), 'arch of gpu0: .*Write "sm_90"'),
        (TEXT + "hop_time = 10", "hop_time of gpu0: 10 is not a time"),
        (TEXT + 'measured = "yes"', "measured of gpu0 must be true or false"),
        (TEXT + "peer_access = [0]", "peer_access of gpu0 must list other cards"),
        (TEXT.replace("[host]", '[host]\nsystem = "beos"'), "system of .host. should be 'linux', 'wind"),
        ('gpu = ["RTX 3090"]', "gpu0 must be a table"),
        ('[[gpu]]\nmemory = "8 GiB"', "or else: arch, bandwidth, link"),
        ('[[gpu]]\nname = "RTX 3095"\narch = "sm_86"', "RTX 3090.*\n.*also give: memory, bandwidth, link"),
        ('[[gpu]]\nname = "T4"\nuuid = "GPU-1"\n' * 2, "same uuid"),
    ],
)
def test_a_fault_is_named_with_its_file(text, message):
    with pytest.raises(InputError, match=f"^machine.toml.*{message}"):
        parse(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.toml: cannot read the machine file"):
        read_machine(tmp_path / "absent.toml")
