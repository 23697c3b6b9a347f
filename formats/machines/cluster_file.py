"""cluster.toml: the hosts, each a machine, and the network between them."""

import re
import tomllib
from pathlib import Path
from typing import Any

from strata_compile.formats.cluster import HOST_NAME, Cluster
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.machine import Machine
from strata_compile.formats.machines.machine_file import (
    decode_toml,
    machine_of_tables,
    network_of_table,
    read_machine,
    refuse_unknown_keys,
)


def read_cluster(path: Path) -> Cluster:
    data = read_file(path, "cluster file")
    try:
        document = tomllib.loads(decode_toml(data))
        if not isinstance(tables := document.get("host"), list) or not tables:
            raise InputError('it lists no hosts. Start each with [[host]] and a line such as name = "desk".')
        refuse_unknown_keys(document, ("host", "network"), "the top level")
        network = network_of_table(document.get("network", {}))
        return Cluster(_hosts(tables, path.parent), network)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _hosts(tables: list[Any], folder: Path) -> dict[str, Machine]:
    hosts: dict[str, Machine] = {}
    for number, table in enumerate(tables, 1):
        name = table.pop("name", None) if isinstance(table, dict) else None
        if not isinstance(name, str) or not re.fullmatch(HOST_NAME, name):
            raise InputError(f'host number {number} needs a name of letters, digits and -_., such as "desk".')
        if name.lower() in map(str.lower, hosts):
            raise InputError(f"two hosts are named {name}.")
        try:
            hosts[name] = _machine(table, folder)
        except InputError as error:
            raise InputError(f"host {name}: {error}") from error
    return hosts


def _machine(table: dict[str, Any], folder: Path) -> Machine:
    if "machine" in table:
        if len(table) > 1 or not isinstance(table["machine"], str):
            raise InputError("give either machine, a file's name in quotes, or the machine's own keys.")
        return read_machine(folder / table["machine"])
    if not (gpus := table.pop("gpu", None)):
        raise InputError('there is no card. Add machine = "FILE", or a [[host.gpu]] table.')
    return machine_of_tables({"host": table, "gpu": gpus})
