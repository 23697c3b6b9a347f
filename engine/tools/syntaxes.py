"""How each family writes tool calls: the one table behind the parser and the grammars.

Calls are `opening`, then one or more of `begin NAME named ARGUMENTS end` with a `separator` between them,
then `closing`. Of several spellings the first is the model's own, and the others are its known slips.
"""

import re
from dataclasses import astuple, dataclass, replace
from typing import Literal

Spellings = tuple[str, ...]


@dataclass(frozen=True)
class Fields:
    """Each argument is `key KEY value VALUE end`. A string is written bare, and anything else as JSON."""

    key: str
    value: str
    end: str
    json_value: str = ""  # in place of `value`, where the syntax itself says that this is no string


@dataclass(frozen=True)
class Syntax:
    name: str
    sign: str  # a pattern that finds it in a chat template
    # With "envelope", a JSON object holds the name too. Gemma's is JSON with bare keys and its own quotes.
    arguments: Fields | Literal["json", "envelope", "gemma"]
    opening: Spellings = ("",)
    begin: Spellings = ("",)
    numbered: str = ""  # comes between the name and an id of the call
    named: str = ""
    end: str = ""
    empty_end: str = ""  # in place of `named` and `end`, for a call without arguments
    separator: str = ""
    closing: str = ""
    ids: Literal["any", "nine characters", "name and number"] = "any"
    ends_reasoning: bool = False  # these models may call without closing their reasoning

    @property
    def starts(self) -> Spellings:
        """What the first call of an answer may start with."""
        return (*filter(None, self.opening), *(self.begin if "" in self.opening else ()))

    @property
    def tags(self) -> Spellings:
        """All of its fixed text."""
        fields = astuple(self.arguments) if isinstance(self.arguments, Fields) else ()
        return (*self.opening, *self.begin, self.numbered, self.named, self.end, self.closing, *fields)


GEMMA_QUOTE = '<|"|>'
HARMONY = Syntax(
    "Harmony",
    r"<\|channel\|>commentary",
    "json",
    begin=("<|channel|>commentary to=functions.",),
    named="<|message|>",
)
_DEEPSEEK = Syntax(
    "DeepSeek V3.1",
    "<｜tool▁call▁begin｜>",
    "json",
    opening=("<｜tool▁calls▁begin｜>",),
    begin=("<｜tool▁call▁begin｜>",),
    named="<｜tool▁sep｜>",
    end="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
_MISTRAL = Syntax(
    "Mistral",
    r"\[ARGS\]",
    "json",
    begin=("[TOOL_CALLS]",),
    numbered="[CALL_ID]",
    named="[ARGS]",
    ids="nine characters",
)


def _dsml(name: str, sign: str, section: str, gap: str = "") -> Syntax:
    start, end = f"<｜DSML｜{gap}", f"</｜DSML｜{gap}"
    return Syntax(
        name,
        f"(?s)^(?=.*｜DSML｜).*{sign}",
        Fields(f'{start}parameter name="', '" string="true">', f"{end}parameter>", '" string="false">'),
        opening=(f"{start}{section}>\n",),
        begin=(f'{start}invoke name="',),
        named='">\n',
        end=f"{end}invoke>\n",
        empty_end='"/>',
        closing=f"{end}{section}>",
    )


SYNTAXES = (  # the first whose sign a template has is its syntax
    HARMONY,
    _dsml("DSML V3.2", "function_calls>", "function_calls"),
    _dsml("DSML V4.1", " calls>", "calls", " "),
    _dsml("DSML V4", "", "tool_calls"),
    replace(
        _DEEPSEEK,
        name="DeepSeek V3",
        sign="<｜tool▁sep｜>.*```json",
        begin=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
        named="\n```json\n",
        end="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    _DEEPSEEK,
    Syntax(
        "Kimi K2",
        r"<\|tool_call_argument_begin\|>",
        "json",
        opening=("<|tool_calls_section_begin|>", ""),
        begin=("<|tool_call_begin|>functions.", "<|tool_call_begin|>"),
        numbered=":",
        named="<|tool_call_argument_begin|>",
        end="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        ids="name and number",
    ),
    Syntax(
        "MiniMax",
        "<minimax:tool_call>",
        Fields('<parameter name="', '">', "</parameter>"),
        opening=("<minimax:tool_call>\n",),
        begin=('<invoke name="',),
        named='">\n',
        end="</invoke>\n",
        closing="</minimax:tool_call>",
    ),
    Syntax("Gemma", r"<\|tool_call>call:", "gemma", begin=("<|tool_call>call:",), end="<tool_call|>"),
    Syntax(
        "GLM",
        "<arg_key>",
        Fields("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
        begin=("<tool_call>",),
        named="\n",
        end="</tool_call>",
        separator="\n",
    ),
    Syntax(
        "Qwen XML",
        "(?s)^(?=.*<tool_call>).*<parameter=",
        Fields("<parameter=", ">\n", "\n</parameter>"),
        begin=("<tool_call>\n<function=", "<function="),
        named=">\n",
        end="</function>\n</tool_call>",
        separator="\n",
        ends_reasoning=True,
    ),
    _MISTRAL,
    Syntax(
        "Mistral list",
        r"\[TOOL_CALLS\]",
        "envelope",
        opening=("[TOOL_CALLS] [",),
        separator=", ",
        closing="]",
        ids=_MISTRAL.ids,
    ),
    Syntax(
        "Granite",
        r"<\|tool_call\|>",
        "envelope",
        opening=("<|tool_call|> [", "<tool_call> ["),
        separator=", ",
        closing="]",
    ),
    Syntax(
        "Qwen JSON",
        r"(?s)^(?!.*<tool_calls>)(?=.*</tool_call>).*\"arguments\\?\"",
        "envelope",
        begin=("<tool_call>\n",),
        end="\n</tool_call>",
        separator="\n",
    ),
)


def syntax_of(template: str) -> Syntax | None:
    return next((syntax for syntax in SYNTAXES if re.search(syntax.sign, template)), None)
