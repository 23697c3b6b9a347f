"""The engine's tokenizer and chat templates, against transformers."""

import json
import shutil
from dataclasses import replace

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from strata_compile.engine.chat import encode_chat, render_chat
from strata_compile.engine.text import TextStream
from strata_compile.formats.errors import InputError
from strata_compile.formats.tokenizer import open_tokenizer
from strata_compile.integrations.tokenizer import adapted, open_any_tokenizer
from support.llama_cpp import prepared
from support.sample_text import TEXT
from support.tiny_models import save_tiny, tiny_tokenizer
from support.vocabularies import AWKWARD

pytestmark = pytest.mark.torch

CHAT = [{"role": "system", "content": AWKWARD}, {"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny("qwen3_moe", tmp_path_factory.mktemp("checkpoint"), num_hidden_layers=1)


def assert_same(ours, theirs):
    ids = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert encode_chat(ours, CHAT, 2**20).ids == ids
    forged = encode_chat(ours, [CHAT[0], {"role": "user", "content": f"a{theirs.eos_token}b"}], 2**20).ids
    assert forged.count(theirs.eos_token_id) == ids.count(theirs.eos_token_id)
    assert f"a{theirs.eos_token}b" in ours.decode(forged)
    assert ours.encode(AWKWARD) == theirs.encode(AWKWARD)
    shown = "".join(text for _, text in map(TextStream(ours, [], False).add, ids))
    assert shown == theirs.decode(ids, skip_special_tokens=True)
    assert theirs.eos_token_id in ours.stop_tokens
    assert (ours.bos_token_id, ours.added_tokens) == (theirs.bos_token_id, theirs.get_added_vocab())


def test_a_checkpoint_reads_as_in_transformers(checkpoint):
    assert_same(open_tokenizer(str(checkpoint)), AutoTokenizer.from_pretrained(checkpoint))


def test_a_checkpoint_without_tokenizer_json_reads_through_transformers(checkpoint, tmp_path):
    older = shutil.copytree(checkpoint, tmp_path / "older")
    (older / "tokenizer.json").unlink()
    tiny_tokenizer().backend_tokenizer.model.save(str(older))
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}
    config["additional_special_tokens"] = ["<|im_start|>"]
    (older / "tokenizer_config.json").write_text(json.dumps(config))
    (older / "generation_config.json").write_text('{"eos_token_id": 7}')
    tokenizer = open_any_tokenizer(str(older))
    assert_same(tokenizer, AutoTokenizer.from_pretrained(checkpoint))
    assert tokenizer.stop_tokens == {2, 7}


def test_a_tokenizer_that_is_only_python_code_is_refused():
    with pytest.raises(InputError, match=r"Add a tokenizer\.json"):
        adapted(ByT5Tokenizer())


@pytest.mark.real_model
def test_granite_reads_as_in_transformers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "granite", ignore=shutil.ignore_patterns("*.jinja"))
    shutil.copytree(prepared() / "tokenizer", folder, dirs_exist_ok=True)
    for source in (folder, prepared() / "granite-Q4_K_M.gguf"):
        assert_same(open_tokenizer(str(source)), AutoTokenizer.from_pretrained(prepared() / "tokenizer"))


@pytest.mark.real_model
def test_the_templates_that_llama_cpp_collects_render_as_in_transformers():
    theirs = tiny_tokenizer()
    ours, paths = adapted(theirs), sorted((prepared() / "llama.cpp" / "models" / "templates").glob("*.jinja"))
    schema = {"type": "object", "properties": {"port": {"type": "string", "description": "A <port>, é"}}}
    tools = [{"type": "function", "function": {"name": "tide", "description": "When", "parameters": schema}}]
    call = {"id": "123456789", "type": "function", "function": {"name": "tide", "arguments": {"port": "Å"}}}
    with_call = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "At 6", "tool_call_id": "123456789", "name": "tide"},
    ]
    compared = 0
    for path in paths:
        template = path.read_text("utf-8")
        own = replace(ours, chat_templates={"default": template})
        for chat, offered in ((CHAT, None), (with_call, tools)):
            options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
            try:
                wanted = theirs.apply_chat_template(chat, offered, **options)
            except Exception:
                if "from_json" not in template and "queue.ids" not in template:  # transformers lacks both
                    with pytest.raises(InputError):
                        render_chat(own, chat, tools=offered)
                continue
            assert render_chat(own, chat, tools=offered) == wanted, path.name
            compared += 1
    assert compared > 1.5 * len(paths) > 50
