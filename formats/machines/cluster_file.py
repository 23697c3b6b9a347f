"""cluster.toml: the hosts, each a machine, and the network between them."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field

from strata_compile.formats.disk.files import read_file
from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_HOSTS, MOST_MACHINE_BYTES
from strata_compile.formats.machine import Host, Machine
from strata_compile.formats.machines.machine_file import gpus_of, read_machine
from strata_compile.formats.machines.toml_tables import Cards, HostTable, NetworkTable, Table
from strata_compile.formats.machines.toml_text import TomlError, parse_toml
from strata_compile.formats.plans.cluster import HOST_NAME, Cluster, Network


class _ClusterFile(Table):
    host: list[object]
    network: object = Field(default_factory=dict)


class _ClusterHost(HostTable):
    machine: str | None = Field(None, pattern=r"^\PC+$")  # a file's name, in place of the other keys
    gpu: Cards | None = None


def read_cluster(path: Path) -> Cluster:
    data = read_file(path, "cluster file", MOST_MACHINE_BYTES)
    try:
        document = parse_toml(data)
        if not isinstance(document.get("host"), list) or not document["host"]:
            raise InputError('it lists no hosts. Start each with [[host]] and a line such as name = "desk".')
        file = _ClusterFile.read(document, "the top level")
        network = Network(**NetworkTable.read(file.network, "[network]").given())
        return Cluster(_hosts(file.host, path.parent), network)
    except TomlError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _hosts(tables: list[Any], folder: Path) -> dict[str, Machine]:
    if len(tables) > MOST_HOSTS:
        raise InputError(f"it lists {len(tables):,} hosts, and the limit is {MOST_HOSTS}.")
    hosts: dict[str, Machine] = {}
    for number, table in enumerate(tables, 1):
        name = table.pop("name", None) if isinstance(table, dict) else None
        if not isinstance(name, str) or not re.fullmatch(HOST_NAME, name):
            raise InputError(f'host number {number} needs a name of letters, digits and -_., such as "desk".')
        if name.lower() in map(str.lower, hosts):
            raise InputError(f"two hosts are named {name}.")
        fields = _ClusterHost.read(table, f"host {name}").given()
        try:
            hosts[name] = _machine(fields, folder)
        except InputError as error:
            raise InputError(f"host {name}: {error}") from error
    return hosts


def _machine(fields: dict[str, Any], folder: Path) -> Machine:
    if "machine" in fields:
        if len(fields) > 1:
            raise InputError("give either machine, a file's name in quotes, or the machine's own keys.")
        return read_machine(folder / str(fields["machine"]))
    if not (gpus := fields.pop("gpu", None)):
        raise InputError('there is no card. Add machine = "FILE", or a [[host.gpu]] table.')
    return Machine(Host(**fields), gpus_of(gpus))
