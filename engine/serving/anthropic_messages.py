"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic_core import from_json

from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.fields import (
    NOT_TOO_MANY,
    OR_STRING,
    Count,
    Document,
    Effort,
    Name,
    Object,
    ResultParts,
    Stops,
    TextPart,
    TextParts,
    by_type,
    joined,
)
from strata_compile.engine.serving.openai_chat import Format
from strata_compile.engine.serving.reply import Block, Body, PartialAnswer, Reply, Run
from strata_compile.engine.serving.task import Task, function_tool, tool_call, tools_for

# Claude Code starts its system prompt with this line. It changes with each request, so no prefix would match.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_SIGNATURE = "unsigned"  # clients send reasoning back only if it has one
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class _Thought(Object):
    ignored = ("signature", "data", "cache_control")

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Object):
    ignored = ("cache_control", "caller")

    type: Literal["tool_use"]
    id: str
    name: Name
    input: Document


class _ToolResult(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    content: ResultParts = []
    is_error: bool = False

    def turn(self) -> Document:
        content = f"{'Error: ' * self.is_error}{joined(self.content)}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_PARTS = by_type(
    {
        "text": TextPart,
        "thinking": _Thought,
        "redacted_thinking": _Thought,
        "tool_use": _ToolUse,
        "tool_result": _ToolResult,
    }
)


class _TurnConfig(Object):
    effort: Effort | None = None


class _AnthropicMessage(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Object, _PARTS]], OR_STRING]
    output_config: _TurnConfig = _TurnConfig()

    @model_validator(mode="before")
    @classmethod
    def _system_needs_no_content(cls, given: Any) -> Any:
        return {"content": []} | given if isinstance(given, dict) and given.get("role") == "system" else given

    def turns(self) -> Iterator[Document]:
        results = [part.turn() for part in self.content if isinstance(part, _ToolResult)]
        texts = [part for part in self.content if isinstance(part, TextPart)]
        uses = [part for part in self.content if isinstance(part, _ToolUse)]
        turn: Document = {"role": self.role, "content": joined(texts)}
        if reasoning := "".join(part.thinking for part in self.content if isinstance(part, _Thought)):
            turn["reasoning_content"] = reasoning
        if uses:
            turn["tool_calls"] = [
                tool_call(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses
            ]
        yield from results
        if self.role == "system" and not turn["content"]:  # it only sets the effort
            return
        if texts or uses or not results:
            yield turn


class _AnthropicTool(Object):
    ignored = ("cache_control", "defer_loading", "eager_input_streaming")
    neutral: ClassVar = {"allowed_callers": (["direct"],), "input_examples": ([],)}

    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: Document
    strict: bool = False


class _AnthropicToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _AnthropicThinking(Object):
    ignored = ("budget_tokens", "display")

    type: Literal["enabled", "adaptive", "disabled"]


class _OutputConfig(_TurnConfig):
    format: Format | None = None


class MessagesBody(Body):
    ignored = (*Body.ignored, "context_management", "inference_geo", "speed", "diagnostics", "betas")
    neutral: ClassVar = Body.neutral | {"mcp_servers": ([],)}

    messages: Annotated[list[_AnthropicMessage], Field(min_length=1), NOT_TOO_MANY]
    system: TextParts = []
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: list[_AnthropicTool] = []
    tool_choice: _AnthropicToolChoice = _AnthropicToolChoice(type="auto")
    thinking: _AnthropicThinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format | None = None
    chat_template_kwargs: Document = {}

    def task(self) -> Task:
        system, choice = _BILLING_LINE.sub("", joined(self.system)), self.tool_choice
        messages = [{"role": "system", "content": system}] if system else []
        offered = [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools
        ]
        only = [choice.name] if choice.type == "tool" else None
        form = self.output_config.format or self.output_format
        efforts = (each.output_config.effort for each in reversed(self.messages))
        messages += [turn for message in self.messages for turn in message.turns()]
        if not messages:
            raise ApiError(400, "invalid_value", "`messages` has none with any content.", param="messages")
        return Task(
            "messages",
            messages,
            tools=tools_for(offered, _MODES[choice.type], only, not choice.disable_parallel_tool_use),
            schema=form.enforced() if form else None,
            effort=next(filter(None, efforts), self.output_config.effort),
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            template_kwargs=self.chat_template_kwargs,
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            sampling=self.sampling(),
        )

    def reply(self, run: Run) -> Reply:
        return _MessagesReply(run)


class _MessagesReply(Reply):
    def whole(self) -> Document:
        (choice,) = self.choices
        content = [_content(block) for block in choice.blocks if not block.broken]
        return self._message() | {"content": content} | self._stop(choice)

    def on_start(self) -> None:
        self._event("message_start", message=self._message())

    def on_block(self, choice: PartialAnswer, block: Block) -> None:
        self._event("content_block_start", index=block.index, content_block=_content(block))

    def on_text(self, choice: PartialAnswer, block: Block, text: str) -> None:
        kind, field = {
            "reasoning": ("thinking_delta", "thinking"),
            "text": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        self._event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def on_block_end(self, choice: PartialAnswer, block: Block) -> None:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._event("content_block_delta", index=block.index, delta=delta)
        self._event("content_block_stop", index=block.index)

    def on_ending(self, choice: PartialAnswer) -> None:
        self._event("message_delta", delta=self._stop(choice), usage=self._usage())
        self._event("message_stop")

    def on_error(self, error: ApiError) -> None:
        self.emit(error.anthropic_document(), "error")

    def _event(self, name: str, **fields: object) -> None:
        self.emit({"type": name, **fields}, name)

    def _message(self) -> Document:
        head = {"id": f"msg_{self.key}", "type": "message", "role": "assistant", "model": self.run.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _stop(self, choice: PartialAnswer) -> Document:
        stop = None
        if choice.was_cut:
            at_limit = len(choice.pieces) == self.run.jobs[0].request.max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif choice.calls:
            reason = "tool_use"
        else:
            stop = self.run.jobs[0].stop_string
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Document:
        return {
            "input_tokens": self.prompt_tokens - self.reused_tokens,
            "cache_read_input_tokens": self.reused_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.answer_tokens,
            **self.draft_usage,
        }


def _content(block: Block) -> Document:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    try:
        arguments = from_json(block.text or "{}", allow_partial=True)  # the answer may have been cut short
    except ValueError as error:
        message = f"The model called {block.name} with arguments that are no JSON: {error}."
        raise ApiError(500, "internal_error", message) from None
    return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": arguments}
