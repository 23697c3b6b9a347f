"""The parser against the package canitoolcall: real outputs of each family, and what they mean."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from strata_compile.engine.tools.calls import Calling
from strata_compile.engine.tools.parser import CallParser
from support.tool_calls import BY_NAME, THINK, calls_in, streamed, tokenizer_for

SYNTAX_OF_MODEL = {  # the first that matches
    "gpt-oss": "Harmony",
    "gemma-4": "Gemma",
    "GLM": "GLM",
    "Kimi-K2": "Kimi K2",
    "DeepSeek-V3-": "DeepSeek V3",
    "DeepSeek-V3.1": "DeepSeek V3.1",
    "DeepSeek-V3.2": "DSML V3.2",
    "DeepSeek-V4-": "DSML V4",
    "DeepSeek-V4.1": "DSML V4.1",
    "Mistral-7B": "Mistral list",
    "mistralai": "Mistral",
    r"Qwen3-\d": "Qwen JSON",
    "Qwen3": "Qwen XML",
}
# These want words of the model dropped, and we lose none. Their calls are read as they want.
DISPUTED = {
    "kimi/k2i-vllm-noise-between-markers": {
        "content": "Reasoning. <|tool_calls_section_begin|> spurious noise"
    },
    "gpt-oss/llamacpp-builtin-python-recipient": {
        "reasoning_content": 'I will execute python to say helloprint("hello")'
    },
}


def fixtures_of(name):
    folder = Path(find_spec("canitoolcall").origin).parent / "_data" / "fixtures"
    for path in sorted(folder.glob("*/*.jsonl")):
        for fixture in map(json.loads, path.read_bytes().splitlines()):
            found = (
                ours for model, ours in SYNTAX_OF_MODEL.items() if re.search(model, fixture["models"][0])
            )
            if next(found, None) == name:
                yield fixture


def phase_of(fixture):
    prompt = fixture.get("generation_prompt")
    if prompt is None:
        return "opened" if re.search(r"GLM-(4\.7|5)|K2\.6", fixture["models"][0]) else "start"
    return "opened" if prompt.rstrip().endswith("<think>") else "start"


def ids_of(tokenizer, fixture):
    """Nearly a token for each byte. gpt-oss quotes a marker in ordinary tokens."""
    text = fixture["raw_output"]
    if not fixture["id"].startswith("gpt-oss/harmony-marker-in"):
        return tokenizer.encode(text)
    parts = re.split(r"(?<=<\|message\|>)(\{.*|.*?(?=<\|end\|>))", text)
    return [
        t
        for at, part in enumerate(parts)
        for t in (tokenizer.encode_plain if at % 2 else tokenizer.encode)(part)
    ]


def faults_in(name, fixture):
    tokenizer = tokenizer_for(
        name, THINK if name == "Mistral" and "<think>" in fixture["raw_output"] else None
    )
    tools = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in fixture["tools"]}
    calling, cut_off = Calling(BY_NAME[name], tools), "truncated" in fixture["tags"]
    reasoning, text, parts = streamed(
        tokenizer, calling, ids_of(tokenizer, fixture), phase_of(fixture), cut_off
    )
    wanted = fixture.get("expected", {"tool_calls": []}) | DISPUTED.get(fixture["id"], {})
    if calls_in(parts) != [{"name": c["name"], "arguments": c["arguments"]} for c in wanted["tool_calls"]]:
        yield calls_in(parts), wanted
    if "content" in wanted:
        said = (wanted["content"] or "").strip()
        if cut_off and wanted["tool_calls"]:  # the call that was cut off comes back as text
            if not (text.strip().startswith(said) and fixture["raw_output"].endswith(text[len(said) :])):
                yield text, wanted
        elif text.strip() != said:
            yield text, wanted
        if reasoning.strip() != (wanted.get("reasoning_content") or "").strip():
            yield reasoning, wanted
    whole, by_character = CallParser(calling, ()), CallParser(calling, ())
    at_once = whole.add(fixture["raw_output"], "", True, not cut_off)
    pieces = [by_character.add(character, "", False, False) for character in fixture["raw_output"]]
    texts, lists = zip(*pieces, by_character.add("", "", True, not cut_off), strict=True)
    if (at_once[0], calls_in(at_once[1])) != ("".join(texts), calls_in(sum(lists, ()))):
        yield at_once, texts


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Qwen JSON", 50),
        ("Qwen XML", 54),
        ("Harmony", 51),
        ("Mistral", 37),
        ("Mistral list", 10),
        ("GLM", 51),
        ("DeepSeek V3", 17),
        ("DeepSeek V3.1", 12),
        ("DSML V3.2", 17),
        ("DSML V4", 18),
        ("DSML V4.1", 21),
        ("Kimi K2", 26),
        ("Gemma", 48),
    ],
)
def test_each_fixture_is_read_right_whole_and_in_pieces(name, count):
    fixtures = list(fixtures_of(name))
    assert len(fixtures) == count
    assert {each["id"]: faults for each in fixtures if (faults := list(faults_in(name, each)))} == {}
