"""Real clients against real Granite, on one server. Each imports its own package, which takes seconds."""

import json
import os
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from strata_compile.engine.generator import Generator
from strata_compile.engine.opening import open_model
from strata_compile.formats.tokenizer import open_tokenizer
from support.artifacts import build_for
from support.scheduling import scheduler_of
from support.serving import KEY, serving

pytestmark = pytest.mark.real_model

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "The temperature in a city", "parameters": CITY}
QUESTION, RESULT = "What is the temperature in Oslo?", "17 degrees"
ASK = [{"role": "user", "content": QUESTION}]


class Capital(BaseModel):
    city: str


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    if "STRATA_GRANITE" not in os.environ:
        pytest.skip("run these with `make test-real`")
    path = Path(os.environ["STRATA_GRANITE"]) / "granite-Q4_K_M.gguf"
    artifact = build_for(path, tmp_path_factory.mktemp("clients") / "artifact", cpu_share=0.0)

    @contextmanager
    def generator(_parallel):
        with open_model(artifact, backend="cpu") as lm, closing(scheduler_of(lm)) as scheduler:
            yield Generator(scheduler, open_tokenizer(str(path)))

    with (
        serving(SimpleNamespace(generator=generator), sampling={"temperature": 0}) as served,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        yield served


def test_openais_chat_makes_a_round_trip(served):
    options = {"tools": [{"type": "function", "function": FUNCTION | {"strict": True}}], "max_tokens": 60}
    message = served.chat(ASK, **options).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = served.chat([*ASK, message, result], **options)
    assert "17" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_openais_responses_make_a_round_trip(served):
    options = {"model": "any", "tools": [{"type": "function", **FUNCTION}], "max_output_tokens": 60}
    with served.client.responses.stream(input=ASK, tool_choice="required", **options) as events:
        (call,) = events.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in served.client.responses.create(input=[*ASK, call, result], **options).output_text


def test_anthropics_messages_make_a_round_trip(served):
    import anthropic

    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": CITY}
    options = {"model": "any", "tools": [tool], "max_tokens": 60}
    with anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0) as client:
        named = {"type": "tool", "name": tool["name"]}
        with client.messages.stream(messages=ASK, tool_choice=named, **options) as events:
            (use,) = events.get_final_message().content
        assert use.input == {"city": "Oslo"}
        result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        assert "17" in client.messages.create(messages=[*ASK, *turns], **options).content[0].text


def test_pydantic_ai_gets_a_structured_answer_by_a_required_tool(served):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("granite", provider=OpenAIProvider(base_url=f"{served.url}/v1", api_key=KEY))
    agent = Agent(model, output_type=Capital, model_settings={"max_tokens": 60})
    assert agent.run_sync("Which city is the capital of France?").output == Capital(city="Paris")


def test_llm_gets_an_answer_under_a_schema(served, tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_USER_PATH", str(tmp_path))
    from click.testing import CliRunner
    from llm.cli import cli

    model = {"model_id": "local", "model_name": "granite", "api_base": f"{served.url}/v1"}
    model |= {"api_key_name": "local", "supports_schema": True}
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps([model]))
    arguments = ["-m", "local", "--key", KEY, "--schema", "city str", "-o", "max_tokens", "60"]
    result = CliRunner().invoke(cli, [*arguments, "Which city is the capital of Italy?"])
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout) == {"city": "Rome"}
