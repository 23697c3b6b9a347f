"""OpenAI's /v1/chat/completions and /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from strata_compile.engine.generator import Piece
from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.fields import (
    NOT_TOO_MANY,
    Count,
    Document,
    Effort,
    Likeliest,
    Name,
    Object,
    Stops,
    TextParts,
    joined,
)
from strata_compile.engine.serving.reply import Block, Body, PartialAnswer, Reply, Run
from strata_compile.engine.serving.task import Task, function_tool, tool_call, tools_for


class _StreamOptions(Object):
    ignored = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class _Called(Object):
    ignored = ("parsed_arguments",)

    name: Name
    arguments: Any = "{}"

    @field_validator("arguments")
    @classmethod
    def _text_or_object(cls, given: Any) -> Any:
        if not isinstance(given, str | dict):
            raise ValueError("give a string of JSON")
        return given or "{}"


class _ChatCall(Object):
    ignored = ("index", "cache_control", "extra_content", "provider_specific_fields")

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _ChatMessage(Object):
    # What clients and gateways add to an answer, and send back with it.
    ignored = (
        *("annotations", "parsed", "id", "index", "cache_control", "provider_specific_fields"),
        *("reasoning_details", "thinking_blocks"),
    )
    neutral: ClassVar = {"tool_calls": ([],), "images": ([],), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextParts
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[_ChatCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_content(cls, given: Any) -> Any:
        """An answer that only calls or reasons has none."""
        silent = isinstance(given, dict) and given.get("role") == "assistant" and given.get("content") is None
        return given | {"content": ""} if silent else given

    def turn(self) -> Document:
        turn = self.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
        turn |= {"role": "system" if self.role == "developer" else self.role, "content": joined(self.content)}
        if calls := self.tool_calls:
            turn["tool_calls"] = [
                tool_call(each.id, each.function.name, each.function.arguments) for each in calls
            ]
        return turn


class _Function(Object):
    name: Name
    description: str = ""
    parameters: Document | None = None
    strict: bool = False


class _ChatTool(Object):
    type: Literal["function"]
    function: _Function


class _Allowed(Object):
    mode: Literal["none", "auto", "required"]
    tools: list[_ChatTool] | None = None


class _ChatToolChoice(Object):
    type: Literal["function", "allowed_tools"]
    function: _Function | None = None
    allowed_tools: _Allowed = _Allowed(mode="required")

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in ("none", "auto", "required"):
            raise ValueError("give none, auto, required, or an object that names a function")
        if isinstance(given, dict) and given.get("type") == "function" and not given.get("function"):
            raise ValueError("name the function in `function.name`")
        return (
            {"type": "allowed_tools", "allowed_tools": {"mode": given}} if isinstance(given, str) else given
        )

    def names(self) -> list[str] | None:
        if self.function:
            return [self.function.name]
        tools = self.allowed_tools.tools
        return None if tools is None else [tool.function.name for tool in tools]


class Format(Object):
    """Of an answer. The chat API has the schema one level deeper than the others."""

    ignored = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"]
    document: Annotated[Document | None, Field(alias="schema")] = None

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(inner := given.get("json_schema"), dict):
            given = {"type": given.get("type"), "schema": inner.get("schema")}
        if isinstance(given, dict) and given.get("type") == "json_schema" and given.get("schema") is None:
            raise ValueError("give a `schema`")
        return (
            {name: each for name, each in given.items() if each is not None}
            if isinstance(given, dict)
            else given
        )

    def enforced(self) -> Document | None:
        if self.type == "text":
            return None
        return {"type": "object"} if self.document is None else self.document


class _Completion(Body):
    neutral: ClassVar = Body.neutral | {
        "max_tokens": (-1,),  # llama.cpp's word for no limit
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("auto",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "reasoning_format": ("auto", "deepseek"),
    }

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Stops = []
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Format = Format(type="text")

    def _shared(self, most_tokens: int | None) -> Document:
        return {
            "schema": self.response_format.enforced(),
            "max_tokens": min(
                filter(None, (self.max_tokens, self.max_completion_tokens)), default=most_tokens
            ),
            "stops": self.stop,
            "sampling": self.sampling(),
            "choices": self.n,
        }


class ChatBody(_Completion):
    messages: Annotated[list[_ChatMessage], Field(min_length=1), NOT_TOO_MANY]
    tools: list[_ChatTool] = []
    tool_choice: _ChatToolChoice = _ChatToolChoice.model_validate("auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Document = {}
    logprobs: bool = False
    top_logprobs: Likeliest = 0

    def task(self) -> Task:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        offered = [
            function_tool(each.name, each.description, each.parameters, each.strict) for each in functions
        ]
        return Task(
            "messages",
            [message.turn() for message in self.messages],
            tools=tools_for(offered, choice.allowed_tools.mode, choice.names(), self.parallel_tool_calls),
            effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            **self._shared(None),
        )

    def reply(self, run: Run) -> Reply:
        return _ChatReply(run, self.stream_options.include_usage)


class TextBody(_Completion):
    ignored = (*Body.ignored, "parallel_tool_calls")
    neutral: ClassVar = _Completion.neutral | {"tool_choice": ("none", "auto")}

    prompt: str | list[int]
    logprobs: Likeliest | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], str | list):
            if len(given) > 1:
                raise ValueError("several prompts in one request are not supported")
            given = given[0]
        if not (isinstance(given, str) or (isinstance(given, list) and set(map(type, given)) <= {int})):
            raise ValueError("give a string, or a list of token ids")
        return given

    def task(self) -> Task:
        return Task("prompt", raw=self.prompt, logprobs=self.logprobs, **self._shared(16))  # OpenAI's default

    def reply(self, run: Run) -> Reply:
        return _TextReply(run, self.stream_options.include_usage)


class _TextReply(Reply):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, run: Run, with_usage: bool) -> None:
        super().__init__(run)
        self._with_usage = with_usage
        self._head = {"id": f"{self._prefix}-{self.key}", "created": self.created, "model": run.model}
        self._chunk = self._head | {"object": self._chunk_object} | ({"usage": None} if with_usage else {})

    def whole(self) -> Document:
        choices = [
            {
                "index": choice.index,
                **self._content(choice),
                "logprobs": self._logprobs(choice, choice.pieces),
                "finish_reason": _finish_reason(choice),
            }
            for choice in self.choices
        ]
        return self._head | {"object": self._whole_object, "choices": choices, "usage": self._usage()}

    def on_start(self) -> None:
        return

    def on_block(self, choice: PartialAnswer, block: Block) -> None:
        return

    def on_text(self, choice: PartialAnswer, block: Block, text: str) -> None:
        if block.kind == "text":
            self._emit_chunk(choice, text=text)

    def on_pieces(self, choice: PartialAnswer, pieces: Sequence[Piece]) -> None:
        if logprobs := self._logprobs(choice, pieces):
            self._emit_chunk(choice, **self._nothing(), logprobs=logprobs)

    def on_ending(self, choice: PartialAnswer) -> None:
        self._emit_chunk(choice, **self._nothing(), finish_reason=_finish_reason(choice))
        if self.is_finished:
            if self._with_usage:
                self.emit(self._chunk | {"choices": [], "usage": self._usage()})
            self.emit("[DONE]")

    def on_error(self, error: ApiError) -> None:
        self.emit(error.document())

    def _emit_chunk(self, choice: PartialAnswer, **content: object) -> None:
        entry = {"index": choice.index, "logprobs": None, "finish_reason": None, **content}
        self.emit(self._chunk | {"choices": [entry]})

    def _nothing(self) -> Document:
        return {"text": ""}

    def _content(self, choice: PartialAnswer) -> Document:
        return {"text": choice.text_of("text")}

    def _logprobs(self, choice: PartialAnswer, pieces: Sequence[Piece]) -> Document | None:
        """`pieces` are the choice's latest."""
        if self.run.task.logprobs is None:
            return None
        entries, offsets, offset = self.run.tokens.logprobs(pieces), [], len(choice.text_of("text"))
        for piece in reversed(pieces):
            offsets.append(offset := offset - len(piece.text))
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": offsets[::-1][: len(entries)],
        }

    def _usage(self) -> Document:
        usage: Document = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.answer_tokens,
            "total_tokens": self.prompt_tokens + self.answer_tokens,
            "prompt_tokens_details": {"cached_tokens": self.reused_tokens},
            **self.draft_usage,
        }
        if reasoning := sum(choice.reasoning_tokens for choice in self.choices):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


class _ChatReply(_TextReply):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def on_start(self) -> None:
        for choice in self.choices:
            self._emit_chunk(choice, delta={"role": "assistant", "content": ""})

    def on_block(self, choice: PartialAnswer, block: Block) -> None:
        if block.kind == "call":
            self._emit_chunk(choice, delta={"tool_calls": [{"index": _last_call(choice), **_call(block)}]})

    def on_text(self, choice: PartialAnswer, block: Block, text: str) -> None:
        if block.kind == "call":
            call = {"index": _last_call(choice), "function": {"arguments": text}}
            self._emit_chunk(choice, delta={"tool_calls": [call]})
        else:
            self._emit_chunk(choice, delta={"content" if block.kind == "text" else "reasoning_content": text})

    def _nothing(self) -> Document:
        return {"delta": {}}

    def _content(self, choice: PartialAnswer) -> Document:
        message: Document = {"role": "assistant", "content": choice.text_of("text"), "refusal": None}
        if reasoning := choice.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := choice.calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call, calls))}
        return {"message": message}

    def _logprobs(self, choice: PartialAnswer, pieces: Sequence[Piece]) -> Document | None:
        if self.run.task.logprobs is None:
            return None
        return {"content": self.run.tokens.logprobs(pieces), "refusal": None}


def _call(block: Block) -> Document:
    return tool_call(f"call_{block.key}", block.name, block.text)


def _last_call(choice: PartialAnswer) -> int:
    """Its index in a stream, where a broken call has had one too."""
    return sum(block.kind == "call" for block in choice.blocks) - 1


def _finish_reason(choice: PartialAnswer) -> str:
    return "length" if choice.was_cut else "tool_calls" if choice.calls else "stop"
