from dataclasses import replace
from datetime import date

import pytest

from strata_compile.engine import template as templates
from strata_compile.engine.chat import encode_prompt, render_chat
from strata_compile.formats.errors import InputError
from support.vocabularies import byte_level_keys, tokenizer_of

CHAT = [{"role": "user", "content": "é <b>", "name": None}]


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_of(byte_level_keys() | {"tokenizer.ggml.add_bos_token": True})


def rendered(tokenizer, template, **variables):
    return render_chat(replace(tokenizer, chat_templates={"default": template}), CHAT, **variables)


def test_the_chat_template_is_the_default_and_decides_on_bos(tokenizer):
    chat = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(encode_prompt(tokenizer, "U", 999, system="S").ids) == chat
    assert tokenizer.decode(encode_prompt(tokenizer, "U", 999, raw=True).ids) == "<|endoftext|>U"


def test_without_a_template_a_prompt_is_raw(tokenizer):
    bare = replace(tokenizer, chat_templates={})
    assert bare.decode(encode_prompt(bare, "U", 999).ids) == "<|endoftext|>U"
    with pytest.raises(InputError, match="system message needs the chat template"):
        encode_prompt(bare, "U", 999, system="S")


def test_named_templates():
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "{{ tools }}"}
    tokenizer = tokenizer_of(byte_level_keys() | named)
    assert render_chat(tokenizer, CHAT, tools=[1]) == "[1]"
    assert render_chat(tokenizer, CHAT).startswith("<|im_start|>user")
    with pytest.raises(InputError, match="no default chat template, only tool_use"):
        encode_prompt(tokenizer_of(byte_level_keys() | named | {"tokenizer.chat_template": None}), "U", 999)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a{% generation %}{{ eos_token }}{% endgeneration %}", "a<|im_end|>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é <b>"}'),
        ("{{ dict(b=1, a=2) | tojson(sort_keys=true, separators=(',', ':')) }}", '{"a":2,"b":1}'),
        ("{{ ('{\"a\": 3}' | from_json).a }}", "3"),
        ("{% set n = namespace(i=1) %}{% for _ in 'ab' %}{% set n.i = n.i + 1 %}{% endfor %}{{ n.i }}", "3"),
        ("{{ tools }} {{ documents }} {{ add_generation_prompt }}", "None None True"),
    ],
)
def test_templates_have_what_transformers_gives_them(tokenizer, template, text):
    assert rendered(tokenizer, template) == text


def test_a_template_can_tell_the_date(tokenizer):
    before = date.today()
    assert rendered(tokenizer, "{{ strftime_now('%Y-%m-%d') }}") in (str(before), str(date.today()))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for turn in messages %}\n{{ turn", "is damaged in line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses this prompt: Roles must alternate"),
        ("{{ 1 + messages }}", "refuses this prompt: unsupported operand"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ tools.append(1) }}", "unsafe"),
        ("{{ dict.clear(tools[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", "cannot hold '__html__'"),
    ],
)
def test_a_template_fails_with_its_cause_and_stays_in_the_sandbox(tokenizer, template, message):
    with pytest.raises(InputError, match=message):
        rendered(tokenizer, template, tools=(tools := [{"a": 1}]))
    assert tools == [{"a": 1}]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, "does not finish"),
        ("{% for _ in range(99999) %}{{ 'a' * 1000 }}{% endfor %}", "far more text"),
        ("{{ ('a' * (messages | length) * 10**9) | length }}", "too much memory"),
    ],
)
def test_a_runaway_template_fails_alone(tokenizer, monkeypatch, template, cause):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=cause):
        if cause == "does not finish":
            patch.setattr("strata_compile.engine.template._SECONDS", 0.3)
        rendered(tokenizer, template)
    assert rendered(tokenizer, "{{ 1 + 1 }}") == "2"


def test_a_process_that_was_started_early_renders_the_prompt(tokenizer):
    templates._close_idle()
    templates.start_renderer()
    templates.start_renderer()
    (early,) = templates._idle
    assert rendered(tokenizer, "{{ 1 + 1 }}") == "2" and templates._idle == [early]
