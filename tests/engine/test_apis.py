"""The three APIs through their own SDKs, against a decoder that says what a test tells it to."""

import asyncio
import json
import re
from contextlib import contextmanager
from dataclasses import replace

import openai
import pytest
from pydantic import TypeAdapter

from strata_compile.engine.generator import Generator, Piece
from strata_compile.engine.grammar import GrammarError
from strata_compile.engine.opening import open_model
from strata_compile.engine.serving.errors import ApiError
from strata_compile.engine.serving.inbox import Inbox
from support.serving import KEY, serving, until

anthropic = pytest.importorskip("anthropic")

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

TEMPLATE = """
{%- if reasoning_effort is defined and reasoning_effort not in ["low", "xhigh"] %}
{{- raise_exception("Unexpected reasoning effort") }}{% endif %}
{{- "%s %s %s" % (reasoning_effort, enable_thinking, mood) }}
{%- for tool in tools or [] %}{{ "\\n" + tool.function | tojson }}{% endfor %}
{%- for turn in messages %}{{ "\\n" + turn.role + ":" }}
{%- if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}{{ turn.content }}
{%- for call in turn.tool_calls %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments | tojson }}
{{- '}\\n</tool_call>' }}
{%- endfor %}{% endfor %}
"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's", "parameters": CITY}
ASK = [{"role": "user", "content": "Rain?"}]
CITIES = [{"city": "Oslo"}, {"city": " Köln\n"}]


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALLING = "<think>Hm.</think>Wait." + "".join(call("weather", city) for city in CITIES)
AFTER_THE_CALLS = f"\nuser:Rain?\nassistant:{CALLING}\ntool:wet\ntool:dry".replace("\\u00f6", "ö")


class Scripted:
    """A decoder. It keeps each request, and fails at a NUL, as does its grammar at a BEL."""

    context, parallel, warm_ups = 4096, 3, 0

    def __init__(self, talker, lm):
        self.experts, self.vocabulary = lm.experts, lm.vocabulary
        self.tokenizer = replace(talker.tokenizer, chat_templates={"default": TEMPLATE})
        self.script, self.requests, self._left = "", [], {}

    @contextmanager
    def generator(self, _parallel):
        yield Generator(self, self.tokenizer)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def add(self, request):
        self.requests.append(request)
        request.reused_tokens = 2
        self._left[request] = iter([*self.tokenizer.encode(self.script), min(self.tokenizer.stop_tokens)])

    def step(self, _on_step):
        tokens = [(request, next(left)) for request, left in self._left.items()]
        errors = RuntimeError("lost"), GrammarError("too complex")
        faults = dict(zip(self.tokenizer.encode("\0\a"), errors, strict=True))
        return [(request, faults.get(token, token)) for request, token in tokens]

    def end(self, request):
        self._left.pop(request, None)

    def warm_up(self):
        self.warm_ups += 1

    def kept_tokens(self):
        return {}


@pytest.fixture(scope="module")
def model(talker):
    with open_model(talker.artifact(6), backend="cpu") as lm:
        yield Scripted(talker, lm)


@pytest.fixture(scope="module")
def served(model):
    with serving(model, sampling={"temperature": 0.5, "presence_penalty": 1.5}) as served:
        yield served


@pytest.fixture(scope="module")
def claude(served):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0, http_client=direct) as client:
        yield client


def valid(document):
    """The SDKs build their objects without checking them."""
    type(document).model_validate(document.to_dict())
    return document


def events_of(served, path, **body):
    """Each one's name must be its type."""
    *events, rest = served.http.post(path, json=body | {"stream": True}).text.split("\n\n")
    documents = [json.loads(event.partition("\ndata: ")[2]) for event in events]
    assert not rest and [event.split()[1] for event in events] == [each["type"] for each in documents]
    return documents


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_calls_tools_and_gets_their_results(model, served, stream):
    model.script, chats = CALLING, served.client.chat.completions
    options = {"model": "any", "tools": [{"type": "function", "function": FUNCTION}]}
    if stream:
        with chats.stream(messages=ASK, stream_options={"include_usage": True}, **options) as events:
            assert [valid(event.chunk) for event in events if event.type == "chunk"]
            answer = events.get_final_completion()
    else:
        answer = valid(chats.create(messages=ASK, **options))
    message = answer.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
    assert [json.loads(each.function.arguments) for each in message.tool_calls] == CITIES
    assert (
        answer.choices[0].finish_reason == "tool_calls" and len({each.id for each in message.tool_calls}) == 2
    )
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens <= len("<think>Hm.</think>")
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": said}
        for each, said in zip(message.tool_calls, ("wet", "dry"), strict=True)
    ]
    chats.create(messages=[*ASK, message, *results], **options)
    assert model.prompt.endswith(AFTER_THE_CALLS) and '"name": "weather", "description"' in model.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_calls_tools_and_gets_their_results(model, served, claude, stream):
    model.script = CALLING
    options = {"model": "any", "max_tokens": 500, "tools": [{"name": "weather", "input_schema": CITY}]}
    if stream:
        kinds = TypeAdapter(anthropic.types.RawMessageStreamEvent)
        assert list(map(kinds.validate_python, events_of(served, "/v1/messages", messages=ASK, **options)))
        with claude.messages.stream(messages=ASK, **options) as events:
            answer = events.get_final_message()
    else:
        answer = valid(claude.messages.create(messages=ASK, **options))
    thought, text, *uses = answer.content
    assert (thought.thinking, text.text, [use.input for use in uses]) == ("Hm.", "Wait.", CITIES)
    assert thought.signature and answer.stop_reason == "tool_use"
    count, usage = (
        claude.messages.count_tokens(model="any", messages=ASK, tools=options["tools"]),
        answer.usage,
    )
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (count.input_tokens - 2, 2)
    assert usage.output_tokens == len(model.tokenizer.encode(CALLING)) + 1
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": said}
        for use, said in zip(uses, ("wet", [{"type": "text", "text": "dry"}]), strict=True)
    ]
    turns = [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]
    claude.messages.create(messages=[*ASK, *turns], **options)
    assert model.prompt.endswith(AFTER_THE_CALLS)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_calls_tools_and_gets_their_results(model, served, stream):
    model.script, responses = CALLING, served.client.responses
    options = {"model": "any", "tools": [{"type": "function", **FUNCTION}]}
    if stream:
        events = events_of(served, "/v1/responses", input="Rain?", **options)
        assert list(map(TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python, events))
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        deltas = "".join(event.get("delta", "") for event in events)
        assert deltas == "Hm.Wait." + "".join(
            item.get("arguments", "") for item in events[-1]["response"]["output"]
        )
        with responses.stream(input="Rain?", **options) as events:
            answer = events.get_final_response()
    else:
        answer = valid(responses.create(input="Rain?", **options))
    thought, _, *calls = answer.output
    assert (thought.content[0].text, answer.output_text, answer.status) == ("Hm.", "Wait.", "completed")
    assert [json.loads(each.arguments) for each in calls] == CITIES
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": said}
        for each, said in zip(calls, ("wet", "dry"), strict=True)
    ]
    responses.create(input=[*ASK, *answer.output, *results], **options)
    assert model.prompt.endswith(AFTER_THE_CALLS)


def test_what_only_began_as_a_call_is_text(model, served, claude):
    model.script = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo" or so'
    choice = served.chat(ASK, max_tokens=None, tools=[{"type": "function", "function": FUNCTION}]).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        model.script,
        None,
        "stop",
    )
    tools = [{"name": "weather", "input_schema": CITY}]
    (block,) = claude.messages.create(model="any", max_tokens=500, messages=ASK, tools=tools).content
    (item,) = served.client.responses.create(input=ASK, tools=[{"type": "function", **FUNCTION}]).output
    assert block.text == item.content[0].text == model.script


def test_the_choice_of_tool_and_the_format_decide_what_is_offered_and_enforced(model, served):
    def effect(path, **body):
        assert (reply := served.http.post(path, json=body)).status_code == 200, reply.text
        offered = [name for name in ("weather", "time") if f'"name": "{name}"' in model.prompt]
        return len(offered), model.requests[-1].grammar is not None

    model.script, functions, named = "", [FUNCTION, {"name": "time"}], {"type": "function", "name": "time"}
    nested = {"type": "function", "function": {"name": "time"}}
    chat = {"messages": ASK, "tools": [{"type": "function", "function": each} for each in functions]}
    responses = {"input": ASK, "tools": [{"type": "function", **each} for each in functions]}
    messages = {
        "messages": ASK,
        "tools": [{"name": each["name"], "input_schema": CITY} for each in functions],
    }
    wanted = [(0, False), (2, False), (2, True), (2, True), (1, False)]
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [nested]}}
    choices = "none", "auto", "required", nested, some
    assert [effect("/v1/chat/completions", **chat, tool_choice=each) for each in choices] == wanted
    choices = "none", "auto", "required", named, {"type": "allowed_tools", "mode": "auto", "tools": [named]}
    assert [effect("/v1/responses", **responses, tool_choice=each) for each in choices] == wanted
    choices = {"type": "none"}, {"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "time"}
    assert [effect("/v1/messages", **messages, tool_choice=each) for each in choices] == wanted[:4]
    form = {"type": "json_schema", "schema": CITY}
    assert effect("/v1/messages", messages=ASK, output_config={"format": form}) == (0, True)
    assert effect("/v1/responses", input=ASK, text={"format": form | {"name": "a"}}) == (0, True)
    assert effect("/v1/completions", prompt="a", response_format={"type": "json_object"}) == (0, True)
    model.script = CALLING
    one = served.chat(ASK, max_tokens=None, tools=chat["tools"], parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1


def test_effort_and_thinking_reach_the_template_at_the_nearest_level_that_it_takes(model, served):
    def variables(path, **body):
        assert served.http.post(path, json=body).status_code == 200
        return model.prompt.partition("\n")[0].split()

    model.script, chat = "", "/v1/chat/completions"
    assert variables(chat, messages=ASK) == []
    assert variables(chat, messages=ASK, reasoning_effort="high") == ["xhigh", "True"]
    assert variables(chat, messages=ASK, reasoning_effort="none") == ["False"]
    assert variables(chat, messages=ASK, chat_template_kwargs={"mood": "calm"}) == ["calm"]
    assert variables("/v1/responses", input=ASK, reasoning={"effort": "minimal"}) == ["low", "True"]
    assert variables("/v1/messages", messages=ASK, thinking={"type": "disabled"}) == ["False"]


def test_what_claude_code_sends_gives_the_same_prompt_each_time(model, claude):
    model.script, prompts = "", set()
    for nonce in ("36ee5", "0aaa9"):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
        claude.beta.messages.create(
            model="claude",
            max_tokens=8000,
            system=system,
            messages=ASK,
            metadata={"user_id": nonce},
            thinking={"type": "adaptive"},
            output_config={"effort": "low"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        prompts.add(model.prompt)
    assert prompts == {"low True \nsystem:Be brief.\nuser:Rain?"}


def test_claude_code_sets_the_effort_in_a_message_and_searches_for_tools(model, claude):
    def prompt(*messages):
        options = {"model": "claude", "max_tokens": 9, "output_config": {"effort": "xhigh"}}
        claude.beta.messages.create(messages=messages, **options)
        return model.prompt

    model.script = ""
    low, high = ({"role": "system", "output_config": {"effort": each}} for each in ("low", "xhigh"))
    assert prompt(*ASK, high, *ASK, low) == "low True \nuser:Rain?\nuser:Rain?"
    assert prompt(*ASK, low | {"content": "Be brief."}) == "low True \nuser:Rain?\nsystem:Be brief."
    search = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}, {"type": "text", "text": "No more."}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    said = prompt(*ASK, {"role": "assistant", "content": [search]}, {"role": "user", "content": [result]})
    assert said.endswith("tool:The tool weather can now be called.\nNo more.")


def test_the_model_is_told_of_an_image_or_a_file_that_a_tool_gave(model, served):
    model.script, left_out = "", " is left out, since you read only text.]"
    parts = [{"type": kind, "source": {"type": "base64", "data": "AAAA"}} for kind in ("image", "document")]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
    assert served.http.post("/v1/messages", json={"messages": [*ASK, result]}).status_code == 200
    assert model.prompt.endswith(f"tool:[An image{left_out}\n[A file{left_out}")
    parts = [{"type": "input_text", "text": "Here."}, {"type": "input_image", "image_url": "data:,"}]
    served.client.responses.create(
        input=[*ASK, {"type": "function_call_output", "call_id": "a", "output": parts}]
    )
    assert model.prompt.endswith(f"tool:Here.\n[An image{left_out}")


def test_the_model_reads_the_text_of_a_tools_documents_and_search_results(model, served):
    model.script, words = "", [{"type": "text", "text": "Wet."}]
    parts = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Dry."}},
        {"type": "document", "source": {"type": "content", "content": words}},
        {"type": "search_result", "title": "Rain", "source": "almanac", "content": words},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
    assert served.http.post("/v1/messages", json={"messages": [*ASK, result]}).status_code == 200
    assert model.prompt.endswith("tool:Dry.\nWet.\nRain\nalmanac\nWet.")


@pytest.mark.parametrize("empty", [{}, {"content": ""}])
def test_a_system_message_without_words_is_no_turn(model, served, empty):
    model.script, message = "", {"role": "system", **empty}
    assert served.http.post("/v1/messages", json={"messages": [*ASK, message]}).status_code == 200
    assert "system" not in model.prompt
    refusal = served.http.post("/v1/messages", json={"messages": [message]})
    assert (refusal.status_code, "none with any content" in refusal.text) == (400, True)


def test_the_log_has_a_line_for_each_answer_and_refusal_and_none_of_their_text(model):
    model.script, lines = "123", []
    with serving(model, log=lines.append) as served:
        usage = served.chat(ASK).usage
        served.http.get("/health")
        served.http.post("/v1/messages", json={"messages": ASK, "odd\x1b[2J": 1})
        served.http.get("/v1/models", headers={"Authorization": "Bearer secret"})
        served.http.get("/v1")
    answered, refused, unauthorised, unknown = lines
    counts = f"prompt {usage.prompt_tokens} tokens ({usage.prompt_tokens_details.cached_tokens} reused)"
    counts += f" in T s; answer {usage.completion_tokens} tokens"
    assert (
        re.sub(r"[\d,]+\.\d", "T", answered).removesuffix(" at T tokens/s")
        == f"POST /v1/chat/completions: {counts}"
    )
    assert refused.startswith("POST /v1/messages: 400, `odd [2J` is not supported")
    assert unauthorised.startswith("GET /v1/models: 401") and "secret" not in unauthorised
    assert unknown.endswith("Its page to chat on is at /.")


def test_what_codex_sends_has_custom_hosted_and_grouped_tools(model, served):
    patch = '*** Begin\n+ "é"\\\n'
    model.script = call("apply_patch", {"input": patch}) + call("mcp__sky__weather", CITIES[0])
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
        },
        {
            "type": "namespace",
            "name": "mcp__sky__",
            "description": "",
            "tools": [{"type": "function", **FUNCTION}],
        },
        {"type": "web_search", "external_web_access": False},
    ]
    body = {"tools": tools, "instructions": "Be brief.", "store": False, "prompt_cache_key": "a"}
    body |= {"include": ["reasoning.encrypted_content"], "reasoning": None, "client_metadata": {"a": "b"}}
    asked = [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "D"}]}, *ASK]
    events = events_of(served, "/v1/responses", input=asked, **body)
    assert list(map(TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python, events))
    assert "start: A" in model.prompt and "web_search" not in model.prompt
    custom, grouped = (event["item"] for event in events if event["type"] == "response.output_item.done")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", patch)
    assert (
        "".join(e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta") == patch
    )
    assert (grouped["namespace"], grouped["name"]) == ("mcp__sky__", "weather")
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done"}
    events_of(served, "/v1/responses", input=[*asked, custom, grouped, result], **body)
    assert model.prompt.endswith(f"assistant:{model.script}\ntool:Done".replace("\\u00e9", "é"))


def test_a_custom_tools_input_that_is_cut_off_cannot_be_run(model, served):
    model.script = call("shell", {"input": "rm -r /tmp/old"})
    limit = len(model.tokenizer.encode(model.script.partition("/old")[0]))
    tools = [{"type": "custom", "name": "shell"}]
    events = events_of(served, "/v1/responses", input="a", tools=tools, max_output_tokens=limit)
    cut, said = (event["item"] for event in events if event["type"] == "response.output_item.done")
    assert (cut["status"], cut["input"]) == ("incomplete", "")
    assert events[-1]["response"]["output"] == [said] and said["content"][0]["text"].endswith("rm -r /tmp")


def test_each_api_says_why_an_answer_ended(model, served, claude):
    def ending(**options):
        answer = claude.messages.create(**{"model": "any", "max_tokens": 99, "messages": ASK, **options})
        return answer.content[0].text, answer.stop_reason, answer.stop_sequence

    model.script = "1;2,3"
    assert ending() == ("1;2,3", "end_turn", None)
    assert ending(max_tokens=1) == ("1", "max_tokens", None)
    assert ending(stop_sequences=[",", ";"]) == ("1", "stop_sequence", ";")
    last = events_of(served, "/v1/responses", input="a", max_output_tokens=1)[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_fault_in_a_stream_is_its_last_event(model, served, claude):
    model.script = "a\0"
    with pytest.raises(anthropic.APIStatusError, match="lost"):
        list(claude.messages.create(model="any", max_tokens=9, messages=ASK, stream=True))
    *_, last = served.client.responses.create(input="a", stream=True)
    assert valid(last).type == "response.failed" and "lost" in last.response.error.message


def test_a_schema_that_fails_in_mid_answer_is_no_fault_of_the_server(model, served):
    model.script, warm_ups, refused = "a\a", model.warm_ups, served.count("refused")
    with pytest.raises(openai.BadRequestError, match="too complex"):
        served.chat(ASK)
    *_, last = served.client.responses.create(input="a", stream=True)
    assert valid(last).response.error.code == "invalid_prompt"
    assert model.warm_ups == warm_ups
    until(lambda: served.count("refused") >= refused + 2)  # a request counts after its last byte


STRICT = FUNCTION | {"strict": True}
IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("messages", {"messages": IMAGE}, "'image'"),
        (
            "messages",
            {"messages": ASK, "tools": [{"type": "web_search_20250305", "name": "a"}]},
            "web_search",
        ),
        # This model has no token that starts a call.
        (
            "messages",
            {"messages": ASK, "tools": [{"name": "a", "input_schema": {}, "strict": True}]},
            "`strict`",
        ),
        ("responses", {"input": "a", "tools": [{"type": "function", **STRICT}]}, "`strict`"),
        (
            "chat/completions",
            {"messages": ASK, "tools": [{"type": "function", "function": STRICT}]},
            "`strict`",
        ),
        ("messages", {"messages": ASK, "tool_choice": {"type": "any"}}, "`tool_choice`"),
        ("messages", {"messages": [{"role": "user", "content": "1" * 5000}]}, "prompt is too long"),
        ("messages/count_tokens", {"messages": ASK, "container": "a"}, "`container`"),
        ("responses", {"input": "a", "previous_response_id": "a"}, "`previous_response_id`"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ("responses", {"input": "a", "tools": [{"type": "file_search"}]}, "'file_search'"),
        ("responses", {"input": "a", "tool_choice": {"type": "web_search"}}, "'web_search'"),
        (
            "responses",
            {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "schema",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name_in_the_apis_own_form(served, path, body, named):
    reply = served.http.post(f"/v1/{path}", json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error") and named in error["message"]
    assert reply.json().get("type") == ("error" if "messages" in path else None)


def test_anthropics_client_lists_the_model_counts_beyond_the_context_and_needs_the_key(claude):
    assert [valid(each).id for each in claude.models.list()] == ["org/tiny"]
    long = [{"role": "user", "content": "1" * 5000}]
    assert claude.messages.count_tokens(model="any", messages=long).input_tokens > 5000
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="wrong").messages.count_tokens(model="any", messages=ASK)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_the_servers_sampling_holds_where_a_request_has_none(model, served):
    model.script = ""
    served.text(
        temperature=None, frequency_penalty=1, logit_bias={"5": -3}, extra_body={"repeat_penalty": 1.25}
    )
    served.text(presence_penalty=0)
    first, second = (request.sampling for request in model.requests[-2:])
    assert (first.temperature, first.presence_penalty, first.frequency_penalty) == (0.5, 1.5, 1)
    assert (first.logit_bias, first.repetition_penalty) == ({5: -3}, 1.25)
    assert (second.temperature, second.presence_penalty) == (0, 0)


def test_tokenize_and_detokenize(model, served):
    def tokens(**options):
        return served.http.post("/tokenize", json={"content": text, **options}).json()["tokens"]

    text = "é<|im_end|>"
    assert tokens() == model.tokenizer.encode(text)
    assert [each["piece"] for each in tokens(with_pieces=True)] == [[0xC3], [0xA9], "<|im_end|>"]
    assert tokens()[-1] not in tokens(parse_special=False)
    for ids in (tokens(), tokens(parse_special=False)):
        assert served.http.post("/detokenize", json={"tokens": ids}).json() == {"content": text}
    assert "too long to count" in served.http.post("/tokenize", json={"content": "1" * 100_000}).text
    assert served.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_pieces_that_wait_are_taken_together_and_only_the_first_wakes_the_loop(monkeypatch):
    async def follow():
        inbox, loop, wakes = Inbox(), asyncio.get_running_loop(), []
        monkeypatch.setattr(
            loop, "call_soon_threadsafe", lambda wake: (wakes.append(wake), loop.call_soon(wake))
        )
        taking, pieces = asyncio.create_task(inbox.take()), [Piece(token, "a", None) for token in range(50)]
        await asyncio.sleep(0)
        for piece in pieces:
            inbox.put(0, piece)
        assert (await taking, len(wakes)) == ({0: pieces}, 1)
        inbox.put(1, pieces[0])
        inbox.put(1, ApiError(500, "internal_error", "lost"))
        monkeypatch.undo()
        assert (await inbox.take(), len(wakes)) == ({1: pieces[:1]}, 2)
        with pytest.raises(ApiError):
            await inbox.take()

    asyncio.run(follow())
