"""The one request that every API's body becomes, and its prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from strata_compile.engine.chat import encode_chat, encode_prompt
from strata_compile.engine.prompt import EncodedPrompt, fitting
from strata_compile.engine.sampling import Sampling, sampling_with
from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.fields import Document, Effort
from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import Tokenizer

_EFFORTS: tuple[Effort, ...] = get_args(Effort)


@dataclass(frozen=True)
class Tools:
    offered: Sequence[Document] = ()  # as `function_tool` gives them
    choice: str = "auto"  # or "required", or the only tool that may and must be called
    parallel: bool = True


@dataclass(frozen=True)
class Task:
    prompt_name: str  # the body's word for the prompt
    messages: Sequence[Document] = ()  # in the shape of OpenAI's chat
    raw: str | list[int] | None = None  # what is continued as it is, in place of messages
    tools: Tools = Tools()
    schema: Document | None = None  # of the answer
    effort: Effort | None = None
    thinking: bool | None = None
    template_kwargs: Document = field(default_factory=dict)
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    sampling: Document = field(default_factory=dict)  # the fields of `Sampling` that the client set
    choices: int = 1
    logprobs: int | None = None  # how many of the likeliest tokens to give beside each one chosen

    def encode(self, tokenizer: Tokenizer, context: int) -> EncodedPrompt:
        if isinstance(self.raw, str):
            return encode_prompt(tokenizer, self.raw, context, raw=True)
        if self.raw is not None:
            return fitting(self.raw, context)
        if not tokenizer.chat_templates:
            message = (
                "The model has no chat template. Use /v1/completions, or start with --chat-template FILE."
            )
            raise ApiError(400, "no_chat_template", message)
        # Each template has its own few levels, and an agent sends one without asking its user.
        refusals = []
        for effort in _nearest_first(self.effort):
            try:
                return encode_chat(
                    tokenizer,
                    self.messages,
                    context,
                    tools=self.tools.offered,
                    template_kwargs=self._variables(effort),
                    parallel=self.tools.parallel,
                )
            except InputError as error:
                if "effort" not in str(error).lower():
                    raise
                refusals.append(str(error))
        raise InputError(refusals[0])

    def sampling_of(
        self, choice: int, suggested: Mapping[str, float], defaults: Mapping[str, float]
    ) -> Sampling:
        given = {**defaults, **self.sampling}
        seed = given.pop("seed", None)
        return sampling_with(suggested, None if seed is None else (int(seed) + choice) % 2**64, **given)

    def _variables(self, effort: Effort | None) -> Document:
        thinking = self.effort != "none" if self.thinking is None and self.effort else self.thinking
        ours = {"reasoning_effort": effort, "enable_thinking": thinking}
        return {name: value for name, value in ours.items() if value is not None} | self.template_kwargs


def _nearest_first(effort: Effort | None) -> Sequence[Effort | None]:
    if effort is None:
        return [None]
    wanted = _EFFORTS.index(effort)
    return [_EFFORTS[at] for at in sorted(range(len(_EFFORTS)), key=lambda at: (abs(at - wanted), -at))]


def function_tool(name: str, description: str, parameters: Document | None, strict: bool) -> Document:
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": function}


def tool_call(identifier: str, name: str, arguments: str | Document) -> Document:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def tools_for(offered: Sequence[Document], mode: str, only: Sequence[str] | None, parallel: bool) -> Tools:
    """`mode` is "none", "auto" or "required", among the tools that `only` names, or among all."""
    names = [tool["function"]["name"] for tool in offered]
    wanted = set(names if only is None else only)
    if unknown := wanted.difference(names):
        message = f"`tool_choice` names {min(unknown)!r}, which is not among the tools."
        raise ApiError(400, "invalid_value", message, param="tool_choice")
    if mode == "none":
        return Tools()
    if mode == "required" and only and len(only) == 1 and only[0] not in ("auto", "required", "none"):
        return Tools(offered, only[0], parallel)  # with the same prompt as before, which can so be reused
    allowed = [tool for tool, name in zip(offered, names, strict=True) if name in wanted]
    if mode == "required" and not allowed:
        message = "`tool_choice` asks for a call, and there are no tools."
        raise ApiError(400, "invalid_value", message, param="tool_choice")
    return Tools(allowed, mode, parallel)
