"""Real chat templates, from llama.cpp's source, with tools and reasoning."""

import json
from dataclasses import replace

import pytest

from strata_compile.engine.chat import encode_chat
from strata_compile.formats.errors import InputError
from support.llama_cpp import prepared
from support.tool_calls import calls_in, streamed, tokenizer_for

pytestmark = pytest.mark.real_model

TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "Qwen JSON",
    "Qwen-Qwen3-0.6B": "Qwen JSON",
    "Qwen-QwQ-32B": "Qwen JSON",
    "ibm-granite-granite-4.0": "Qwen JSON",
    "ibm-granite-granite-4.1": "Qwen JSON",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite",
    "Qwen3-Coder": "Qwen XML",
    "Qwen3.5-4B": "Qwen XML",
    "StepFun3.5-Flash": "Qwen XML",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen XML",
    "openai-gpt-oss-120b": "Harmony",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral list",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM",
    "poolside-Laguna-S-2.1": "GLM",
    "poolside-Laguna-XS-2.1": "GLM",
    "poolside-Laguna-XS.2": "GLM",
    "deepseek-ai-DeepSeek-V3.2": "DSML V3.2",
    "deepseek-ai-DeepSeek-V4": "DSML V4",
    "deepseek-ai-DeepSeek-V4-Flash-0731": "DSML V4",
    "Kimi-K2-Instruct": "Kimi K2",
    "Kimi-K2-Thinking": "Kimi K2",
    "moonshotai-Kimi-K2": "Kimi K2",
    "MiniMax-M2": "MiniMax",
    "google-gemma-4-31B-it": "Gemma",
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "times": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "modes": {"type": "array", "items": {"$ref": "#/$defs/mode"}},
        "label": {"type": ["string", "null"]},
    },
    "$defs": {"mode": {"enum": ["loud", "soft"]}},
}
TOOLS = [{"type": "function", "function": {"name": "echo", "parameters": PARAMETERS}}, {"name": "wait"}]
CALLS = [{"name": "echo", "arguments": {"text": text, "times": 2}} for text in ('  a "b"\n', "17")]
CHAT = [
    {"role": "system", "content": "RULES"},
    {"role": "user", "content": "QUESTION"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "THOUGHT",
        "tool_calls": [
            {
                "id": f"call_{at}",
                "type": "function",
                "function": call | {"arguments": json.dumps(call["arguments"])},
            }
            for at, call in enumerate(CALLS)
        ],
    },
    {"role": "tool", "tool_call_id": "call_0", "content": "FIRST"},
    {"role": "tool", "tool_call_id": "call_1", "content": "SECOND"},
]


def with_template(name, syntax):
    source = (prepared() / "llama.cpp" / "models" / "templates" / f"{name}.jinja").read_text("utf-8")
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return replace(tokenizer_for(syntax), chat_templates={"default": source}, named_tokens=named)


@pytest.mark.parametrize(("name", "syntax"), TEMPLATES.items())
def test_the_calls_that_a_template_writes_are_read_back(name, syntax):
    tokenizer = with_template(name, syntax)
    prompt = encode_chat(tokenizer, CHAT, 2**16, tools=TOOLS, template_kwargs={"enable_thinking": True})
    text = tokenizer.decode(prompt.ids)
    assert prompt.calling.syntax.name == syntax
    assert all(word in text for word in ("RULES", "QUESTION", "FIRST", "SECOND"))
    if "reasoning_content" in tokenizer.chat_template or syntax == "Harmony":
        assert "THOUGHT" in text
    history = text.partition("QUESTION")[2].rpartition("SECOND")[0]
    assert calls_in(streamed(tokenizer, prompt.calling, tokenizer.encode(history), "answer")[2]) == CALLS


def test_a_template_that_does_not_show_tools_says_so():
    tokenizer = with_template("deepseek-ai-DeepSeek-V3.1", "DeepSeek V3.1")
    with pytest.raises(InputError, match="no place for tools"):
        encode_chat(tokenizer, CHAT, 2**16, tools=TOOLS)
    assert "SECOND" in tokenizer.decode(encode_chat(tokenizer, CHAT, 2**16).ids)


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.2"]
)
@pytest.mark.parametrize("setting", [{"reasoning_effort": "none"}, {"enable_thinking": False}])
def test_reasoning_can_be_turned_off(name, setting):
    prompt = encode_chat(with_template(name, TEMPLATES[name]), CHAT[:2], 2**16, template_kwargs=setting)
    assert prompt.phase == "closed"


def test_gpt_oss_keeps_both_the_reasoning_and_the_words_before_a_call():
    tokenizer, chat = with_template("openai-gpt-oss-120b", "Harmony"), list(CHAT)
    chat[2] = chat[2] | {"content": "PREAMBLE"}
    prompt = encode_chat(tokenizer, chat, 2**16, tools=TOOLS, template_kwargs={"reasoning_effort": "low"})
    assert all(words in tokenizer.decode(prompt.ids) for words in ("THOUGHT", "PREAMBLE", "Reasoning: low"))
