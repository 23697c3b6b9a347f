"""From a prompt or a conversation to tokens, through the model's chat template."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, takewhile
from types import MappingProxyType

from strata_compile.engine.escaping import Escaper, new_tag
from strata_compile.engine.prompt import EncodedPrompt, PromptTooLongError, fitting, refuse_far_too_long
from strata_compile.engine.reasoning import Phase, reasoning_tags
from strata_compile.engine.template import TemplateRefusalError, render_template
from strata_compile.engine.tools.history import (
    as_the_template_reads,
    calling_of,
    definitions,
    with_parsed_calls,
)
from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import Tokenizer
from strata_compile.formats.tokenizer.tokenizer import require_unicode

Chat = Sequence[Mapping[str, object]]
_Turn = dict[str, object]
_Render = Callable[..., str]

_OURS = ("messages", "tools", "add_generation_prompt")
_INSTRUCTING = ("system", "developer")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
# A template may drop text, such as earlier reasoning, so before it runs only the absurd is refused.
_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN = 2**21, 64


def encode_prompt(
    tokenizer: Tokenizer, prompt: str, context: int, *, system: str | None = None, raw: bool = False
) -> EncodedPrompt:
    """As a user's turn in the chat template, unless the model has none or `raw` is set."""
    if raw or not tokenizer.chat_templates:
        if system is not None:
            raise InputError("A system message needs the chat template, and this prompt has none.")
        require_unicode(prompt)
        refuse_far_too_long(tokenizer, prompt, context)
        return fitting(tokenizer.encode(prompt), context)
    turns = [("system", system), ("user", prompt)]
    chat = [{"role": role, "content": content} for role, content in turns if content is not None]
    return encode_chat(tokenizer, chat, context)


def encode_chat(
    tokenizer: Tokenizer,
    chat: Chat,
    context: int,
    *,
    tools: Sequence[Mapping[str, object]] = (),
    template_kwargs: Mapping[str, object] = MappingProxyType({}),
    parallel: bool = True,
) -> EncodedPrompt:
    """Up to where the assistant's next turn begins, or to where its words end if it spoke last.

    `chat` and `tools` have the shapes of OpenAI's chat API. Without `parallel`, one call ends the answer.
    """
    size = _characters([chat, tools, template_kwargs])
    if len(chat) > context or size > max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * context):
        raise PromptTooLongError(context)
    source, defined = _template(tokenizer, bool(tools)), definitions(tools)
    calling = calling_of(source, tools, parallel) if tools else None
    escaper, field = Escaper(tokenizer), _reasoning_field(source)
    turns = [escaper.turn(_with_reasoning_in(field, turn)) for turn in with_parsed_calls(chat, source)]
    turns = as_the_template_reads(turns, source)
    variables = _variables(tokenizer, source, template_kwargs) | {"tools": defined or None}
    render = partial(render_chat, tokenizer, **escaper.variables(variables))
    try:
        rendered, phase = _up_to_the_answer(tokenizer, render, _with_every_instruction(render, turns))
    except TemplateRefusalError as error:
        raise InputError(escaper.restore(str(error))) from None
    require_unicode(text := escaper.restore(rendered))
    refuse_far_too_long(tokenizer, text, context)
    return replace(fitting(escaper.encode(rendered), context, phase), calling=calling, tokenizer=tokenizer)


def render_chat(tokenizer: Tokenizer, chat: Chat, /, **variables: object) -> str:
    """As transformers does, with nothing escaped. `variables`, such as `tools`, go to the template."""
    source = _template(tokenizer, variables.get("tools") is not None)
    # Templates test whether a field is there, and would print a null as "None".
    messages = [{field: value for field, value in turn.items() if value is not None} for turn in chat]
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **tokenizer.named_tokens}
    return render_template(source, defaults | variables | {"messages": messages})


def _template(tokenizer: Tokenizer, with_tools: bool) -> str:
    for_tools = tokenizer.chat_templates.get("tool_use") if with_tools else None
    if (source := for_tools or tokenizer.chat_template) is None:
        others = f", only {', '.join(tokenizer.chat_templates)}" if tokenizer.chat_templates else ""
        raise InputError(f"The model has no default chat template{others}.")
    return source


def _variables(tokenizer: Tokenizer, source: str, given: Mapping[str, object]) -> dict[str, object]:
    """Templates have three ways to turn reasoning off, and a client need not know which is this one's."""
    if taken := [name for name in given if name in _OURS or name in tokenizer.named_tokens]:
        raise InputError(f"chat_template_kwargs cannot set {taken[0]!r}.")
    variables = {name: value for name, value in given.items() if value is not None}
    if variables.get("reasoning_effort") == "none" and re.search(r"enable_thinking|thinking is", source):
        del variables["reasoning_effort"]
        variables.setdefault("enable_thinking", False)
    if "enable_thinking" in variables and "enable_thinking" not in source:
        variables.setdefault("thinking", variables["enable_thinking"])
    return variables


def _up_to_the_answer(tokenizer: Tokenizer, render: _Render, turns: list[_Turn]) -> tuple[str, Phase]:
    tags, last, thought = reasoning_tags(tokenizer), turns[-1], ""
    if last.get("role") == "assistant" and not last.get("tool_calls"):
        said, turns = _words(last), turns[:-1]
        if tags and said.lstrip().startswith(tags.opening) and tags.closing not in said:
            thought = said.lstrip()  # a template would take it for the answer
        elif said or any(map(last.get, _REASONING_FIELDS)):
            end = new_tag()
            whole = render([*turns, last | {"content": said + end}], add_generation_prompt=False)
            if end not in whole:
                raise InputError("The model's chat template leaves out the assistant's last message.")
            return whole.partition(end)[0], "answer"
    rendered = render(turns)
    if tags and rendered.rstrip().endswith(tags.opening):
        return (
            (rendered.rpartition(tags.opening)[0] + thought, "reasoning") if thought else (rendered, "opened")
        )
    if tags and not thought and rendered.rstrip().endswith(tags.closing):
        return rendered, "closed"
    return rendered + thought, "reasoning" if thought else "start"


def _with_every_instruction(render: _Render, turns: list[_Turn]) -> list[_Turn]:
    """Templates refuse, or silently drop, a system message where they expect none. A trial finds out."""
    tags = {at: new_tag() for at, turn in enumerate(turns) if turn.get("role") in _INSTRUCTING}
    if not tags:
        return turns
    trial = [turn | {"content": tags[at]} if at in tags else turn for at, turn in enumerate(turns)]
    for tried, meant in zip(_arrangements(trial), _arrangements(turns), strict=True):
        with suppress(TemplateRefusalError):
            found = re.findall(r"(?=(9[0-8]{15}))", render(tried))
            if set(found).issuperset(tags.values()):
                return meant
    return turns


def _arrangements(turns: list[_Turn]) -> Iterator[list[_Turn]]:
    """The instructions as they are; as system messages; merged into one; before the user's first words."""
    yield turns
    if any(turn.get("role") == "developer" for turn in turns):
        yield [turn | {"role": "system"} if turn.get("role") in _INSTRUCTING else turn for turn in turns]
    for each in (_late_ones_in_place(turns), turns):
        merged = "\n\n".join(instructions := [_words(t) for t in each if t.get("role") in _INSTRUCTING])
        others = [turn for turn in each if turn.get("role") not in _INSTRUCTING]
        yield [{"role": "system", "content": merged}, *others] if instructions else others
        if instructions and others and others[0].get("role") == "user":
            yield [others[0] | {"content": f"{merged}\n\n{_words(others[0])}"}, *others[1:]]


def _late_ones_in_place(turns: list[_Turn]) -> list[_Turn]:
    """As the user's words, since an instruction that moved to the start would have all read again.

    After a tool's result it joins that, because templates drop the reasoning before a user's turn.
    """
    kept = list(takewhile(lambda turn: turn.get("role") in _INSTRUCTING, turns))
    for _, group in groupby(turns[len(kept) :], lambda turn: turn.get("role") in ("user", *_INSTRUCTING)):
        run = list(group)
        if (roles := {turn.get("role") for turn in run}).isdisjoint(_INSTRUCTING):
            kept += run
        elif "user" not in roles and kept[-1].get("role") == "tool":
            kept[-1] = kept[-1] | {"content": "\n\n".join(map(_words, [kept[-1], *run]))}
        else:
            kept.append({"role": "user", "content": "\n\n".join(map(_words, run))})
    return kept


def _reasoning_field(source: str) -> str:
    """The one that this template reads."""
    read = (name for name in _REASONING_FIELDS if re.search(rf"""\w\.{name}\b|[(\[]["']{name}["']""", source))
    return next(read, _REASONING_FIELDS[0])


def _with_reasoning_in(field: str, turn: Mapping[str, object]) -> Mapping[str, object]:
    reasoning = next(filter(None, map(turn.get, _REASONING_FIELDS)), None)
    return {**turn, field: reasoning} if reasoning and turn.get(field) is None else turn


def _words(turn: _Turn) -> str:
    content = turn.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"The content of a {turn.get('role')} message must be text.")
    return "\n".join(map(str, texts))


def _characters(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value) + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
