"""A tiny Qwen3-MoE as a GGUF without the converter, which only renames this family's tensors."""

import json

import gguf
import numpy as np
from transformers import AutoModelForCausalLM

from support.tiny_models import CHAT_TEMPLATE, SPECIAL, randomise, tiny_config, tiny_tokenizer


class TinyGguf:
    """Change `keys` and `tensors`, then write it. A tensor is floats, or its bytes with their type."""

    def __init__(self):
        config = tiny_config("qwen3_moe", num_hidden_layers=2)
        self.original = randomise(
            AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        ).eval()
        self.tokenizer = tiny_tokenizer()
        self.architecture = "qwen3moe"
        self.keys = _model_keys(config) | _tokenizer_keys(self.tokenizer)
        self.tensors = dict(_tensors(self.original))

    def write(self, folder, **options):
        """Returns the shards."""
        writer = gguf.GGUFWriter(folder / "tiny.gguf", self.architecture, **options)
        for key, value in self.keys.items():
            name = self.architecture + key if key.startswith(".") else key
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, raw_dtype = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=raw_dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return sorted(map(str, folder.glob("tiny*.gguf")))


def _model_keys(config):
    return {
        ".block_count": config.num_hidden_layers,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".expert_count": config.num_experts,
        ".expert_used_count": config.num_experts_per_tok,
        ".expert_feed_forward_length": config.moe_intermediate_size,
        ".attention.head_count": config.num_attention_heads,
        ".attention.head_count_kv": config.num_key_value_heads,
        ".attention.key_length": config.head_dim,
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".rope.freq_base": config.rope_parameters["rope_theta"],
    }


def _tokenizer_keys(tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = [gguf.TokenType.CONTROL if token in SPECIAL else gguf.TokenType.NORMAL for token in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def _tensors(model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, model.config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                yield names.get_name(name.replace("gate_up", part)) + ".weight", half.numpy()
        else:
            yield names.get_name(name.removesuffix(".weight")) + ".weight", tensor.numpy()
