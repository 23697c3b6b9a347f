"""The tables of a machine file and a cluster file. A field is named as in `Host`, `Gpu` or `Network`."""

import difflib
import json
import re
from functools import partial
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StrictBool,
    ValidationError,
)
from pydantic.fields import FieldInfo

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import LEAST_BYTES_PER_S, MOST_VALUE_CHARACTERS, MOST_WHOLE_NUMBER
from strata_compile.formats.machine import LEAST_OPS_PER_S, Gpu, Host, System
from strata_compile.formats.plans.cluster import Transport
from strata_compile.formats.units import (
    exact_microseconds,
    exact_rate,
    exact_size,
    parse_microseconds,
    parse_rate,
    parse_size,
)

_TERA = 10**12
# What to say of a key, where pydantic's own words are a programmer's.
_CAUSES = {
    "greater_than": "must be more than zero",
    "less_than_equal": f"must be {MOST_WHOLE_NUMBER:,} at most",
    "int_parsing": "must be a whole number",
    "bool_type": "must be true or false, without quotes",
    "string_type": "must be a name in quotes",
    "string_pattern_mismatch": "must be a name in quotes",
    "tuple_type": "must be a list such as [1, 2]",
}


def _short(value: object) -> object:
    """Errors quote the value."""
    if not isinstance(value, str | int | float) or len(str(value)) > MOST_VALUE_CHARACTERS:
        raise InputError(f"give one number, or a text of at most {MOST_VALUE_CHARACTERS} characters.")
    return value


def _arch(value: object) -> str:
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])([af]?)", str(value).strip().lower())
    if match is None:
        raise InputError(f'{value!r} is not an architecture such as "sm_86".')
    arch = f"sm_{match[1]}{match[2]}"
    if match[3]:
        raise InputError(f'{value!r} is a compiler target, not the architecture of a card. Write "{arch}".')
    return arch


def _rate(value: object) -> int:
    if (bytes_per_s := parse_rate(value)) < LEAST_BYTES_PER_S:
        raise InputError(
            f'{value!r} is less than {exact_rate(LEAST_BYTES_PER_S)}. Give a rate such as "25 GB/s".'
        )
    return bytes_per_s


def _tops(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", str(value)) or float(str(value)) < LEAST_OPS_PER_S / _TERA:
        raise InputError(f"{value!r} is not a number of trillion operations a second, such as 75.5.")
    return round(float(str(value)) * _TERA)


# Of the validators that come before a type, the last runs first.
_SHORT = BeforeValidator(_short)
_Name = Annotated[str, Field(max_length=MOST_VALUE_CHARACTERS, pattern=r"^\PC+$")]
_Arch = Annotated[str, BeforeValidator(_arch), _SHORT]
_System = Annotated[System, BeforeValidator(lambda value: str(value).strip().lower()), _SHORT]
_Count = Annotated[int, Field(ge=0, le=MOST_WHOLE_NUMBER), BeforeValidator(str), _SHORT]  # so true is not 1
_Positions = Annotated[tuple[_Count, ...], AfterValidator(lambda cards: tuple(sorted(set(cards))))]
_Size = Annotated[int, BeforeValidator(parse_size), _SHORT, PlainSerializer(exact_size)]
_Vram = Annotated[
    int, BeforeValidator(partial(parse_size, always_binary=True)), _SHORT, PlainSerializer(exact_size)
]
_Rate = Annotated[int, BeforeValidator(_rate), _SHORT, PlainSerializer(exact_rate)]
_Tops = Annotated[int, BeforeValidator(_tops), _SHORT, PlainSerializer(lambda ops_per_s: ops_per_s / _TERA)]
_Time = Annotated[float, BeforeValidator(parse_microseconds), _SHORT, PlainSerializer(exact_microseconds)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, defer_build=True)

    @classmethod
    def known_keys(cls) -> dict[str, FieldInfo]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def read(cls, table: object, where: str) -> Self:
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            # A misspelt key is also a missing one.
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        known = cls.known_keys()
        if not fault["loc"]:
            raise InputError(f"{where} must be a table with keys among {', '.join(known)}.")
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            near = difflib.get_close_matches(key.lower(), known, n=1)
            advice = f"Did you mean {near[0]!r}?" if near else f"Its keys are {', '.join(known)}."
            raise InputError(f"{where} has an unknown key {key[:60]!r}. {advice}")
        if fault["type"] == "missing":
            raise InputError(f"{where} needs a line such as {known[key].description}.")
        if fault["type"] == "value_error":
            raise InputError(f"{key} of {where}: {fault['ctx']['error']}")
        raise InputError(f"{key} of {where} {_CAUSES.get(fault['type'], fault['msg'].partition(' ')[2])}.")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set}

    @classmethod
    def write(cls, header: str, record: Host | Gpu) -> str:
        fields = {name: value for name, value in vars(record).items() if value not in (None, ())}
        keys = cls.model_construct(**fields).model_dump(by_alias=True, exclude_unset=True)
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
        return "\n".join([header, *lines, ""])


class HostTable(Table):
    ram_bytes: _Size | None = Field(None, alias="ram", gt=0)
    bandwidth_bytes_per_s: _Rate | None = Field(None, alias="bandwidth")
    pinnable_bytes: _Size | None = Field(None, alias="pinnable")
    system: _System | None = None


class GpuTable(Table):
    name: _Name | None = None
    uuid: _Name | None = None
    arch: _Arch | None = None
    memory_bytes: _Vram | None = Field(None, alias="memory", gt=0)
    in_use_bytes: _Vram | None = Field(None, alias="in_use")
    driver_bytes: _Vram | None = Field(None, alias="driver", gt=0)
    bandwidth_bytes_per_s: _Rate | None = Field(None, alias="bandwidth")
    link_bytes_per_s: _Rate | None = Field(None, alias="link")
    multiprocessors: _Count | None = Field(None, gt=0)
    matrix_ops_per_s: _Tops | None = Field(None, alias="matrix_tops")
    expert_budget_bytes: _Size | None = Field(None, alias="expert_budget")
    max_experts: _Count | None = None
    layer_us: _Time | None = Field(None, alias="layer_time")
    hop_us: _Time | None = Field(None, alias="hop_time")
    miss_us: _Time | None = Field(None, alias="miss_time")
    measured: StrictBool | None = None
    peer_access: _Positions | None = None


class NetworkTable(Table):
    bandwidth_bytes_per_s: _Rate = Field(alias="bandwidth", description='bandwidth = "1.25 GB/s"')
    latency_us: _Time = Field(alias="latency", description='latency = "100 us"')
    transport: Transport | None = None


def _listed(tables: object) -> object:
    """[gpu] for [[gpu]], which is unambiguous with one card."""
    return tables if isinstance(tables, list) else [tables]


Cards = Annotated[list[object], BeforeValidator(_listed)]
