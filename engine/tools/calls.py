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
    strict: bool = False  # a call follows its tool's schema even where the model chose to make it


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


def alternatives(schema: object, root: Schema) -> Iterator[Schema]:
    """The schemas that this one refers to or offers a choice of, or else itself.

    A reference is followed once, since the ways to it may double with each step.
    """
    left, followed = [schema], set[str]()
    while left:
        if not isinstance(each := left.pop(), Mapping):
            yield {}
        elif isinstance(reference := each.get("$ref"), str):
            if reference not in followed:
                followed.add(reference)
                left.append(_target(reference, root))
        elif "type" not in each and isinstance(
            choices := each.get("anyOf") or each.get("oneOf") or each.get("allOf"), list
        ):
            left += reversed(choices)
        else:
            yield each


def _target(reference: str, root: Schema) -> object:
    target: object = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, Mapping) else None
    return target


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
