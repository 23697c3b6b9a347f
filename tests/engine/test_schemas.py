"""Schemas and enforced calls through `Engine`, judged by an independent validator."""

import json
from random import Random

import pytest

from strata_compile import engine
from strata_compile.runtime import InputError
from support.answers import QUESTION, Talker
from support.family_models import CHAT_TEMPLATE, tokenizer_keys
from support.random_schemas import random_schema

jsonschema = pytest.importorskip("jsonschema")

UNIT = {"type": "object", "properties": {"unit": {"enum": ["m", "ft"]}}, "required": ["unit"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": UNIT}} for name in ("tide", "depth")]
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    keys = tokenizer_keys() | {"tokenizer.chat_template": WITH_TOOLS + CHAT_TEMPLATE}
    talker = Talker(tmp_path_factory.mktemp("schemas"), keys=keys)
    with engine.load(talker.artifact(context=1024), backend="cpu") as loaded:
        yield loaded


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 210), marks=pytest.mark.exhaustive)])
def test_answers_under_random_schemas_validate(model, seeds):
    for seed in seeds:
        schema, sampling = random_schema(Random(seed)), engine.Sampling(temperature=seed % 3, seed=seed)
        answer = model.generate(QUESTION, schema=schema, sampling=sampling)
        assert answer.ending == "stop", (schema, answer.text)
        jsonschema.validate(json.loads(answer.text), schema, jsonschema.Draft202012Validator)


def test_a_named_tool_is_called_once_with_valid_arguments(model):
    answer = model.generate(QUESTION, tools=TOOLS, tool_choice="depth", logprobs=2)
    (call,) = answer.calls
    assert (call.name, answer.text, answer.ending) == ("depth", "", "stop")
    jsonschema.validate(json.loads(call.arguments), UNIT)
    assert [len(each.likeliest) for each in answer.logprobs] == [2] * len(answer.tokens)
    pieces = model.stream(QUESTION, tools=TOOLS, tool_choice="depth")
    assert "".join(part.arguments for piece in pieces for part in piece.calls) == call.arguments


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": "{}"}, "schema is a str"),
        ({"schema": {"type": int}}, "schema is not JSON"),
        ({"tools": TOOLS[0]}, "tools is a list"),
        ({"tools": TOOLS, "prompt": [5, 6]}, "need a prompt that is a string"),
        ({"tools": TOOLS, "tool_choice": "wind"}, "wind"),
        ({"template_kwargs": ["x"]}, "template_kwargs is a mapping"),
        ({"logprobs": 21}, "logprobs is 21"),
        ({"sampling": engine.Sampling(logit_bias={9999: 1})}, "token 9999"),
    ],
)
def test_a_bad_option_is_refused_before_the_first_piece(model, options, cause):
    with pytest.raises(InputError, match=cause):
        model.stream(**{"prompt": QUESTION} | options)
