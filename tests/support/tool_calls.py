"""Tiny tokenizers with a family's markers, and answers read through them."""

import json
import re
from dataclasses import astuple, replace
from functools import cache

from gguf import TokenType

from strata_compile.engine.text import TextStream
from strata_compile.engine.tools.calls import whole_calls
from strata_compile.engine.tools.syntaxes import SYNTAXES
from support.vocabularies import byte_level_keys, tokenizer_of

BY_NAME = {syntax.name: syntax for syntax in SYNTAXES}
THINK = ("<think>", "</think>")
_MARKER = (
    r"｜DSML｜|<｜tool[^｜]+｜>|<\|[a-z_\"]+\|?>|<tool_call\|>"
    r"|</?(?:minimax:)?tool_call>|</?arg_\w+>|\[[A-Z_]+\]"
)
_OTHERS = {
    "Harmony": ("<|start|>", "<|end|>", "<|constrain|>", "<|call|>"),
    "Gemma": ("<|channel>", "<channel|>", '<|"|>'),
    "Mistral": ("[THINK]", "[/THINK]"),
}


@cache
def tokenizer_for(name, reasoning=None):
    """Its markers are control tokens, which a reader is not otherwise shown."""
    markers = {
        *re.findall(_MARKER, repr(astuple(BY_NAME[name])[2:])),
        *(reasoning or _OTHERS.get(name, THINK)),
    }
    if name == "Granite":
        markers.remove("<tool_call>")
    tokenizer = tokenizer_of(byte_level_keys(dict.fromkeys(sorted(markers), TokenType.CONTROL)))
    return replace(tokenizer, chat_templates={"default": "<|channel>thought" if name == "Gemma" else ""})


def streamed(tokenizer, calling, ids, phase="start", cut_off=False, stops=()):
    """The reasoning, the text and the parts of calls."""
    stream, reasoning, text, parts = TextStream(tokenizer, stops, False, (), phase, calling), "", "", []
    for left, token in zip(range(len(ids) - cut_off, -1, -1), [*ids, None], strict=False):
        thought, said = stream.add(token, last=not left)
        reasoning, text, parts = reasoning + thought, text + said, [*parts, *stream.calls]
        if stream.stopped:
            break
    return reasoning, text, parts


def calls_in(parts):
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in whole_calls(parts)]
