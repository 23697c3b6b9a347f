"""The tools that an answer may call, and the parts in which its calls come."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from strata_compile.engine.tools.syntaxes import Syntax

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Calling:
    syntax: Syntax
    tools: Mapping[str, Schema]  # each one's parameters, by its name
    parallel: bool = True  # or else the answer ends with its first call


@dataclass(frozen=True)
class CallPart:
    index: int
    name: str | None  # on a call's first part only
    arguments: str  # the next fragment of its JSON text
    broken: bool = False  # it was no call after all. Its JSON stays open, and what it said comes as text


def whole_calls(parts: Iterable[CallPart]) -> list[CallPart]:
    """One part for each call that is not broken."""
    calls: dict[int, CallPart] = {}
    for part in parts:
        first = calls.get(part.index, replace(part, arguments=""))
        calls[part.index] = replace(first, arguments=first.arguments + part.arguments, broken=part.broken)
    whole = (call for call in calls.values() if not call.broken)
    return [replace(call, index=index) for index, call in enumerate(whole)]


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def alternatives(schema: object, root: Schema, followed: tuple[str, ...] = ()) -> Iterator[Schema]:
    """The schemas that this one refers to or offers a choice of, or else itself."""
    if not isinstance(schema, Mapping):
        yield {}
    elif isinstance(reference := schema.get("$ref"), str):
        target: object = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        if reference not in followed:
            yield from alternatives(target, root, (*followed, reference))
    elif "type" not in schema and isinstance(
        choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list
    ):
        for choice in choices:
            yield from alternatives(choice, root, followed)
    else:
        yield schema


def listed_values(schema: Schema) -> list[object]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def types_of(schema: object, root: Schema) -> set[str]:
    """The JSON types that it names. None are named where any will do."""
    types = set[str]()
    for each in alternatives(schema, root):
        named = each.get("type") or list(map(type_of, listed_values(each)))
        types.update(map(str, named if isinstance(named, list) else [named]))
    return types


def properties_of(schema: object, root: Schema) -> dict[str, object]:
    found = (each.get("properties") for each in alternatives(schema, root))
    return {key: value for each in found if isinstance(each, Mapping) for key, value in each.items()}
