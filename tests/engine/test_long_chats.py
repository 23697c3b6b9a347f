"""How many tokens the turns of a chat compute, through chat templates."""

import operator
import random
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import takewhile

import pytest
from gguf import TokenType

from strata_compile.engine import scheduler as scheduling
from strata_compile.engine.chat import encode_chat
from strata_compile.engine.cuts import message_closers, snapshot_cuts
from strata_compile.engine.opening import open_model
from support.answers import Talker
from support.family_models import CHAT_TEMPLATE, FLASH_NEXT, tokenizer_keys
from support.llama_cpp import prepared
from support.scheduling import answer, logged_steps, scheduler_of

CONTEXT, ANSWER, SPARE = 2560, 24, 16
MARKERS = ["<think>", "</think>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    # These two write a history as Qwen3.5's and gpt-oss's do, without the reasoning that was generated.
    "thinking": CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"),
    "channels": (
        "{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
    ),
}
CASES = [
    ("qwen3moe", "plain"),
    ("gpt-oss", "plain"),
    ("qwen3next", "plain"),
    pytest.param("gpt-oss", "channels", marks=pytest.mark.exhaustive),
    pytest.param("qwen35moe", "thinking", marks=pytest.mark.exhaustive),
    pytest.param(FLASH_NEXT, "thinking", marks=pytest.mark.exhaustive),
    pytest.param("qwen3moe", "Qwen-Qwen3-0.6B", marks=pytest.mark.real_model),
    pytest.param("gpt-oss", "openai-gpt-oss-120b", marks=pytest.mark.real_model),
    pytest.param("qwen3next", "Qwen3-Coder", marks=pytest.mark.real_model),
    pytest.param("qwen35moe", "Qwen3.5-4B", marks=pytest.mark.real_model),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    keys, opened = tokenizer_keys(), []
    # In place of bytes that no test has. Nothing merges, so an answer comes back in the tokens that it had.
    keys["tokenizer.ggml.tokens"][240 : 240 + len(MARKERS)] = MARKERS
    keys["tokenizer.ggml.token_type"][240 : 240 + len(MARKERS)] = [int(TokenType.CONTROL)] * len(MARKERS)
    keys["tokenizer.ggml.merges"] = keys["tokenizer.ggml.merges"][2:3]

    @cache
    def model(architecture):
        talker = Talker(tmp_path_factory.mktemp("chats"), architecture, keys=keys)
        opened.append(lm := open_model(talker.artifact(context=CONTEXT), backend="cpu"))
        return lm, talker.tokenizer, logged_steps(lm)

    yield model
    for lm in opened:
        lm.close()


@pytest.fixture
def client(models, architecture, template):
    lm, tokenizer, steps = models(architecture)
    if not (source := TEMPLATES.get(template)):
        source = (prepared() / "llama.cpp" / "models" / "templates" / f"{template}.jinja").read_text("utf-8")
    tokenizer = replace(tokenizer, chat_templates={"default": source})
    with closing(scheduler_of(lm, message_closers(tokenizer))) as scheduler:
        yield Client(scheduler, tokenizer, steps)
    assert lm.held_blocks == 0


def shared(one, other):
    return len(list(takewhile(bool, map(operator.eq, one, other))))


class Client:
    def __init__(self, scheduler, tokenizer, steps):
        self.scheduler, self.tokenizer, self.steps = scheduler, tokenizer, steps
        self.seen, self.random = [], random.Random(0)

    def words(self, count=20):
        return "".join(self.random.choices("ABCDEFGH", k=count))

    def ask(self, chat):
        """Adds the answer to the chat. It gives how many tokens were computed, and how many were new."""
        prompt = encode_chat(self.tokenizer, chat, CONTEXT).ids
        self.steps.clear()
        request, tokens = answer(self.scheduler, prompt, ANSWER)
        computed = sum(sum(rows) for _, rows in self.steps) - (ANSWER - 1)
        assert computed == len(prompt) - request.reused_tokens
        new = len(prompt) - max((shared(prompt, each) for each in self.seen), default=0)
        self.seen.append(prompt + tokens)
        chat.append({"role": "assistant", "content": self.tokenizer.decode(tokens)})
        return computed, new

    def turn(self, chat):
        chat.append({"role": "user", "content": self.words()})
        return self.ask(chat)

    def require_as_fresh(self):
        *prompt, last = self.seen[-1][:-ANSWER]
        request, tokens = answer(self.scheduler, [*prompt, last], ANSWER, owner=self.words())
        assert (tokens, request.reused_tokens) == (self.seen[-1][-ANSWER:], 0)


@pytest.mark.parametrize(("architecture", "template"), CASES)
@pytest.mark.parametrize(("chats", "turns"), [(1, 20), (3, 4)], ids=["growing", "taking turns"])
def test_a_turn_computes_little_more_than_its_new_tokens(client, template, chats, turns):
    histories = [[] for _ in range(chats)]
    for turn in range(turns):
        for chat in histories:
            computed, new = client.turn(chat)
            assert computed <= new + SPARE
            assert not turn or template != "plain" or computed == 42  # the question, and what frames it
    client.require_as_fresh()


@pytest.mark.parametrize(("architecture", "template"), CASES)
def test_a_history_that_arrives_at_once_is_regenerated_and_edited_from_just_before_the_change(client):
    chat = [{"role": role, "content": client.words(40)} for role in ["user", "assistant"] * 4]
    client.turn(chat)
    assert client.ask(chat[:-1])[0] <= SPARE
    assert client.seen[-1] == client.seen[-2]
    computed, new = client.turn(chat[:-2])
    assert computed <= new + SPARE
    client.require_as_fresh()


@pytest.mark.parametrize(("architecture", "template"), [("qwen3next", "plain")])
def test_an_answer_that_comes_back_changed_resumes_from_the_snapshot_before(client, monkeypatch):
    monkeypatch.setattr(scheduling, "_ANSWER_SPACING", 16)
    client.turn(chat := [])
    chat[-1]["content"] = chat[-1]["content"][:-3]
    computed, new = client.turn(chat)
    assert new < computed <= new + 16
    client.require_as_fresh()


def test_cuts_fall_at_the_last_messages_and_at_intervals():
    def cuts(ends, length, start=0):
        return snapshot_cuts([at in ends for at in range(1, length + 1)], start, length, {True}, 1000)

    assert cuts([], 2500) == [1000, 2000, 2500]
    assert cuts([300, 900, 1290, 1400, 2000, 2800, 2850, 2900], 2905) == [300, 1290, 2290, 2800, 2850, 2900]
    assert cuts([20, 40, 60, 80, 100], 104) == [60, 80, 100]
    assert cuts([50, 101, 300], 330, start=100) == [300, 330]
    assert cuts([50], 54, start=50) == []
