"""OpenAI's /v1/responses. The server stores none, so each request brings its whole conversation."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.fields import (
    NOT_TOO_MANY,
    Count,
    Document,
    Effort,
    Likeliest,
    Name,
    Object,
    ResultParts,
    TextParts,
    by_type,
    joined,
)
from strata_compile.engine.serving.openai_chat import Format
from strata_compile.engine.serving.reply import Block, Body, PartialAnswer, Reply, Run
from strata_compile.engine.serving.task import Task, function_tool, tool_call, tools_for

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Item(Object):
    ignored: ClassVar[tuple[str, ...]] = (
        *("id", "status", "phase", "caller"),
        *("encrypted_content", "parsed_arguments"),
    )

    type: str = "message"


class _ResponsesMessage(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: TextParts


class _Reasoning(_Item):
    summary: TextParts = []
    content: TextParts = []


class _ResponsesCall(_Item):
    call_id: str
    name: Name
    namespace: str = ""
    arguments: str = ""
    input: str | None = None  # of a custom tool

    def call(self) -> Document:
        arguments = (
            self.arguments if self.input is None else json.dumps({"input": self.input}, ensure_ascii=False)
        )
        return tool_call(self.call_id, _full_name(self.namespace, self.name), arguments or "{}")


class _Output(_Item):
    ignored = (*_Item.ignored, "name", "namespace")

    call_id: str
    output: ResultParts


_ITEMS = by_type(
    {
        None: _ResponsesMessage,
        "message": _ResponsesMessage,
        "reasoning": _Reasoning,
        "function_call": _ResponsesCall,
        "custom_tool_call": _ResponsesCall,
        "function_call_output": _Output,
        "custom_tool_call_output": _Output,
    }
)


class _ResponsesTool(Object):
    """A custom one takes free text, so the model sees a function of one string."""

    ignored = ("defer_loading", "output_schema", "cache_control")

    type: Literal["function", "custom"]
    name: Name
    description: str = ""
    parameters: Document | None = None
    strict: bool = False
    format: Document = {}

    def function(self, name: str) -> Document:
        if self.type == "function":
            return function_tool(name, self.description, self.parameters, self.strict)
        grammar = self.format.get("definition")
        rule = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
        return function_tool(name, self.description + rule, _ONE_TEXT, strict=False)


class _Namespace(Object):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: list[_ResponsesTool]


class _Hosted(Object):
    """One that OpenAI would run. Codex offers these unasked, so they are left out and not refused."""

    model_config = ConfigDict(extra="ignore")

    type: str


_TOOLS = by_type(
    {
        "function": _ResponsesTool,
        "custom": _ResponsesTool,
        "namespace": _Namespace,
        "web_search": _Hosted,
        "image_generation": _Hosted,
        "tool_search": _Hosted,
    }
)


class _ResponsesToolChoice(Object):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    mode: Literal["none", "auto", "required"] = "required"
    tools: list[_ResponsesTool] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        return {"type": "allowed_tools", "mode": given} if isinstance(given, str) else given

    def names(self) -> list[str] | None:
        if self.type != "allowed_tools":
            return [self.name]
        return None if self.tools is None else [tool.name for tool in self.tools]

    def echo(self) -> object:
        return self.mode if self.names() is None else self.model_dump(exclude_unset=True)


class _ResponsesThinking(Object):
    ignored = ("summary", "generate_summary", "context")

    effort: Effort | None = None


class _Text(Object):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: Format = Format(type="text")


class ResponsesBody(Body):
    ignored = (*Body.ignored, "stream_options", "max_tool_calls")  # the last counts only hosted tools
    neutral: ClassVar = Body.neutral | {"background": (False,), "truncation": ("disabled",)}

    input: Annotated[list[Annotated[_Item, _ITEMS]], Field(min_length=1), NOT_TOO_MANY]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Annotated[Object, _TOOLS]] = []
    tool_choice: _ResponsesToolChoice = _ResponsesToolChoice.model_validate("auto")
    parallel_tool_calls: bool = True
    reasoning: _ResponsesThinking = _ResponsesThinking()
    text: _Text = _Text()
    include: list[str] = []
    top_logprobs: Likeliest = 0
    chat_template_kwargs: Document = {}

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def task(self) -> Task:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        offered = [tool.function(_full_name(namespace, tool.name)) for namespace, tool in self.callable()]
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Task(
            "input",
            system + _turns(self.input),
            tools=tools_for(
                offered, self.tool_choice.mode, self.tool_choice.names(), self.parallel_tool_calls
            ),
            schema=self.text.format.enforced(),
            effort=self.reasoning.effort,
            template_kwargs=self.chat_template_kwargs,
            max_tokens=self.max_output_tokens,
            sampling=self.sampling(),
            logprobs=self.top_logprobs if with_logprobs else None,
        )

    def reply(self, run: Run) -> Reply:
        return _ResponsesReply(run, self)

    def callable(self) -> Iterator[tuple[str, _ResponsesTool]]:
        """Each with its namespace."""
        for tool in self.tools:
            if isinstance(tool, _Namespace):
                yield from ((tool.name, each) for each in tool.tools)
            elif isinstance(tool, _ResponsesTool):
                yield "", tool


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _turns(items: Sequence[_Item]) -> list[Document]:
    """The reasoning, text and calls of one answer are items of their own, and one turn to a template."""
    turns = list[Document]()
    for item in items:
        if isinstance(item, _Output):
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)})
            continue
        if isinstance(item, _ResponsesMessage) and item.role != "assistant":
            turns.append(
                {"role": "user" if item.role == "user" else "system", "content": joined(item.content)}
            )
            continue
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": ""})
        if isinstance(item, _ResponsesCall):
            turns[-1].setdefault("tool_calls", []).append(item.call())
        elif isinstance(item, _Reasoning):
            _append(turns[-1], "reasoning_content", joined(item.content or item.summary))
        elif isinstance(item, _ResponsesMessage):
            _append(turns[-1], "content", joined(item.content))
    return turns


def _append(turn: Document, field: str, text: str) -> None:
    if text:
        turn[field] = f"{turn[field]}\n{text}" if turn.get(field) else text


class _ResponsesReply(Reply):
    def __init__(self, run: Run, body: ResponsesBody) -> None:
        super().__init__(run)
        self._body, self._sequence_number = body, 0
        self._tools = {_full_name(space, tool.name): (space, tool) for space, tool in body.callable()}
        self._output = list[Document]()  # the items that are done
        self._input, self._logprobs, self._seen_pieces = "", list[Document](), 0  # of the open item

    def whole(self) -> Document:
        (choice,) = self.choices
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": self.answer_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.answer_tokens,
            **self.draft_usage,
        }
        if choice.was_cut:
            return self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=usage)

    def on_start(self) -> None:
        for name in ("created", "in_progress"):
            self._event(name, response=self._response("in_progress"))

    def on_block(self, choice: PartialAnswer, block: Block) -> None:
        self._input, self._logprobs = "", []
        self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            self._item_event("content_part.added", block, part=self._part(block))

    def on_text(self, choice: PartialAnswer, block: Block, text: str) -> None:
        if block.kind == "text":
            new = [piece for piece in choice.pieces[self._seen_pieces :] if not piece.reasoning]
            logprobs = [] if self.run.task.logprobs is None else self.run.tokens.logprobs(new)
            self._logprobs += logprobs
            self._item_event("output_text.delta", block, delta=text, logprobs=logprobs)
        elif block.kind == "reasoning":
            self._item_event("reasoning_text.delta", block, delta=text)
        elif not self._is_custom(block):
            self._item_event("function_call_arguments.delta", block, delta=text)
        elif more := _input_so_far(block.text)[len(self._input) :]:
            self._input += more
            self._item_event("custom_tool_call_input.delta", block, delta=more)
        self._seen_pieces = len(choice.pieces) - (block.kind != "text" and bool(choice.pieces[-1].text))

    def on_block_end(self, choice: PartialAnswer, block: Block) -> None:
        if block.kind == "text":
            self._item_event("output_text.done", block, text=block.text, logprobs=self._logprobs)
        elif block.kind == "reasoning":
            self._item_event("reasoning_text.done", block, text=block.text)
        elif self._is_custom(block):
            self._input = "" if block.broken else self._input  # unlike half of a JSON text, half would run
            self._item_event("custom_tool_call_input.done", block, input=self._input)
        else:
            self._item_event("function_call_arguments.done", block, name=block.name, arguments=block.text)
        if block.kind != "call":
            self._item_event("content_part.done", block, part=self._part(block))
        item = self._item(block, "incomplete" if choice.was_cut or block.broken else "completed")
        if not block.broken:
            self._output.append(item)
        self._event("output_item.done", output_index=block.index, item=item)

    def on_ending(self, choice: PartialAnswer) -> None:
        response = self.whole()
        self._event(response["status"], response=response)

    def on_error(self, error: ApiError) -> None:
        code = "server_error" if error.status >= 500 else "invalid_prompt"  # clients try the first again
        self._event("failed", response=self._response("failed", error={"code": code, "message": str(error)}))

    def _event(self, name: str, /, **fields: object) -> None:
        kind = f"response.{name}"
        self.emit({"type": kind, "sequence_number": self._sequence_number, **fields}, kind)
        self._sequence_number += 1

    def _item_event(self, name: str, block: Block, /, **fields: object) -> None:
        place = {} if block.kind == "call" else {"content_index": 0}
        self._event(name, item_id=self._id(block), output_index=block.index, **place, **fields)

    def _response(self, status: str, **fields: object) -> Document:
        body, sampling = self._body, self.run.jobs[0].request.sampling
        return {
            "id": f"resp_{self.key}",
            "object": "response",
            "created_at": self.created,
            "model": self.run.model,
            "status": status,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": body.tool_choice.echo(),
            "tools": [
                tool.model_dump(exclude_unset=True) for tool in body.tools if not isinstance(tool, _Hosted)
            ],
            "store": False,
            **fields,
        }

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name][1].type == "custom"

    def _id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "ctc" if self._is_custom(block) else "fc"}
        return f"{prefix[block.kind]}_{block.key}"

    def _part(self, block: Block) -> Document:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs}

    def _item(self, block: Block, status: str) -> Document:
        item: Document = {"id": self._id(block), "status": status}
        if block.kind != "call":
            item["content"] = [self._part(block)] if block.text else []
            if block.kind == "text":
                return item | {"type": "message", "role": "assistant"}
            return item | {"type": "reasoning", "summary": []}
        item |= {"call_id": f"call_{block.key}", "name": block.name}
        if (known := self._tools.get(block.name)) and known[0]:
            item |= {"namespace": known[0], "name": known[1].name}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": self._input}
        return item | {"type": "function_call", "arguments": block.text}


def _input_so_far(arguments: str) -> str:
    """The one string of a custom tool, by whatever name the model gave it."""
    try:
        values = from_json(arguments, allow_partial="trailing-strings").values()
    except (ValueError, AttributeError):
        return ""
    return next((value for value in values if isinstance(value, str)), "")
