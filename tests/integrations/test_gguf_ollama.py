"""Ollama's gpt-oss as a whole model, against transformers with the same values."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from strata_compile.integrations import load_model, load_tokenizer
from support import ollama
from support.artifacts import build_for
from support.command import run
from support.tiny_gguf import TinyGguf
from support.tiny_models import tiny_config
from support.whole_models import random_ids, worst_error

pytestmark = pytest.mark.torch

NAMES = {
    "blk": "model.layers",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output.": "lm_head.",
    "attn_norm": "input_layernorm",
    "attn_out": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "ffn_": "mlp.experts.",
    "_exps.weight": "_proj",
    "_exps.bias": "_proj_bias",
}


def original(values):
    state = {}
    for name, array in values.items():
        tensor = torch.from_numpy(array)
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        if "attn_qkv" in name:
            parts = tensor.split([heads * ollama.HEAD_DIM for heads in (4, 2, 2)])
            state |= {
                name.replace("attn_qkv", f"self_attn.{k}_proj"): t for k, t in zip("qkv", parts, strict=True)
            }
        else:
            state[name] = tensor.mT if tensor.ndim == 3 else tensor
    config = tiny_config("gpt_oss", num_hidden_layers=ollama.LAYERS, intermediate_size=ollama.FFN)
    lm = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    lm.load_state_dict(state)
    return lm.eval()


def built(folder, first):
    keys = {key: value for key, value in TinyGguf().keys.items() if key.startswith("tokenizer.ggml.")}
    keys |= {"tokenizer.ggml.pre": "default", "tokenizer.ggml.eos_token_ids": [2, 1]}
    path, values = ollama.write_blob(folder, first=first, tokenizer_keys=keys)
    return build_for(path, folder / "artifact"), values


@pytest.mark.parametrize("first", [True, False], ids=["first", "current"])
@torch.no_grad()
def test_the_logits_are_the_originals(tmp_path, backend, first):
    artifact, values = built(tmp_path, first)
    lm, ids = load_model(artifact, backend=backend, dtype=torch.float32), random_ids(1, 3 * ollama.WINDOW)
    reference = original(values)
    dense = {name: value for name, value in reference.state_dict().items() if ".experts." not in name}
    torch.testing.assert_close(dict(lm.state_dict()), dense, rtol=0, atol=0, check_device=False)
    assert worst_error(lm, reference, ids) < ollama.LAYERS * 0.02  # MXFP4 takes int8 activations
    assert {1, 2} <= set(lm.generation_config.eos_token_id)


def test_it_chats_in_the_harmony_format(tmp_path):
    artifact, _ = built(tmp_path, first=False)
    turns = {"system": "Be brief.", "user": "Why?", "assistant": "Tides."}
    chat = [{"role": role, "content": content} for role, content in turns.items()]
    text = load_tokenizer(artifact).apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert re.sub(r"\d{4}-\d\d-\d\d", "DATE", text) == (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        "Knowledge cutoff: 2024-06\nCurrent date: DATE\n\nReasoning: medium\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n<|end|>"
        "<|start|>user<|message|>Why?<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Tides.<|end|><|start|>assistant"
    )
    outcome = run("generate", artifact, "--backend", "cpu", "--prompt", "Why?", "--max-tokens", 3)
    assert outcome.status == 0, outcome.stderr
