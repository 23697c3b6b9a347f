"""What the bodies of all APIs share. An option that would change the answer is either followed or refused."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from strata_compile.engine.prompt import PromptTooLongError
from strata_compile.engine.serving.errors import ApiError, too_long

Document = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],  # every token is checked against each
    Field(max_length=16),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    ignored: ClassVar[tuple[str, ...]] = ("cache_control",)  # they have no bearing on the answer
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

    @classmethod
    def parse(cls, body: bytes, context: int) -> Self:
        try:
            return cls.model_validate_json(body, context=context)
        except ValidationError as error:
            raise _refusal(error) from None


def _whole(value: object) -> object:
    """JSON has one kind of number, and a slider may send 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def by_type(kinds: Mapping[str | None, type[Object]]) -> PlainValidator:
    """Reads an object as the class that its `type` names. The key None is for one that has no `type`."""

    def read(given: Any) -> Object:
        if not isinstance(given, dict) or not isinstance(kind := given.get("type"), str | None):
            raise ValueError("give an object with a `type`")
        if kind not in kinds:
            raise ValueError(f"the type {kind!r} is not supported. Give {', '.join(filter(None, kinds))}")
        return kinds[kind].model_validate(given)

    return PlainValidator(read)


def _as_parts(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise ValueError("give a string, or a list of parts")
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


def _not_too_many(given: Any, info: ValidationInfo) -> Any:
    """Each message takes a token at least, and looking at thousands takes seconds."""
    if isinstance(given, list) and info.context and len(given) > info.context:
        raise too_long(PromptTooLongError(info.context), str(info.field_name))
    return given


OR_STRING, NOT_TOO_MANY = BeforeValidator(_as_parts), BeforeValidator(_not_too_many)


class TextPart(Object):
    ignored = (
        *("cache_control", "prompt_cache_breakpoint"),
        *("citations", "annotations", "logprobs", "parsed", "parsed_output"),  # of an answer that comes back
    )

    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"]
    text: str


TextParts = Annotated[list[TextPart], OR_STRING]


class _Unseen(Object):
    """An image or a file that a tool gave. An agent sends it with every later turn, so a refusal would end
    the conversation for good."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["image", "input_image", "input_file"]

    @property
    def text(self) -> str:
        return _left_out("An image" if "image" in self.type else "A file")


class _Source(Object):
    """Of a document. The kinds "text" and "content" can be read."""

    model_config = ConfigDict(extra="ignore")

    type: str
    data: str = ""
    content: Annotated[list[Annotated[TextPart | _Unseen, Field(discriminator="type")]], OR_STRING] = []


class _GivenDocument(Object):
    model_config = ConfigDict(extra="ignore")

    type: Literal["document"]
    source: _Source

    @property
    def text(self) -> str:
        if self.source.type == "content":
            return "\n".join(part.text for part in self.source.content)
        return self.source.data if self.source.type == "text" else _left_out("A file")


class _SearchResult(Object):
    ignored = ("cache_control", "citations")

    type: Literal["search_result"]
    title: str
    source: str
    content: TextParts

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *(part.text for part in self.content)])


def _left_out(what: str) -> str:
    return f"[{what} is left out, since you read only text.]"


class _ToolReference(Object):
    """What a search for tools has found. The model has seen the tool, since it is shown deferred ones too."""

    type: Literal["tool_reference"]
    tool_name: Name

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


_ResultPart = TextPart | _Unseen | _GivenDocument | _SearchResult | _ToolReference
ResultParts = Annotated[list[Annotated[_ResultPart, Field(discriminator="type")]], OR_STRING]


def joined(parts: Sequence[_ResultPart]) -> str:
    return "\n".join(part.text for part in parts)


def _token_biases(given: dict[str, float]) -> dict[str, float]:
    if not all(re.fullmatch("[0-9]{1,9}", token) for token in given):
        raise ValueError("its keys must be token ids")
    return given


class Options(Object):
    """Of sampling. Every API takes them all, whichever it has of its own."""

    ignored: ClassVar[tuple[str, ...]] = (
        *("model", "user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"),
        *(
            "cache_control",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "prediction",
        ),
        # These tune llama.cpp, Ollama or vLLM.
        *("cache_prompt", "id_slot", "n_keep", "n_cache_reuse", "timings_per_token", "return_progress"),
        *("keep_alive", "num_ctx", "num_batch", "num_gpu", "num_thread", "use_mmap", "use_mlock"),
        *("priority", "request_id"),
    )
    neutral: ClassVar = {
        "mirostat": (0,),
        "typical_p": (1,),
        "dry_multiplier": (0,),
        "xtc_probability": (0,),
        "repeat_last_n": (-1,),
        "ignore_eos": (False,),
    }

    stream: bool = False
    # These bounds keep the scores finite. On a card, sampling from NaN would end the context.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], AfterValidator(_token_biases)
    ] = {}
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    def sampling(self) -> Document:
        """The fields of `Sampling` that it sets."""
        top_k, top_p = (1, 1.0) if self.top_p == 0 else (self.top_k and max(self.top_k, 0), self.top_p)
        given = self.model_dump(
            include={"temperature", "min_p", "presence_penalty", "frequency_penalty", "seed"}
        )
        given |= {
            "top_k": top_k,
            "top_p": top_p,
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None,
        }
        return {name: value for name, value in given.items() if value is not None}


def _refusal(error: ValidationError) -> ApiError:
    problems = error.errors()
    # An image lacks a text too, but that is not its cause.
    first = next((each for each in problems if each["type"] != "missing"), problems[0])
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    param = param.removeprefix(".")
    if first["type"] == "extra_forbidden":
        message = f"`{param}` is not supported, and ignoring it could change the answer. Leave it out."
        return ApiError(400, "unsupported_parameter", message, param=param)
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] == "literal_error":
        cause = f"{first['input']!r:.60} is not supported. {cause}"
    message = f"{f'`{param}`' if param else 'The body'}: {cause}."
    return ApiError(400, "invalid_value", message, param=param or None)
