"""machine.toml: the host and its cards, as a person or `probe` writes them. Or nvidia-smi's output."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from strata_compile.formats.disk.files import read_file
from strata_compile.formats.disk.gzipped import unzipped
from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_CARDS, MOST_MACHINE_BYTES
from strata_compile.formats.machine import Gpu, Host, Machine
from strata_compile.formats.machines.catalogue import describe_unknown, look_up, nominal_driver_bytes
from strata_compile.formats.machines.nvidia_smi import parse_output
from strata_compile.formats.machines.smi_machine import machine_of
from strata_compile.formats.machines.toml_tables import Cards, GpuTable, HostTable, Table
from strata_compile.formats.machines.toml_text import TomlError, parse_toml

_CATALOGUE_KEYS = ("arch", "memory", "bandwidth", "link")


class _MachineFile(Table):
    host: object = Field(default_factory=dict)
    gpu: Cards = Field(default_factory=list)


def read_machine(path: Path) -> Machine:
    return parse_machine(read_file(path, "machine file", MOST_MACHINE_BYTES), path)


def parse_machine(data: bytes, origin: Path) -> Machine:
    """The machine that `data` describes, with what it leaves out taken from the catalogue."""
    data = unzipped(data, origin, MOST_MACHINE_BYTES)
    try:
        return _either_kind(data)
    except TomlError as error:
        raise InputError(
            f"{origin} is not valid TOML: {error}.\n"
            'Names, sizes and rates go in straight quotes, as in memory = "16 GiB", '
            "and each card starts with [[gpu]].\n"
            "Nor is it nvidia-smi's table, its XML, or its CSV with a header that has `name`."
        ) from error
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def dump_machine(machine: Machine) -> bytes:
    """A file that `parse_machine` reads back to an equal machine."""
    tables = [HostTable.write("[host]", machine.host)]
    tables += [GpuTable.write("[[gpu]]", gpu) for gpu in machine.gpus]
    return "\n".join(tables).encode()


def _either_kind(data: bytes) -> Machine:
    try:
        return _described(parse_toml(data))
    except TomlError:
        if (output := parse_output(data)) is None:
            raise
    return machine_of(output)


def _described(document: dict[str, Any]) -> Machine:
    if "network" in document:
        raise InputError("it has a [network], so it is a cluster file. Give it as --cluster.")
    file = _MachineFile.read(document, "the top level")
    if not file.gpu:
        raise InputError('there is no card. Add a [[gpu]] table with a line such as name = "RTX 3090".')
    return Machine(Host(**HostTable.read(file.host, "[host]").given()), gpus_of(file.gpu))


def gpus_of(tables: Cards) -> tuple[Gpu, ...]:
    if len(tables) > MOST_CARDS:
        raise InputError(f"there are {len(tables):,} cards, and the limit is {MOST_CARDS}.")
    gpus = tuple(_gpu(table, f"gpu{position}") for position, table in enumerate(tables))
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid is not None]
    if len(set(uuids)) < len(uuids):
        raise InputError("two cards have the same uuid. Correct it, or leave it out.")
    for position, gpu in enumerate(gpus):
        if not set(gpu.peer_access) <= set(range(len(gpus))) - {position}:
            raise InputError(f"peer_access of gpu{position} must list other cards of this file, from 0.")
    return gpus


def _gpu(table: Any, where: str) -> Gpu:
    fields = GpuTable.read(table, where).given()
    missing = ", ".join(key for key in _CATALOGUE_KEYS if key not in table)
    name = fields.pop("name", None)
    if not missing:
        fields.setdefault("driver_bytes", nominal_driver_bytes(name or ""))
        return Gpu(name=name or f"{fields['arch']} card", **fields)
    if name is None:
        raise InputError(f'{where} needs a name from the catalogue, such as "RTX 3090", or else: {missing}.')
    nominal = look_up(name)
    if nominal is None:
        raise InputError(f"{where}: {describe_unknown(name)}\nCorrect the name, or also give: {missing}.")
    return replace(nominal, **fields)
