"""From a prompt or a conversation to tokens, through the model's chat template."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from strata_compile.engine.escaping import Escaper, new_tag
from strata_compile.engine.prompt import EncodedPrompt, PromptTooLongError, fitting, refuse_far_too_long
from strata_compile.engine.reasoning import Phase, reasoning_tags
from strata_compile.engine.template import TemplateRefusalError, render_template
from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import Tokenizer
from strata_compile.formats.tokenizer.tokenizer import require_unicode

Chat = Sequence[Mapping[str, object]]
_Turn = dict[str, object]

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


def encode_chat(tokenizer: Tokenizer, chat: Chat, context: int) -> EncodedPrompt:
    """Up to where the assistant's next turn begins, or to where its words end if it spoke last."""
    if len(chat) > context or _characters(chat) > max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * context):
        raise PromptTooLongError(context)
    escaper, field = Escaper(tokenizer), _reasoning_field(tokenizer.chat_template or "")
    turns = [escaper.turn(_with_reasoning_in(field, turn)) for turn in chat]
    try:
        rendered, phase = _up_to_the_answer(tokenizer, _with_every_instruction(tokenizer, turns))
    except TemplateRefusalError as error:
        raise InputError(escaper.restore(str(error))) from None
    require_unicode(text := escaper.restore(rendered))
    refuse_far_too_long(tokenizer, text, context)
    return fitting(escaper.encode(rendered), context, phase)


def render_chat(tokenizer: Tokenizer, chat: Chat, **variables: object) -> str:
    """As transformers does, with nothing escaped. `variables`, such as `tools`, go to the template."""
    for_tools = tokenizer.chat_templates.get("tool_use") if variables.get("tools") is not None else None
    if (source := for_tools or tokenizer.chat_template) is None:
        others = f", only {', '.join(tokenizer.chat_templates)}" if tokenizer.chat_templates else ""
        raise InputError(f"The model has no default chat template{others}.")
    # Templates test whether a field is there, and would print a null as "None".
    messages = [{field: value for field, value in turn.items() if value is not None} for turn in chat]
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **tokenizer.named_tokens}
    return render_template(source, defaults | variables | {"messages": messages})


def _up_to_the_answer(tokenizer: Tokenizer, turns: list[_Turn]) -> tuple[str, Phase]:
    tags, last, thought = reasoning_tags(tokenizer), turns[-1], ""
    if last.get("role") == "assistant" and not last.get("tool_calls"):
        said, turns = _words(last), turns[:-1]
        if tags and said.lstrip().startswith(tags.opening) and tags.closing not in said:
            thought = said.lstrip()  # a template would take it for the answer
        elif said or any(map(last.get, _REASONING_FIELDS)):
            end = new_tag()
            whole = render_chat(
                tokenizer, [*turns, last | {"content": said + end}], add_generation_prompt=False
            )
            if end not in whole:
                raise InputError("The model's chat template leaves out the assistant's last message.")
            return whole.partition(end)[0], "answer"
    rendered = render_chat(tokenizer, turns)
    if tags and rendered.rstrip().endswith(tags.opening):
        return (
            (rendered.rpartition(tags.opening)[0] + thought, "reasoning") if thought else (rendered, "opened")
        )
    return rendered + thought, "reasoning" if thought else "start"


def _with_every_instruction(tokenizer: Tokenizer, turns: list[_Turn]) -> list[_Turn]:
    """Templates refuse, or silently drop, a system message where they expect none. A trial finds out."""
    tags = {at: new_tag() for at, turn in enumerate(turns) if turn.get("role") in _INSTRUCTING}
    if not tags:
        return turns
    trial = [turn | {"content": tags[at]} if at in tags else turn for at, turn in enumerate(turns)]
    for tried, meant in zip(_arrangements(trial), _arrangements(turns), strict=True):
        with suppress(TemplateRefusalError):
            found = re.findall(r"(?=(9[0-8]{15}))", render_chat(tokenizer, tried))
            if set(found).issuperset(tags.values()):
                return meant
    return turns


def _arrangements(turns: list[_Turn]) -> Iterator[list[_Turn]]:
    """The instructions as they are; as system messages; merged into one; before the user's first words."""
    yield turns
    if any(turn.get("role") == "developer" for turn in turns):
        yield [turn | {"role": "system"} if turn.get("role") in _INSTRUCTING else turn for turn in turns]
    merged = "\n\n".join(_words(turn) for turn in turns if turn.get("role") in _INSTRUCTING)
    others = [turn for turn in turns if turn.get("role") not in _INSTRUCTING]
    yield [{"role": "system", "content": merged}, *others]
    if others and others[0].get("role") == "user":
        yield [others[0] | {"content": f"{merged}\n\n{_words(others[0])}"}, *others[1:]]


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
