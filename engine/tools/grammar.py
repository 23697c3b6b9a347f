"""The llguidance grammar of a whole answer: free reasoning, then JSON or calls in the model's syntax."""

import json
import re
from collections.abc import Iterable, Mapping

from strata_compile.engine.grammar import MOST_SCHEMA_KEYS, GrammarError
from strata_compile.engine.prompt import EncodedPrompt
from strata_compile.engine.reasoning import reasoning_tags
from strata_compile.engine.tools.calls import (
    Calling,
    Schema,
    alternatives,
    listed_values,
    properties_of,
    types_of,
)
from strata_compile.engine.tools.syntaxes import GEMMA_QUOTE, HARMONY, Fields, Syntax
from strata_compile.formats.errors import InputError

# With free whitespace, a model that wants to say something else writes blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# A tool's schema is written for no grammar, so keywords that llguidance lacks do not refuse the request.
_TOOL_LAYOUT = _LAYOUT | {"lenient": True, "coerce_one_of": True}
_BLANKS = r"/[ \n]{1,2}/?"
_GEMMA_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_CHARACTERS = 2**23  # of all rules. Each argument's may repeat its tool's definitions
_TOO_LARGE = "The schema cannot be enforced, since it"


def grammar_for(
    prompt: EncodedPrompt, *, schema: Schema | None = None, tool_choice: str = "auto", parallel: bool = True
) -> str | None:
    """`tool_choice` is "auto", "required" or a tool's name. None means that nothing is to be enforced."""
    calling, forced = prompt.calling, tool_choice != "auto"
    if forced and not calling:
        raise InputError("tool_choice asks for a call, but there are no tools.")
    if calling and tool_choice not in ("auto", "required", *calling.tools):
        raise InputError(f"tool_choice names {tool_choice!r}, which is not among the tools.")
    is_free = schema is None and not forced
    if is_free and not (calling and calling.strict):
        return None
    grammar, answers = _Grammar(prompt), []
    try:
        if schema is not None and not forced:
            answers.append(grammar.json_answer(schema or {"type": "object"}))
        if calling and is_free:
            answers.append(grammar.text_then_calls(calling, parallel))
        elif calling:
            named = tool_choice not in ("auto", "required")
            names = [tool_choice] if named else list(calling.tools)
            answers.append(grammar.calls(calling, names, parallel and not named))
    except RecursionError:
        raise GrammarError(f"{_TOO_LARGE} is nested too deeply.") from None
    start = f"start: {'' if is_free else grammar.reasoning()} {_either(answers)}"
    return "\n".join([start, *(f"{name}: {body}" for name, body in grammar.rules.items())])


class _Grammar:
    """Each method returns an expression in Lark's notation, and adds the rules that it refers to."""

    def __init__(self, prompt: EncodedPrompt) -> None:
        self.rules: dict[str, str] = {}
        self._prompt, self._tokenizer = prompt, prompt.tokenizer
        self._tokens = prompt.tokenizer.added_tokens if prompt.tokenizer else {}
        self._markers = prompt.tokenizer.markers if prompt.tokenizer else frozenset()
        self._in_channels = "<|message|>" in self._tokens and prompt.phase == "start"
        self._gemma_rules: dict[str, str] = {}  # of the tool in hand
        self._characters = 0

    def reasoning(self) -> str:
        phase, calling = self._prompt.phase, self._prompt.calling
        if self._in_channels:
            thought = self._any_tokens_but("<|end|>", "<|start|>", "<|channel|>", "<|message|>")
            header, end = map(self._literal, ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"))
            return f"({header} {thought} {end})?"
        tags = reasoning_tags(self._tokenizer) if self._tokenizer else None
        if tags is None or phase not in ("start", "opened", "reasoning"):
            return ""
        if tags.closing in self._tokens:
            call = self._split(calling.syntax.starts[0])[1:2] if calling else []
            thought = f"{self._any_tokens_but(tags.closing, *call)} <[{self._tokens[tags.closing]}]>"
        else:
            thought = self._text_until(tags.closing)
        if phase == "start":
            return f"({self._literal(chr(10) + tags.opening)} {thought} {_BLANKS})?"
        return f"{thought} {_BLANKS}"

    def json_answer(self, schema: Schema) -> str:
        _require_few_keys(schema)
        header = self._literal("<|channel|>final<|message|>") if self._in_channels else ""
        return f"{header} {self._json(schema, _LAYOUT)}"

    def text_then_calls(self, calling: Calling, parallel: bool) -> str:
        """The whole answer. It is free until the model writes the token that starts a call, if it does.

        No token may fit two branches, since llguidance would follow only one.
        """
        syntax = calling.syntax
        lead, *rest = self._split(syntax.starts[0])
        if not rest:
            raise GrammarError(
                "`strict` cannot be enforced, since this model has no token that starts a call."
            )
        if syntax is HARMONY:
            return self._messages_then_call(calling)
        calls = self.calls(calling, list(calling.tools), parallel)
        calls = calls.replace(self._literal(lead, " "), "", 1)  # which is among the free tokens
        tags = reasoning_tags(self._tokenizer) if self._tokenizer else None
        if not tags or tags.closing not in self._tokens or syntax.ends_reasoning:
            return f"{self._any_tokens_but(rest[0])} ({calls})?"
        opener = self._split(tags.opening)[1:2]
        text = self._any_tokens_but(rest[0], *opener)
        thought = f"{self._any_tokens_but(tags.closing)} {self._literal(tags.closing)}"
        if self._prompt.phase in ("opened", "reasoning"):
            return f"{thought} {self._any_tokens_but(rest[0])} ({calls})?"
        reasoned = f"({self._literal(opener[0])} {thought} {text})*" if opener else ""
        return f"{text} {reasoned} ({calls})?"

    def _messages_then_call(self, calling: Calling) -> str:
        text = self._any_tokens_but("<|end|>", "<|start|>", "<|channel|>", "<|message|>")
        if not self._in_channels:  # it continues a message
            return text
        aloud, final = (self._literal(f"<|channel|>{name}<|message|>") for name in ("commentary", "final"))
        remark = f"({aloud} {text} {self._literal('<|end|><|start|>assistant')})?"
        call = self.calls(calling, list(calling.tools), parallel=False)
        return f"{self.reasoning()} {remark} ({final} {text} | {call})"

    def calls(self, calling: Calling, names: list[str], parallel: bool) -> str:
        syntax = calling.syntax
        choices = (self._call(syntax, name, {**calling.tools[name], "type": "object"}) for name in names)
        call = self._rule(_either(choices))
        more = f"({self._literal(syntax.separator)} {call})*" if parallel and syntax is not HARMONY else ""
        return f"{self._literal(syntax.opening[0], ' ')} {call} {more} {self._literal(syntax.closing)}"

    def _call(self, syntax: Syntax, name: str, schema: Schema) -> str:
        _require_few_keys(schema)
        self._gemma_rules.clear()
        # Unlike a schema for an answer, a tool's means that it has no other arguments.
        schema = {"additionalProperties": False, **schema} if schema.get("properties") else schema
        if syntax.arguments == "envelope":
            head = f'{syntax.begin[0]}{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            return f"{self._literal(head)} {self._json(schema)} {self._literal('}' + syntax.end)}"
        if syntax.ids == "name and number":
            head = f"{self._literal(syntax.begin[0] + name + syntax.numbered)} /[0-9]{{1,4}}/"
            head += f" {self._literal(syntax.named)}"
        else:
            kind = " <|constrain|>json" if syntax is HARMONY else ""
            head = self._literal(syntax.begin[0] + name + kind + syntax.named)
        if isinstance(syntax.arguments, Fields):
            arguments = self._fields(syntax.arguments, schema)
        else:
            arguments = self._gemma(schema, schema) if syntax.arguments == "gemma" else self._json(schema)
        return f"{head} {arguments} {self._literal(syntax.end)}"

    def _fields(self, fields: Fields, root: Schema) -> str:
        found, end = [], self._literal(fields.end)
        for key, schema in properties_of(root, root).items():
            bare = self._literal(fields.key + key + fields.value, "")
            typed = self._literal(fields.key + key + (fields.json_value or fields.value), "")
            choices = []
            for each in alternatives(schema, root):
                types = types_of(each, root)
                if "string" in types or not types:
                    choices.append(f"{bare} {self._string(each, fields.end)}")
                    if types - {"string"}:
                        each = {**each, "type": sorted(types - {"string"})}
                if types - {"string"}:
                    shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
                    choices.append(f"{typed} {self._json({**each, **shared})} {end}")
            found.append(f'({_either(choices)} "\\n"?){"" if key in _required(root) else "?"}')
        return " ".join(found)

    def _string(self, schema: Schema, end: str) -> str:
        """Without quotes or escapes, and with its `end`."""
        if values := [value for value in listed_values(schema) if isinstance(value, str)]:
            return _either(self._literal(value + end, "") for value in values)
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not isinstance(least, int) or not (most == "" or isinstance(most, int)):
            raise InputError("minLength and maxLength in a tool's parameters must be whole numbers.")
        return self._text_until(end, f"{{{least},{most}}}")

    def _gemma(self, schema: object, root: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._gemma_rules:  # named first, since a schema may refer to itself
            name = self._gemma_rules[key] = self._rule("")
            self.rules[name] = _either(
                self._gemma_value(kind, each, root)
                for each in alternatives(schema, root)
                for kind in sorted(types_of(each, root)) or _GEMMA_TYPES
            )
        return self._gemma_rules[key]

    def _gemma_value(self, kind: str, schema: Schema, root: Schema) -> str:
        if kind == "string":
            return f"{self._literal(GEMMA_QUOTE)} {self._string(schema, GEMMA_QUOTE)}"
        if kind == "array":
            item = self._gemma(schema.get("items"), root)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind != "object":
            return self._json({**schema, "type": kind})
        if not (properties := properties_of(schema, root)):
            pair = f"/[A-Za-z0-9_]+:/ {self._gemma(schema.get('additionalProperties'), root)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        first = later = '""'  # the keys from here on, without and with a comma before them
        for key in sorted(properties, reverse=True):
            pair = f"{json.dumps(key + ':')} {self._gemma(properties[key], root)} {later}"
            optional = key not in _required(schema)
            first = self._rule(f"{pair} | {first}" if optional else pair)
            later = self._rule(f'"," {pair} | {later}' if optional else f'"," {pair}')
        return f'"{{" {first} "}}"'

    def _json(self, schema: Schema, layout: Mapping[str, object] = _TOOL_LAYOUT) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': layout})}")

    def _text_until(self, end: str, count: str = "*") -> str:
        lead, *rest = self._split(end)
        text = f"/(?s:.{count}){_pattern(lead, '')}/"
        return f"{text} {self._literal(''.join(rest))}" if rest else self._rule(text, "[lazy]")

    def _any_tokens_but(self, *markers: str) -> str:
        assert self._tokenizer
        barred = self._tokenizer.stop_tokens | {self._tokens[m] for m in markers if m in self._tokens}
        return f"<[^{','.join(map(str, sorted(barred)))}]>*"

    def _literal(self, text: str, optional: str = "\n") -> str:
        """A marker must be its token: text that spells it would only quote it."""
        parts = []
        for place, part in enumerate(self._split(text)):
            if place % 2:
                parts.append(f"<[{self._tokens[part]}]>")
            elif part:
                needed = part.strip(optional)
                parts.append(f"/{_pattern(part, optional)}/" if needed else f"{json.dumps(part)}?")
        return " ".join(parts)

    def _split(self, text: str) -> list[str]:
        """Text and markers by turns."""
        markers = sorted((marker for marker in self._markers if marker in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]

    def _rule(self, body: str, attributes: str = "") -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise GrammarError(f"{_TOO_LARGE} is too large.")
        name = f"rule_{len(self.rules)}"
        self.rules[name + attributes] = body
        return name


def _require_few_keys(schema: Schema) -> None:
    left, keys = list[object]([schema]), 0
    while left:
        if isinstance(each := left.pop(), Mapping):
            left += each.values()
            if (keys := keys + len(each) + len(_required(each))) > MOST_SCHEMA_KEYS:
                raise GrammarError(f"{_TOO_LARGE} has over {MOST_SCHEMA_KEYS:,} keys.")
        elif isinstance(each, list | tuple):
            left += each


def _pattern(text: str, optional: str) -> str:
    return "".join((c if c.isalnum() else f"\\x{{{ord(c):x}}}") + "?" * (c == optional) for c in text)


def _either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _required(schema: Schema) -> list[object]:
    return required if isinstance(required := schema.get("required"), list) else []
