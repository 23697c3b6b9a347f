"""OpenAI's own client, against a server on loopback."""

import asyncio
import gc
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np
import openai
import psutil
import pytest

from strata_compile.engine import Sampling
from strata_compile.engine.drafts.drafter import Drafter
from strata_compile.engine.generator import Generator
from strata_compile.engine.opening import open_model
from strata_compile.engine.serving.worker import Job
from strata_compile.runtime.model.language_model import CacheFullError
from support.answers import CHAT, CHAT_TEXT, QUESTION
from support.family_models import LAYERS, TOP_K, VOCABULARY
from support.sample_text import TEXT
from support.scheduling import logged_steps, scheduler_of
from support.serving import HEADERS, KEY, PATIENCE, serving, until

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

CONTEXT, CHUNK = 128, 16


class Model:
    """Half of its experts are resident."""

    def __init__(self, talker, backend="cpu"):
        self.lm = open_model(talker.artifact(6, context=CONTEXT), backend=backend, sequences=3)
        self.draft = "off"
        self.lm.most_rows, self.tokenizer, self.expected = CHUNK, talker.tokenizer, talker.text

    @contextmanager
    def generator(self, parallel=3):
        with closing(scheduler_of(self.lm, draft=self.draft)) as scheduler:
            scheduler.parallel = parallel
            yield Generator(scheduler, self.tokenizer)

    @contextmanager
    def before_each_pass(self, action):
        step = self.lm._step
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.lm, "_step", lambda *given, **named: (action(), step(*given, **named))[1])
            yield

    @contextmanager
    def held(self, at):
        """Lets `at` - 1 passes through, and holds the next until `release` is set."""
        gate = Gate(at)
        with self.before_each_pass(gate.enter):
            try:
                yield gate
            finally:
                gate.release.set()


class Gate:
    def __init__(self, at):
        self.at, self.passes, self.release = at, 0, threading.Event()

    def enter(self):
        self.passes += 1
        if self.passes == self.at:
            assert self.release.wait(PATIENCE)


@pytest.fixture(scope="module")
def model(talker):
    model = Model(talker)
    with model.lm:
        yield model


@pytest.fixture
def served(model):
    with serving(model) as served:
        yield served


@pytest.fixture(scope="module")
def shared(model):
    """For tests that do not depend on what it has seen."""
    with serving(model) as served:
        yield served


def test_a_chat_gets_the_graphs_answer_and_reuses_its_prefix(model, served):
    wanted, length = model.expected(CHAT_TEXT), len(model.tokenizer.encode(CHAT_TEXT))
    whole = served.chat()
    type(whole).model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (wanted, "length")
    assert whole.usage.to_dict() == {
        "prompt_tokens": length,
        "completion_tokens": 8,
        "total_tokens": length + 8,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True})
    for chunk in [*chunks, last]:
        type(chunk).model_validate(chunk.to_dict())
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], length + 8)
    assert last.usage.prompt_tokens_details.cached_tokens == length - 1


def test_a_conversation_in_the_forms_that_clients_send(model, shared):
    earlier = shared.chat().choices[0].message
    parts = [{"type": "text", "text": "And"}, {"type": "text", "text": "then?"}]
    messages = [{"role": "developer", "content": "S"}, *CHAT, earlier, {"role": "user", "content": parts}]
    text = f"<|im_start|>system\nS<|im_end|>\n{CHAT_TEXT}{earlier.content}<|im_end|>\n"
    text += "<|im_start|>user\nAnd\nthen?<|im_end|>\n<|im_start|>assistant\n"
    idle = {"n": 1, "tools": [], "logprobs": False, "presence_penalty": 0.0, "user": "me", "seed": None}
    answer = shared.chat(messages, max_tokens=None, max_completion_tokens=5, **idle)
    assert answer.choices[0].message.content == model.expected(text, 5)
    assert answer.usage.prompt_tokens == len(model.tokenizer.encode(text))


def test_a_completion_of_text_or_tokens(model, shared):
    wanted, ids = model.expected(QUESTION), model.tokenizer.encode(QUESTION)
    assert [shared.text(prompt).choices[0].text for prompt in (QUESTION, [QUESTION], ids, [ids])] == [
        wanted
    ] * 4
    assert "".join(chunk.choices[0].text for chunk in shared.text(stream=True)) == wanted
    assert shared.text(max_tokens=None).choices[0].text == model.expected(QUESTION, 16)
    events = shared.http.post("/v1/completions", json={"prompt": QUESTION, "stream": True})
    assert events.headers["content-type"].startswith("text/event-stream")
    assert events.text.endswith("\n\ndata: [DONE]\n\n")


def test_an_answer_ends_at_a_stop_string_and_at_the_end_of_the_context(model, shared):
    wanted = model.expected(QUESTION, 16)
    stop = next(wanted[at : at + 2] for at in range(3, len(wanted)) if wanted[at : at + 2].isascii())
    choice = shared.text(max_tokens=16, stop=stop).choices[0]
    assert (choice.text, choice.finish_reason) == (wanted.partition(stop)[0], "stop")
    chunks = shared.text(max_tokens=16, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    full = shared.text([7] * (CONTEXT - 2), max_tokens=10**30)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (CONTEXT, "length")


def test_what_other_servers_clients_send_is_taken(model, shared):
    body = {"max_tokens": -1, "repeat_penalty": 1.0, "messages": [{**CHAT[0], "id": "a"}]}
    answer = shared.chat(extra_body=body)
    assert answer.choices[0].message.content.startswith(model.expected(CHAT_TEXT))
    assert answer.usage.total_tokens == CONTEXT


def test_the_options_of_sampling_reach_the_sampler(model, shared):
    options = {"temperature": 1.5, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "repetition_penalty": 1.5}
    with model.generator() as generator:
        pieces = generator.generate(model.tokenizer.encode(QUESTION), 8, Sampling(**options, seed=5))
        wanted = "".join(piece.text for piece in pieces)
    same, other = (shared.text(seed=seed, extra_body=options).choices[0].text for seed in (5, -5))
    assert same == wanted != other
    likeliest = model.expected(QUESTION, repetition_penalty=1.5)
    for narrow in ({"top_k": 1}, {"top_k": 1.0}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}):
        assert shared.text(extra_body=options | narrow).choices[0].text == likeliest


def test_each_of_several_choices_has_the_next_seed(shared):
    alone = [shared.text(temperature=2, seed=seed).choices[0].text for seed in (5, 6, 7)]
    several = shared.text(temperature=2, seed=5, n=3)
    assert [choice.text for choice in several.choices] == alone and len(set(alone)) == 3
    assert several.usage.completion_tokens == 24
    streamed = [""] * 3
    for chunk in shared.text(temperature=2, seed=5, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone


def test_log_probabilities_are_the_graphs_in_each_api(talker, shared):
    ids, answer = talker.tokenizer.encode(CHAT_TEXT), talker.tokens(CHAT_TEXT, 3)
    logits = talker.exact.logits([*ids, *answer[:-1]])[-3:]
    wanted = np.sort(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:, :-3:-1]
    options = {"max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    chunks = [chunk.choices[0].logprobs for chunk in shared.chat(stream=True, **options)]
    response = shared.client.responses.create(input=CHAT, temperature=0, max_output_tokens=3, top_logprobs=2)
    for entries in (
        shared.chat(**options).choices[0].logprobs.content,
        [entry for each in chunks if each for entry in each.content],
        response.output[0].content[0].logprobs,
    ):
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == talker.text(CHAT_TEXT, 3)
        np.testing.assert_allclose(
            [[top.logprob for top in each.top_logprobs] for each in entries], wanted, atol=0.02
        )
    legacy = shared.text(ids, max_tokens=3, logprobs=0).choices[0].logprobs
    np.testing.assert_allclose(legacy.token_logprobs, wanted[:, 0], atol=0.02)
    assert ("".join(legacy.tokens), legacy.text_offset) == (talker.text(CHAT_TEXT, 3), [0, 1, 2])


def test_a_schema_is_enforced_and_a_bias_applied(model, shared):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["ebb", "flow"]}}}
    choice = shared.chat(response_format=form, max_tokens=40).choices[0]
    assert json.loads(choice.message.content) in ("ebb", "flow") and choice.finish_reason == "stop"
    (token,) = model.tokenizer.encode("7")
    assert shared.text(logit_bias={str(token): 100}).choices[0].text == "7" * 8


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"n": 20}, "n"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"logprobs": 0}, "logprobs"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"five": 10}}, "logit_bias"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_k": 1.5}, "top_k"),
        ({"repeat_last_n": 64}, "repeat_last_n"),
        ({"stop": [5]}, "stop[0]"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "5"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(shared, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        shared.chat(extra_body=body)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert f"`{param}`" in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "has 0 tokens"),
        ([999], "not among"),
        ([1, 2.5], "a string, or a list of token ids"),
        (["one", "two"], "several prompts"),
        ([7] * CONTEXT, f"{CONTEXT} tokens, which leaves no room"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_cannot_run_is_refused(shared, prompt, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        shared.text(prompt, stream=stream)


def test_more_messages_than_tokens_are_refused_unread(shared):
    with pytest.raises(openai.BadRequestError, match="leaves no room"):
        shared.chat([{}] * (CONTEXT + 1))


def test_a_bad_body_is_refused(shared):
    def refusal(content, **options):
        response = shared.http.post("/v1/completions", content=content, **options)
        return response.status_code, response.json()["error"]["code"]

    for body in (b"", b"{", b"[]", b"\xff", rb'{"prompt": "\ud800"}', b'{"prompt": "a", "top_p": NaN}'):
        assert refusal(body) == (400, "invalid_value")
    large = json.dumps({"prompt": "a" * 2**20}).encode()
    assert refusal(large) == refusal(iter([large[:1000], large[1000:]])) == (413, "body_too_large")
    assert refusal(b'{"prompt": "a"}', headers={"Content-Type": "text/plain"})[0] == 415


def test_all_but_health_needs_the_key(shared):
    assert [each.id for each in shared.client.models.list()] == [shared.client.models.retrieve("org/tiny").id]
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        shared.client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings"):
        shared.client.embeddings.create(model="any", input="a")
    with pytest.raises(openai.AuthenticationError):
        shared.client.with_options(api_key=KEY[:-1]).chat.completions.create(model="any", messages=CHAT)
    for header in (b"", KEY.encode(), "Bearer é".encode()):
        paths = ("/v1/models", "/metrics", "/health")
        statuses = [shared.http.get(path, headers={"Authorization": header}).status_code for path in paths]
        assert statuses == [401, 401, 200]


def test_without_a_key_only_loopback_names_and_the_own_origin_are_answered(model, shared):
    def status(server, **headers):
        return server.http.get("/v1/models", headers=headers).status_code

    with serving(model, api_keys=(), hosts=["Proxy.test"], origins=["https://chat.test:443/"]) as served:
        for host in ("localhost:1", "127.0.0.1", "[::1]:8000", "a.localhost", "proxy.test:8443"):
            assert status(served, Host=host) == status(served, Host=host, Origin=f"http://{host}") == 200
        for host in ("site.test", "localhost.site.test", "127.0.0.1.site.test", "a@localhost", "0.0.0.0"):
            assert status(served, Host=host) == status(served, Host=host, Origin=f"http://{host}") == 403
        for origin in ("http://site.test", "null", "http://127.0.0.1:1", "http://chat.test"):
            assert status(served, Origin=origin) == 403
        with pytest.raises(openai.PermissionDeniedError, match=r"--allow-host.*--allow-origin"):
            served.chat(extra_headers={"Host": "site.test"})
        page = {"Origin": "https://chat.test"}
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type"}
        for reply in (
            served.http.options("/v1/completions", headers=page | asking),
            served.http.post("/v1/completions", headers=page, json={"prompt": "a", "max_tokens": 1}),
        ):
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, page["Origin"])
    assert status(shared, Host="site.test", Origin="http://other.test") == 200


def test_what_a_request_leaves_out_is_as_the_file_suggests(model, monkeypatch):
    suggested = {"top_k": 1, "repetition_penalty": 1.5}
    monkeypatch.setattr(model, "tokenizer", replace(model.tokenizer, sampling=suggested))
    with serving(model) as served:
        plain, unpenalised, wide = (
            served.text(temperature=None, seed=1, extra_body=body).choices[0].text
            for body in ({}, {"repeat_penalty": 1.0}, {"top_k": -1})
        )
    assert wide != plain == model.expected(QUESTION, repetition_penalty=1.5)
    assert unpenalised == model.expected(QUESTION)


def test_reasoning_that_the_prompt_opens_comes_back_apart_and_returns_to_the_template(model, monkeypatch):
    template = "{% for turn in messages %}{{ turn.thinking }}/{{ turn.content }}{% endfor %}<think>"
    monkeypatch.setattr(model, "tokenizer", replace(model.tokenizer, chat_templates={"default": template}))
    wanted = model.expected(f"/{QUESTION}<think>")
    with serving(model) as served:
        message = served.chat().choices[0].message
        assert (message.reasoning_content, message.content) == (wanted, "")
        deltas = [chunk.choices[0].delta.to_dict() for chunk in served.chat(stream=True)]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == wanted
        assert not any(delta.get("content") for delta in deltas)
        relayed = {"role": "assistant", "content": None, "reasoning": wanted, "provider_specific_fields": {}}
        for earlier in (message, relayed):
            answer = served.chat([*CHAT, earlier, *CHAT]).choices[0].message
            assert answer.reasoning_content == model.expected(f"/{QUESTION}{wanted}//{QUESTION}<think>")


def test_the_metrics_count_tokens_and_the_hits_of_decoding(served):
    for _ in range(2):
        served.text(list(range(40, 60)))
    names = ("prompt_tokens", "cached_tokens", "completion_tokens", "expert_hits", "expert_misses")
    *tokens, hits, misses = (served.metric(f"{name}_total") for name in names)
    assert (tokens, hits + misses, served.count("finished")) == ([40, 19, 16], 2 * 7 * LAYERS * TOP_K, 2)
    assert 0 < served.metric("expert_hit_rate") == hits / (hits + misses) < 1


def test_each_apis_usage_and_the_metrics_count_drafts(model, monkeypatch):
    monkeypatch.setattr(model, "draft", "lookup")
    right = model.tokenizer.encode(model.expected(CHAT_TEXT))
    monkeypatch.setattr(Drafter, "may_draft", lambda *_: True)
    monkeypatch.setattr(
        Drafter, "choose", lambda _, answers, left: ([[*right[-left[0] :][:1], 0][: left[0] - 1]], 0)
    )
    with serving(model) as served:
        body = {"model": "any", "temperature": 0}
        usages = [
            served.chat().usage.to_dict(),
            served.http.post("/v1/messages", json=body | {"messages": CHAT, "max_tokens": 8}).json()["usage"],
            served.client.responses.create(input=QUESTION, max_output_tokens=8, **body).usage.to_dict(),
        ]
        served.wait_until_idle()
        assert [(each["drafted_tokens"], each["accepted_tokens"]) for each in usages] == [(7, 4)] * 3
        assert [served.metric(f"{name}_tokens_total") for name in ("drafted", "accepted")] == [21, 12]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("at", [2, 6], ids=["in the prompt", "decoding"])
def test_work_stops_when_the_client_leaves(model, served, at, stream):
    with model.held(at) as gate:
        with served.asking(prompt=list(range(40, 40 + 4 * CHUNK)), max_tokens=50, stream=stream):
            until(lambda: gate.passes == at)
        until(lambda: served.count("abandoned"))
        gate.release.set()
        served.wait_until_idle()
        assert gate.passes == at
    assert served.text().choices[0].text == model.expected(QUESTION)


def test_the_queue_has_a_limit_and_a_client_that_leaves_frees_its_place(model):
    one = {"prompt": QUESTION, "max_tokens": 1}
    with serving(model, queue=1, parallel=1) as served, model.held(1) as gate, served.asking(**one) as first:
        until(lambda: gate.passes)
        with served.asking(**one):
            until(lambda: served.metric("requests_waiting"))
            with pytest.raises(openai.RateLimitError) as refusal:
                served.text()
            assert refusal.value.response.headers["retry-after"] == "1"
        until(lambda: not served.metric("requests_waiting"))
        with served.asking(**one) as last:
            until(lambda: served.metric("requests_waiting"))
            gate.release.set()
            assert (first.getresponse().status, last.getresponse().status, gate.passes) == (200, 200, 3)


def test_requests_share_steps_and_the_queue_counts_those_beyond(model, monkeypatch):
    monkeypatch.setattr(model.lm, "_step", model.lm._step)
    steps, prompts = logged_steps(model.lm), [[40, 41, token] for token in range(50, 54)]
    with serving(model, queue=1) as served, model.held(1) as gate, ExitStack() as stack:
        asking = [stack.enter_context(served.asking(prompt=each, max_tokens=40)) for each in prompts]
        until(
            lambda: gate.passes and served.metric("requests_waiting") + served.metric("requests_running") == 4
        )
        with pytest.raises(openai.RateLimitError):
            served.text()
        gate.release.set()
        texts = [json.load(each.getresponse())["choices"][0]["text"] for each in asking]
        assert max(len(rows) for _, rows in steps) == 3
        assert served.metric("completion_tokens_total") == 160
        assert served.metric("kept_tokens", place="card") == 4 * 64
        assert texts == [served.text(each, max_tokens=40).choices[0].text for each in prompts]


def test_one_keys_prefixes_never_serve_anothers(served):
    def cached(key):
        reply = served.text(extra_headers={"Authorization": f"Bearer {key}"})
        return reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens == 1

    assert [cached(key) for key in (KEY, KEY, "other-key", "other-key", KEY)] == [
        False,
        True,
        False,
        True,
        True,
    ]


def test_a_request_that_does_not_fit_alone_says_so_and_the_server_stays_healthy(model, served):
    def full():
        raise CacheFullError("The card is full.")

    with (
        model.before_each_pass(full),
        pytest.raises(openai.InternalServerError, match="even alone") as refusal,
    ):
        served.text()
    assert (refusal.value.status_code, refusal.value.code) == (503, "out_of_memory")
    assert served.http.get("/health").status_code == 200
    assert served.text().choices[0].text == model.expected(QUESTION)


def test_a_client_that_stops_reading_holds_no_place_once_its_answer_is_made(model):
    body = json.dumps({"prompt": QUESTION, "temperature": 0, "stream": True}).encode()
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    scope["headers"] = [(name.lower().encode(), value.encode()) for name, value in HEADERS.items()]

    async def beside_a_stalled_client(served):
        inbox, answered = asyncio.Queue(), asyncio.Event()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def full_socket(_message):
            answered.set()
            await asyncio.Future()

        stalled = asyncio.create_task(served.server.config.app(scope, inbox.get, full_socket))
        await asyncio.wait_for(answered.wait(), PATIENCE)
        served.wait_until_idle()
        assert served.text().choices[0].text == model.expected(QUESTION)
        assert not stalled.done()

    with serving(model, queue=0, parallel=1) as served:
        asyncio.run(beside_a_stalled_client(served))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("at", [2, 5], ids=["in the prompt", "decoding"])
def test_a_fault_ends_only_its_request(model, served, at, stream, caplog):
    passes = iter(range(1, 1000))

    def fail_once(*_):
        if next(passes) == at:
            raise RuntimeError("out of memory")

    with model.before_each_pass(fail_once), pytest.raises(openai.APIError, match="out of memory"):
        list(served.chat(stream=stream))
    assert "out of memory" in caplog.text
    assert served.chat().choices[0].message.content == model.expected(CHAT_TEXT)
    assert (served.count("failed"), served.http.get("/health").status_code) == (1, 200)


def test_health_fails_while_the_model_does_not_run(model, served):
    with model.before_each_pass(lambda: 1 / 0), pytest.raises(openai.InternalServerError):
        served.text()
    assert served.http.get("/health").status_code == 503
    served.text()
    assert served.http.get("/health").json() == {"status": "ok"}


def test_stopping_tells_the_clients_without_finishing_their_answers(model, served):
    with model.held(1) as gate, served.asking(prompt="a") as running, served.asking(prompt="b") as waiting:
        # Both may have been taken before the first step.
        until(
            lambda: gate.passes and served.metric("requests_waiting") + served.metric("requests_running") == 2
        )
        served.server.should_exit = True
        assert (running.getresponse().status, waiting.getresponse().status) == (503, 503)


def test_200_requests_from_8_clients_some_leaving(model):
    assert_200_requests(model, lambda: ())


def test_a_card_answers_from_the_workers_thread(talker, card):
    model = Model(talker, card)
    with model.lm, serving(model) as served:
        assert [served.chat().choices[0].message.content for _ in range(2)] == [model.expected(CHAT_TEXT)] * 2


@pytest.mark.gpu
@pytest.mark.alone
def test_200_requests_on_a_card(talker):
    model = Model(talker, "cuda")
    with model.lm:
        (runner,) = model.lm.experts.session.backend.runners.values()
        assert_200_requests(model, lambda: [-runner.stream.context.free_bytes()])


def assert_200_requests(model, card_bytes):
    """Prompts share prefixes of every length, and each answer is that of a cache that has seen no other.

    On a card, reuse may change a close choice. So there each answer is that of the prompt's first turn.
    """
    ids, choose = model.tokenizer.encode(TEXT)[:100], random.Random(0)
    prompts = [[*ids[: choose.randrange(5, 90)], *choose.sample(range(3, VOCABULARY), 3)] for _ in range(20)]

    def answer_alone(prompt):
        with model.generator() as generator:
            return "".join(piece.text for piece in generator.generate(prompt, 6))

    alone = list(map(answer_alone, prompts))
    assert len(set(alone)) == len(prompts)

    def ask(number):
        which = random.Random(number).randrange(len(prompts))
        prompt = prompts[which]
        if number % 10 == 3:
            with served.text(prompt, max_tokens=CONTEXT, stream=True) as stream:
                next(stream)
        elif number % 10 == 7:
            with served.asking(prompt=prompt, max_tokens=CONTEXT):
                time.sleep(number / 2000)
        elif number % 2:
            chunks = served.text(prompt, max_tokens=6, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == alone[which]
        else:
            assert served.text(prompt, max_tokens=6).choices[0].text == alone[which]

    def memory(asked):
        until(lambda: served.count("finished") + served.count("abandoned") == len(first) + asked)
        served.wait_until_idle()
        gc.collect()
        assert Job not in map(type, gc.get_objects())
        return psutil.Process().memory_info().rss, *card_bytes()

    with serving(model) as served, ThreadPoolExecutor(8) as clients:
        on_card = model.lm.experts.backend == "cuda"
        first = [served.text(prompt, max_tokens=6).choices[0].text for prompt in prompts * on_card]
        alone = first or alone
        list(clients.map(ask, range(48)))
        before = memory(48)
        list(clients.map(ask, range(48, 200)))
        after = memory(200)
        resident_bytes, *others = (late - early for early, late in zip(before, after, strict=True))
        assert resident_bytes < 8 * 2**20 and max(others, default=0) <= 0, (before, after)
        assert served.count("abandoned") > 0 and served.metric("cached_tokens_total") > 0
        assert 0 < served.metric("expert_hit_rate") < 1
