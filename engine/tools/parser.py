"""Tells an answer's tool calls from its text, while it is written."""

import re
from collections.abc import Collection
from itertools import groupby

from strata_compile.engine.tools.arguments import FieldsObject, gemma_object, json_object, json_value, parsed
from strata_compile.engine.tools.calls import Calling, CallPart
from strata_compile.engine.tools.reader import MismatchError, Reader, Reading
from strata_compile.engine.tools.syntaxes import Fields

_ID = re.compile(r"\w*")


class CallParser:
    """`markers` are the added tokens. Where one starts a call, other tokens that spell it only quote it."""

    def __init__(self, calling: Calling, markers: Collection[str]) -> None:
        self.done = False  # no further call is wanted
        self.in_call = False
        self._calling, self._syntax, self._reader = calling, calling.syntax, Reader()
        self._names = sorted(calling.tools, key=len, reverse=True)
        self._marker_of = {
            start: max(filter(start.startswith, markers), key=len, default="")
            for start in self._syntax.starts
        }
        self._initials = {start[0] for start in self._syntax.starts}
        self._marked = set[int]()  # where in the text an added token starts
        self._said, self._space, self._spoke = "", "", False
        self._parts: list[CallPart] = []
        self._index, self._name, self._begun, self._called = 0, "", False, False
        self._settled = 0  # the text before this is either out or part of a call
        self._reading = self._answer()

    def add(self, text: str, marker: str, last: bool, finished: bool) -> tuple[str, tuple[CallPart, ...]]:
        """What is now certain. `text` may end with an added token, `marker`. See `Reader` for `finished`."""
        reader = self._reader
        reader.text, reader.ended, reader.finished = reader.text + text, last, finished
        if marker and text.endswith(marker):
            self._marked.add(len(reader.text) - len(marker))
        next(self._reading, None)
        if last and not self._called:
            self._said += self._space
        said, parts, self._said, self._parts = self._said, self._parts, "", []
        return said, tuple(_joined(list(same)) for _, same in groupby(parts, lambda part: part.index))

    def _answer(self) -> Reading[None]:
        reader = self._reader
        while not self.done and (character := (yield from reader.peek())):
            at = self._settled = reader.at
            start = (yield from reader.first_of(self._syntax.starts)) if character in self._initials else None
            if start is None:
                reader.at += 1
            elif at in self._marked or not self._marker_of[start]:
                reader.at, self.in_call = at, True
                try:
                    yield from self._calls()
                except MismatchError:
                    reader.at = max(reader.at, at + 1)
                    if self._begun:
                        self._parts.append(CallPart(self._index, None, "", broken=True))
                        self._index, self._begun = self._index + 1, False
                self.in_call = False
            if at in self._marked and reader.ended and reader.text[at:].rstrip() in self._marker_of.values():
                return  # a call of which there is nothing but the marker
            self._say(reader.text[self._settled : reader.at])

    def _say(self, text: str) -> None:
        """Whitespace waits for a word, since that which only surrounds calls is no part of the answer."""
        text, words = self._space + text, text.strip()
        certain = text.rstrip() if words else ""
        self._space = text[len(certain) :]
        self._said += certain.lstrip() if self._called and not self._spoke else certain
        self._spoke |= bool(words)

    def _calls(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        yield from reader.expect(*syntax.opening)
        while not (syntax.closing and (yield from reader.takes(syntax.closing))):
            yield from reader.expect(*syntax.begin)
            yield from self._envelope() if syntax.arguments == "envelope" else self._call()
            self._write("}")
            self._index, self._begun, self._called, self._settled = self._index + 1, False, True, reader.at
            self.done = not self._calling.parallel
            if self.done or not syntax.closing:
                return
            yield from reader.takes(syntax.separator)
        self._settled = reader.at

    def _call(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        self._name = yield from reader.expect(*self._names)
        if syntax.numbered and (yield from reader.takes(syntax.numbered)):
            yield from reader.run(_ID)
        if syntax.empty_end and (yield from reader.takes(syntax.empty_end)):
            self._write("{")
            return
        yield from reader.expect(syntax.named)
        if isinstance(syntax.arguments, Fields):
            schema = self._calling.tools[self._name]
            yield from FieldsObject(reader, self._write, syntax.arguments, syntax.end, schema).read()
        else:
            yield from (gemma_object if syntax.arguments == "gemma" else json_object)(reader, self._write)
        yield from self._end()

    def _envelope(self) -> Reading[None]:
        """Arguments that come before the name, or within a string, have to wait."""
        reader, waiting, self._name = self._reader, "{}", ""
        mark = yield from reader.expect("{")
        while mark != "}":
            key = parsed((yield from json_value(reader)))
            yield from reader.expect(":")
            is_arguments = key in ("arguments", "parameters") and not self._begun
            if is_arguments and self._name and (yield from reader.sees("{")):
                yield from json_object(reader, self._write)
            else:
                value = parsed(text := (yield from json_value(reader)))
                if is_arguments:
                    waiting = (value if isinstance(value, str) else text).strip() if value else "{}"
                elif key == "name" and value in self._names and not self._name:
                    self._name = str(value)
                elif key not in ("id", "type"):
                    raise MismatchError
            mark = yield from reader.expect(",", "}")
        if not self._name or not isinstance(parsed(waiting), dict):
            raise MismatchError
        yield from self._end()
        if not self._begun:
            self._write(waiting[:-1])

    def _end(self) -> Reading[None]:
        """A model may stop without the last tags."""
        for tag in self._syntax.end.split():
            if not (yield from self._reader.takes(tag)) and not (yield from self._reader.at_finish()):
                raise MismatchError

    def _write(self, arguments: str) -> None:
        self._parts.append(CallPart(self._index, None if self._begun else self._name, arguments))
        self._begun = True


def _joined(parts: list[CallPart]) -> CallPart:
    return CallPart(
        parts[0].index, parts[0].name, "".join(part.arguments for part in parts), parts[-1].broken
    )
