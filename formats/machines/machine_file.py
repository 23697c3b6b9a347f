"""machine.toml: the host and its cards, as a person or `probe` writes them. Or nvidia-smi's output."""

import codecs
import difflib
import gzip
import json
import re
import tomllib
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

from strata_compile.formats.cluster import Network
from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.machine import Gpu, Host, Machine, System
from strata_compile.formats.machines.catalogue import describe_unknown, look_up
from strata_compile.formats.machines.nvidia_smi import parse_output
from strata_compile.formats.machines.smi_machine import machine_of
from strata_compile.formats.units import exact_rate, exact_size, parse_rate, parse_size


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{value!r} is not a name in quotes.")
    return value.strip()


def _arch(value: object) -> str:
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])([af]?)", str(value).strip().lower())
    if match is None:
        raise InputError(f'{value!r} is not an architecture such as "sm_86".')
    arch = f"sm_{match[1]}{match[2]}"
    if match[3]:
        raise InputError(f'{value!r} is a compiler target, not the architecture of a card. Write "{arch}".')
    return arch


def _count(value: object) -> int:
    if not re.fullmatch(r"[0-9]+", str(value)):
        raise InputError(f"{value!r} is not a whole number, zero or more.")
    return int(str(value))


def _card_memory(value: object) -> int:
    return parse_size(value, always_binary=True)


def _microseconds(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*(?:[u\u00b5\u03bc]s|(ms))", str(value).strip())
    if match is None:
        raise InputError(f'{value!r} is not a time such as "10 us".')
    return float(match[1]) * (1000 if match[2] else 1)


def _spell_microseconds(time_us: float) -> str:
    return f"{Decimal(repr(time_us)).normalize():f} us"


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{value!r} is neither true nor false, without quotes.")
    return value


def _positions(value: object) -> tuple[int, ...]:
    if not isinstance(value, list):
        raise InputError(f"{value!r} is not a list of cards, such as [1, 2].")
    return tuple(sorted({_count(item) for item in value}))


def _system(value: object) -> str:
    system = str(value).strip().lower()
    if system not in get_args(System):
        raise InputError(f"{value!r} is none of {', '.join(get_args(System))}.")
    return system


@dataclass(frozen=True)
class _Key:
    """How a key of the file becomes a field of `Host` or `Gpu`, and back."""

    field: str
    parse: Callable[[object], object]
    spell: Callable[[Any], object] = str
    may_be_zero: bool = False


_HOST_KEYS = {
    "ram": _Key("ram_bytes", parse_size, exact_size),
    "bandwidth": _Key("bandwidth_bytes_per_s", parse_rate, exact_rate),
    "pinnable": _Key("pinnable_bytes", parse_size, exact_size, may_be_zero=True),
    "system": _Key("system", _system),
}
_GPU_KEYS = {
    "name": _Key("name", _text),
    "uuid": _Key("uuid", _text),
    "arch": _Key("arch", _arch),
    "memory": _Key("memory_bytes", _card_memory, exact_size),
    "in_use": _Key("in_use_bytes", _card_memory, exact_size, may_be_zero=True),
    "bandwidth": _Key("bandwidth_bytes_per_s", parse_rate, exact_rate),
    "link": _Key("link_bytes_per_s", parse_rate, exact_rate),
    "expert_budget": _Key("expert_budget_bytes", parse_size, exact_size, may_be_zero=True),
    "max_experts": _Key("max_experts", _count, int, may_be_zero=True),
    "layer_time": _Key("layer_us", _microseconds, _spell_microseconds, may_be_zero=True),
    "hop_time": _Key("hop_us", _microseconds, _spell_microseconds, may_be_zero=True),
    "miss_time": _Key("miss_us", _microseconds, _spell_microseconds, may_be_zero=True),
    "measured": _Key("measured", _flag, bool, may_be_zero=True),
    "peer_access": _Key("peer_access", _positions, list),
}
_NETWORK_KEYS = {
    "bandwidth": _Key("bandwidth_bytes_per_s", parse_rate),
    "latency": _Key("latency_us", _microseconds, may_be_zero=True),
}
_CATALOGUE_KEYS = ("arch", "memory", "bandwidth", "link")


def read_machine(path: Path) -> Machine:
    return parse_machine(read_file(path, "machine file"), path)


def parse_machine(data: bytes, origin: Path) -> Machine:
    """The machine that `data` describes, with what it leaves out taken from the catalogue."""
    try:
        return _either_kind(_unzipped(data))
    except tomllib.TOMLDecodeError as error:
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
    tables = [_dump_table("[host]", machine.host, _HOST_KEYS)]
    tables += [_dump_table("[[gpu]]", gpu, _GPU_KEYS) for gpu in machine.gpus]
    return "\n".join(tables).encode()


def _dump_table(header: str, record: Host | Gpu, keys: Mapping[str, _Key]) -> str:
    lines = [
        f"{name} = {json.dumps(key.spell(value), ensure_ascii=False)}"
        for name, key in keys.items()
        if (value := getattr(record, key.field)) not in (None, ())
    ]
    return "\n".join([header, *lines, ""])


def _unzipped(data: bytes) -> bytes:
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"the gzip is cut off or damaged ({error}). Copy the file again.") from error


def _either_kind(data: bytes) -> Machine:
    try:
        return machine_of_tables(tomllib.loads(decode_toml(data)))
    except tomllib.TOMLDecodeError:
        if (output := parse_output(data)) is None:
            raise
    return machine_of(output)


def decode_toml(data: bytes) -> str:
    """Windows editors add byte-order marks, and PowerShell redirects into UTF-16."""
    utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments and labels can hold other than ASCII, so a legacy code page does no harm.
    text = data.decode("utf-16" if utf_16 else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def machine_of_tables(document: dict[str, Any]) -> Machine:
    refuse_unknown_keys(document, ("host", "gpu"), "the top level")
    tables = document.get("gpu", [])
    if not isinstance(tables, list):
        tables = [tables]  # [gpu] for [[gpu]], which is unambiguous with one card
    if not tables:
        raise InputError('there is no card. Add a [[gpu]] table with a line such as name = "RTX 3090".')
    gpus = tuple(_gpu(table, f"gpu{position}") for position, table in enumerate(tables))
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid is not None]
    if len(set(uuids)) < len(uuids):
        raise InputError("two cards have the same uuid. Correct it, or leave it out.")
    for position, gpu in enumerate(gpus):
        if not set(gpu.peer_access) <= set(range(len(gpus))) - {position}:
            raise InputError(f"peer_access of gpu{position} must list other cards of this file, from 0.")
    return Machine(Host(**_fields(document.get("host", {}), _HOST_KEYS, "[host]")), gpus)


def network_of_table(table: object) -> Network:
    """A cluster file's [network], whose figures are spelt as a machine's are."""
    fields = _fields(table, _NETWORK_KEYS, "[network]")
    if len(fields) < len(_NETWORK_KEYS):
        raise InputError('[network] needs two lines such as bandwidth = "1.25 GB/s" and latency = "100 us".')
    return Network(**fields)


def _gpu(table: Any, where: str) -> Gpu:
    fields = _fields(table, _GPU_KEYS, where)
    missing = ", ".join(key for key in _CATALOGUE_KEYS if key not in table)
    name = fields.pop("name", None)
    if not missing:
        return Gpu(name=name or f"{fields['arch']} card", **fields)
    if name is None:
        raise InputError(f'{where} needs a name from the catalogue, such as "RTX 3090", or else: {missing}.')
    nominal = look_up(name)
    if nominal is None:
        raise InputError(f"{where}: {describe_unknown(name)}\nCorrect the name, or also give: {missing}.")
    return replace(nominal, **fields)


def _fields(table: object, keys: Mapping[str, _Key], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table with keys among {', '.join(keys)}.")
    refuse_unknown_keys(table, keys, where)
    fields = {}
    for name, value in table.items():
        key = keys[name]
        try:
            fields[key.field] = key.parse(value)
        except InputError as error:
            raise InputError(f"{name} of {where}: {error}") from error
        if fields[key.field] == 0 and not key.may_be_zero:
            raise InputError(f"{name} of {where} must be more than zero.")
    return fields


def refuse_unknown_keys(given: Collection[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, n=1)
            advice = f"Did you mean {near[0]!r}?" if near else f"Its keys are {', '.join(known)}."
            raise InputError(f"{where} has an unknown key {name!r}. {advice}")
