"""What a client may ask for. An option that would change the answer is either followed or refused."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from strata_compile.engine.chat import encode_chat, encode_prompt
from strata_compile.engine.prompt import EncodedPrompt, PromptTooLongError, fitting
from strata_compile.engine.sampling import Sampling, sampling_with
from strata_compile.engine.serving.errors import ApiError, too_long
from strata_compile.formats.tokenizer import Tokenizer

_Stop = Annotated[str, Field(max_length=256)]  # every token is checked against each
_Count = Annotated[int, Field(ge=1)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    ignored: ClassVar[tuple[str, ...]] = ()  # they have no bearing on the answer
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}  # unsupported, but for values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_idle_options(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: _whole(value) for name, value in given.items() if not cls._is_idle(name, value)}

    @classmethod
    def _is_idle(cls, name: str, value: object) -> bool:
        neutral = cls.neutral.get(name, ())
        # To Python 0 is False, but `logprobs: 0` asks for something.
        same = (value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral)
        return value is None or name in cls.ignored or any(same)


def _whole(value: object) -> object:
    """JSON has one kind of number, and a slider may send 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _StreamOptions(_Object):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class _TextPart(_Object):
    ignored = ("cache_control",)

    type: Literal["text"]
    text: str


class _Message(_Object):
    # What clients and gateways add to an answer, and send back with it.
    ignored = (
        *("annotations", "parsed", "id", "index", "cache_control", "provider_specific_fields"),
        *("reasoning_details", "thinking_blocks"),
    )
    neutral: ClassVar = {"tool_calls": ([],), "images": ([],), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[_TextPart]
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_content(cls, given: Any) -> Any:
        """An answer that was cut short in its reasoning has none."""
        silent = isinstance(given, dict) and given.get("role") == "assistant" and given.get("content") is None
        return given | {"content": ""} if silent else given

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, given: Any) -> Any:
        if not isinstance(given, str | list):
            raise ValueError("give a string, or a list of text parts")
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    def turn(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        content = "\n".join(part.text for part in self.content)
        return {**self.model_dump(exclude_none=True), "role": role, "content": content}


class Request(_Object):
    ignored = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    neutral: ClassVar = {
        "max_tokens": (-1,),  # llama.cpp's word for no limit
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "logit_bias": ({},),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }
    prompt_name: ClassVar[str]

    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # These bounds keep the scores finite. On a card, sampling from NaN would end the context.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_penalty: Literal[1] | None = None  # llama.cpp's has a window, so only "off" is the same
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @classmethod
    def parse(cls, body: bytes, context: int) -> Self:
        try:
            return cls.model_validate_json(body, context=context)
        except ValidationError as error:
            raise _refusal(error) from None

    def sampling(self, suggested: Mapping[str, float]) -> Sampling:
        top_k, top_p = (1, 1.0) if self.top_p == 0 else (self.top_k and max(self.top_k, 0), self.top_p)
        return sampling_with(
            suggested,
            None if self.seed is None else self.seed % 2**64,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            temperature=self.temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=self.min_p,
        )

    def limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    @abstractmethod
    def encode(self, tokenizer: Tokenizer, context: int) -> EncodedPrompt: ...


class ChatRequest(Request):
    prompt_name = "messages"

    messages: Annotated[list[_Message], Field(min_length=1)]

    @field_validator("messages", mode="before")
    @classmethod
    def _not_too_many(cls, given: Any, info: ValidationInfo) -> Any:
        """Each takes a token at least, and looking at thousands takes seconds."""
        if isinstance(given, list) and info.context and len(given) > info.context:
            raise too_long(PromptTooLongError(info.context), cls.prompt_name)
        return given

    def encode(self, tokenizer: Tokenizer, context: int) -> EncodedPrompt:
        if not tokenizer.chat_templates:
            raise ApiError(400, "no_chat_template", "The model has no chat template. Use /v1/completions.")
        return encode_chat(tokenizer, [message.turn() for message in self.messages], context)


class TextRequest(Request):
    prompt_name = "prompt"

    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, given: Any) -> Any:
        if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
            return given
        if len(given) > 1:
            raise ValueError("several prompts in one request are not supported")
        return given[0]

    def limit(self) -> int:
        return super().limit() or 16  # OpenAI's default

    def encode(self, tokenizer: Tokenizer, context: int) -> EncodedPrompt:
        if isinstance(self.prompt, str):
            return encode_prompt(tokenizer, self.prompt, context, raw=True)
        return fitting(self.prompt, context)


def _refusal(error: ValidationError) -> ApiError:
    problems = error.errors()
    # A call of a tool lacks content too, but that is not its cause.
    first = next((each for each in problems if each["type"] != "missing"), problems[0])
    place = first["loc"][:1] if first["loc"][:1] == ("prompt",) else first["loc"]  # less the union's member
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).removeprefix(".")
    if first["type"] == "extra_forbidden":
        message = f"`{param}` is not supported, and ignoring it could change the answer. Leave it out."
        return ApiError(400, "unsupported_parameter", message, param=param)
    if param == "prompt" and first["type"] == "string_type":
        return ApiError(400, "invalid_value", "`prompt`: give a string, or a list of token ids.", param=param)
    message = f"{f'`{param}`' if param else 'The body'}: {first['msg'].removeprefix('Value error, ')}."
    return ApiError(400, "invalid_value", message, param=param or None)
