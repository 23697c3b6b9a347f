"""Turns a call's arguments into JSON text while they come, from each notation that models write."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from strata_compile.engine.tools.calls import Schema, properties_of, type_of, types_of
from strata_compile.engine.tools.reader import MismatchError, Reader, Reading
from strata_compile.engine.tools.syntaxes import GEMMA_QUOTE, Fields

# An object's last brace is never written here, so that a call which then goes wrong is no valid JSON.
Write = Callable[[str], None]

_OUTSIDE_STRINGS = frozenset(' \t\r\n{}[]:,"0123456789+-.Eeaflnrstu')
_BARE_VALUE, _BARE_KEY = re.compile(r"[^,\]}<]*"), re.compile(r"[^:{}<]*")
_KEY = re.compile(r'[^<>"\n]*')
_DEEPEST = 100


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parsed(text: str) -> object:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text.encode(), parse_constant=refuse)
    except (ValueError, RecursionError):
        raise MismatchError from None


def json_value(reader: Reader, write: Write = lambda _: None) -> Reading[str]:
    """Its whole text. A line end within a string, which JSON forbids and models write, is escaped."""
    yield from reader.space()
    if (yield from reader.peek()) not in ("{", "[", '"'):
        parsed(bare := (yield from reader.run(_BARE_VALUE)))
        return bare
    parts, depth, quoted, escaped = list[str](), 0, False, False
    while True:
        character = yield from reader.character()
        if quoted:
            quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            character = as_json(character)[1:-1] if character < " " else character
        elif character in _OUTSIDE_STRINGS:
            quoted, depth = character == '"', depth + (character in "{[") - (character in "}]")
        else:
            reader.at -= 1
            raise MismatchError
        parts.append(character)
        if not depth and not quoted:
            parsed(whole := "".join(parts))
            return whole
        write(character)


def json_object(reader: Reader, write: Write) -> Reading[None]:
    if not (yield from reader.sees("{")):
        raise MismatchError
    yield from json_value(reader, write)


def gemma_object(reader: Reader, write: Write, depth: int = 0) -> Reading[None]:
    yield from reader.expect("{")
    write("{")
    comma = ""
    while not (yield from reader.takes("}")):
        yield from reader.expect(comma)
        if (yield from reader.takes(GEMMA_QUOTE)):
            write(comma)
            yield from _gemma_string(reader, write)
        else:
            write(comma + as_json((yield from reader.run(_BARE_KEY)).strip()))
        yield from reader.expect(":")
        write(": ")
        yield from _gemma_value(reader, write, depth + 1)
        comma = ", "


def _gemma_value(reader: Reader, write: Write, depth: int) -> Reading[None]:
    if depth > _DEEPEST:
        raise MismatchError
    if (yield from reader.takes(GEMMA_QUOTE)):
        yield from _gemma_string(reader, write)
    elif (yield from reader.sees("{")):
        yield from gemma_object(reader, write, depth)
        write("}")
    elif (yield from reader.takes("[")):
        write("[")
        comma = ""
        while not (yield from reader.takes("]")):
            write((yield from reader.expect(comma)))
            yield from _gemma_value(reader, write, depth + 1)
            comma = ", "
        write("]")
    else:
        write("null" if (yield from reader.takes("None")) else (yield from json_value(reader)))


def _gemma_string(reader: Reader, write: Write) -> Reading[None]:
    write('"')
    while not (yield from reader.exactly(GEMMA_QUOTE)):
        write(as_json((yield from reader.character()))[1:-1])
    write('"')


class FieldsObject:
    """Arguments between tags, up to the call's `end`. Only the schema tells the string "1" from a number."""

    def __init__(self, reader: Reader, write: Write, fields: Fields, end: str, schema: Schema) -> None:
        self._reader, self._write, self._fields, self._end, self._schema = reader, write, fields, end, schema
        self._unseen = properties_of(schema, schema)

    def read(self) -> Reading[None]:
        reader, fields, write, before = self._reader, self._fields, self._write, "{"
        properties = dict(self._unseen)
        while (yield from reader.takes(fields.key)):
            key = (yield from reader.run(_KEY)).strip()
            self._unseen.pop(key, None)
            types = types_of(properties.get(key), self._schema)
            opened = yield from reader.expect(fields.value, fields.json_value or fields.value)
            if fields.json_value:
                types = {"string"} if opened == fields.value else set()
            if opened.endswith("\n"):
                yield from reader.exactly("\n")
            write(f"{before}{as_json(key)}: ")
            if types == {"string"}:
                write('"')
                yield from self._value(lambda character: write(as_json(character)[1:-1]))
                write('"')
            else:
                characters: list[str] = []
                yield from self._value(characters.append)
                write(_typed("".join(characters), types))
            before = ", "
        if before == "{":
            if not (yield from reader.sees(self._end)):
                raise MismatchError
            write(before)

    def _value(self, write: Write) -> Reading[None]:
        while (yield from self._reader.peek()) not in ("<", "\n") or not (yield from self._value_ends()):
            write((yield from self._reader.character()))

    def _value_ends(self) -> Reading[bool]:
        """A closing tag counts only before what may follow it. Models also leave it out."""
        reader, fields, start = self._reader, self._fields, self._reader.at
        own_line = fields.end.startswith("\n") and (yield from reader.exactly("\n"))
        if (yield from reader.peek()) == "<":
            tag = reader.at
            if (yield from reader.takes(fields.end)):
                if (yield from reader.sees(fields.key)) or (yield from reader.sees(self._end)):
                    return True
                if (yield from reader.takes(self._end.split()[0])) and (yield from reader.at_finish()):
                    return True
                unclosed = False
            elif own_line and (yield from reader.takes(fields.key)):
                unclosed = (yield from reader.run(_KEY)) in self._unseen
            else:
                unclosed = (yield from reader.takes(self._end)) and (yield from reader.at_finish())
            if unclosed:
                reader.at = tag
                return True
        reader.at = start
        return False


def _typed(text: str, types: set[str]) -> str:
    """As JSON of a type that the schema allows, or else as a string. Templates also show Python's `True`."""
    for read in (json.loads, ast.literal_eval) if types else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            kind = type_of(value)
            allowed = kind in types or (kind == "integer" and "number" in types) or "string" not in types
            if allowed and kind != "string":
                return as_json(value).encode().decode()  # which refuses half a surrogate pair
    return as_json(text)
