"""Puts tools, earlier calls and their results into the form that a chat template reads."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from strata_compile.engine.template import TemplateRefusalError, render_template
from strata_compile.engine.tools.calls import Calling
from strata_compile.engine.tools.syntaxes import HARMONY, Syntax, syntax_of
from strata_compile.formats.errors import InputError

_Object = dict[str, Any]
_REMEDY = "Leave them out, or use a chat template that is made for tools."


def definitions(tools: Sequence[Mapping[str, Any]]) -> list[_Object]:
    """With the fields that a client may leave out, and that templates take for granted."""
    complete: dict[str, _Object] = {}
    for tool in tools:
        name, function = _function(tool, "tool")
        if name in complete:
            raise InputError(f"Two tools have the name {name!r}.")
        if not isinstance(parameters := function.get("parameters") or {"type": "object"}, Mapping):
            raise InputError(f"The parameters of the tool {name!r} must be a JSON schema.")
        function.setdefault("description", "")
        function.pop("strict", None)  # it is for the grammar, and not for the model to read
        function["parameters"] = {**parameters, "properties": parameters.get("properties") or {}}
        complete[name] = {"type": "function", "function": function}
    return list(complete.values())


def calling_of(template: str, tools: Sequence[Mapping[str, Any]], parallel: bool) -> Calling:
    if not _habits(template).shows_tools:
        raise InputError(f"The model's chat template has no place for tools. {_REMEDY}")
    if (syntax := syntax_of(template)) is None:
        raise InputError(f"The model's chat template writes calls of tools in an unknown syntax. {_REMEDY}")
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in definitions(tools)}
    return Calling(syntax, schemas, parallel, any(_function(tool, "tool")[1].get("strict") for tool in tools))


def with_parsed_calls(chat: Sequence[Mapping[str, Any]], template: str) -> list[_Object]:
    """Arguments become objects, so that they are escaped as text. Ids get the form that the model knows."""
    syntax, turns, count = syntax_of(template), [dict(turn) for turn in chat], 0
    known: dict[object, _Object] = {}
    for turn in turns:
        if turn.get("role") == "tool" and (answered := known.get(turn.get("tool_call_id"))):
            turn |= {"tool_call_id": answered["id"], "name": answered["function"]["name"]}
        for call in turn.pop("tool_calls", None) or ():
            name, function = _function(call, "tool call")
            known[call.get("id")] = parsed = {
                "type": "function",
                "id": _id(syntax, call.get("id"), name, count),
                "function": {"name": name, "arguments": _arguments(function.get("arguments"))},
            }
            turn.setdefault("tool_calls", []).append(parsed)
            count += 1
        if _is_about_tools(turn) and turn.get("content") is None:
            turn["content"] = ""
    return turns


def as_the_template_reads(turns: list[_Object], template: str) -> list[_Object]:
    """For turns from `with_parsed_calls` that have been escaped."""
    if not any(map(_is_about_tools, turns)):
        return turns
    habits, syntax = _habits(template), syntax_of(template)
    written = syntax if syntax and syntax.arguments == "envelope" and not habits.shows_calls else None
    if not habits.shows_results and any(turn.get("role") == "tool" for turn in turns):
        raise InputError(f"The model's chat template has no place for the results of tools. {_REMEDY}")
    for turn in filter(lambda turn: "tool_calls" in turn, turns):
        if not (habits.shows_calls or written):
            raise InputError(f"The model's chat template has no place for calls of tools. {_REMEDY}")
        functions = [call["function"] for call in turn["tool_calls"]]
        if written:
            calls = (written.begin[0] + json.dumps(f, ensure_ascii=False) + written.end for f in functions)
            text = written.opening[0].replace(" ", "") + written.separator.join(calls) + written.closing
            content = turn["content"]
            turn["content"] = content + text if isinstance(content, str) else [*content, _part(text)]
        elif habits.arguments_as_text:
            for function in functions:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if syntax is HARMONY and turn.get("thinking") and turn["content"]:  # it refuses a call with both
            turn |= {"thinking": f"{turn['thinking']}\n\n{turn['content']}", "content": ""}
    return turns if habits.shows_every_call or written else _one_call_a_turn(turns)


def _part(text: str) -> _Object:
    return {"type": "text", "text": text}


def _is_about_tools(turn: _Object) -> bool:
    return "tool_calls" in turn or turn.get("role") == "tool"


def _function(holder: object, what: str) -> tuple[str, _Object]:
    function = holder.get("function", holder) if isinstance(holder, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name:
        raise InputError(f"Each {what} must be a function with a name.")
    return name, {field: value for field, value in function.items() if value is not None}


def _arguments(given: object) -> object:
    """A client sends back even a call that was cut off, and the conversation has to go on."""
    value = given or {}
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, Mapping) else {"invalid_json": given}


def _id(syntax: Syntax | None, given: object, name: str, count: int) -> object:
    if syntax and syntax.ids == "name and number":
        return f"functions.{name}:{count}"
    if not given or (syntax and syntax.ids == "nine characters"):
        return hashlib.sha256(str(count).encode()).hexdigest()[:9]
    return given


def _one_call_a_turn(turns: list[_Object]) -> list[_Object]:
    """Each call is followed by its result."""
    left, ordered = list(turns), []
    while left:
        turn = left.pop(0)
        if "tool_calls" not in turn:
            ordered.append(turn)
        for call in turn.get("tool_calls", ()):
            ordered.append(turn | {"tool_calls": [call]})
            turn = {"role": "assistant", "content": ""}
            results = (at for at, later in enumerate(left) if later.get("tool_call_id") == call["id"])
            if (at := next(results, None)) is not None:
                ordered.append(left.pop(at))
    return ordered


@dataclass(frozen=True)
class _Habits:
    shows_tools: bool
    shows_calls: bool
    shows_every_call: bool
    shows_results: bool
    arguments_as_text: bool


@lru_cache(maxsize=8)
def _habits(template: str) -> _Habits:
    """Found by trial, since a template drops without a word what it has no place for."""
    as_text = "ARGUMENT0" not in (shown := _trial(template, 1, False)) or (
        "{'key'" in shown and '"key"' not in shown.rpartition("Look.")[2]
    )
    if as_text:
        shown = _trial(template, 1, True) or shown
    return _Habits(
        "DESCRIPTION" in _trial(template, 0, False),
        "ARGUMENT0" in shown,
        "ARGUMENT1" in _trial(template, 2, as_text),
        "RESULT0" in shown,
        as_text,
    )


def _trial(template: str, calls: int, as_text: bool) -> str:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    tool = {"name": "look", "description": "DESCRIPTION", "parameters": parameters}
    turn: _Object = {"role": "assistant", "content": "", "tool_calls": []}
    messages = [{"role": "user", "content": "Look."}, *([turn] if calls else [])]
    for at in range(calls):
        arguments = {"key": f"ARGUMENT{at}"}
        function = {"name": "look", "arguments": json.dumps(arguments) if as_text else arguments}
        turn["tool_calls"].append({"type": "function", "id": f"{at:09}", "function": function})
        messages.append(
            {"role": "tool", "tool_call_id": f"{at:09}", "name": "look", "content": f"RESULT{at}"}
        )
    variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": True, "messages": messages}
    with suppress(TemplateRefusalError):
        return render_template(template, variables | {"tools": definitions([tool])})
    return ""
