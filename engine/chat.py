"""From a prompt or a conversation to tokens, through the model's chat template.

Templates are written for transformers, so they get its Jinja settings, filters and variables.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import Tokenizer

Chat = Sequence[Mapping[str, object]]


def encode_prompt(
    tokenizer: Tokenizer, prompt: str, *, system: str | None = None, raw: bool = False
) -> list[int]:
    """As a user's turn in the chat template, unless the model has none or `raw` is set."""
    if raw or not tokenizer.chat_templates:
        if system is not None:
            raise InputError("A system message needs the chat template, and this prompt has none.")
        return tokenizer.encode(prompt)
    turns = [("system", system), ("user", prompt)]
    chat = [{"role": role, "content": content} for role, content in turns if content is not None]
    return encode_chat(tokenizer, chat)


def encode_chat(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    """The turns in the chat template, up to where the assistant's next one begins."""
    return tokenizer.encode(render_chat(tokenizer, chat), add_special_tokens=False)


def render_chat(tokenizer: Tokenizer, chat: Chat, **variables: object) -> str:
    """`variables`, such as `tools`, go to the template. They must be what JSON can hold."""
    for_tools = tokenizer.chat_templates.get("tool_use") if variables.get("tools") is not None else None
    if (source := for_tools or tokenizer.chat_template) is None:
        others = f", only {', '.join(tokenizer.chat_templates)}" if tokenizer.chat_templates else ""
        raise InputError(f"The model has no default chat template{others}.")
    # Templates test whether a field is there, and would print a null as "None".
    messages = [{field: value for field, value in turn.items() if value is not None} for turn in chat]
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **tokenizer.named_tokens}
    try:
        return _compiled(source).render(defaults | variables | {"messages": messages})
    except TemplateSyntaxError as error:
        raise InputError(f"The model's chat template is damaged in line {error.lineno}: {error}") from error
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"The model's chat template refuses this prompt: {error}") from error


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    """A template comes with a downloaded file, so it runs in the sandbox."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters |= {"tojson": _to_json, "from_json": json.loads}
    sandbox.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
        # The class itself would lend out `dict.update` and the like, which the sandbox bars on an instance.
        "dict": lambda *pairs, **named: dict(*pairs, **named),
        "namespace": _namespace,
    }
    return sandbox.from_string(source)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Python looks up some methods by names that start with an underscore, so a template may set none."""

    def __setitem__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **named: object) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*pairs, **named).items():
        namespace[name] = value
    return namespace


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, and models were not trained on that."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
