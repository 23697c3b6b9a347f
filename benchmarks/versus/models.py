"""The tensors and metadata of Qwen3-30B-A3B, Qwen3.6-35B-A3B, gpt-oss-20b and Qwen3.8-Flash-Next."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from string import ascii_lowercase
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.versus import parts
from benchmarks.versus.file import Recipe, Tensor
from benchmarks.versus.parts import Shape

_CLAMPED_EXPERTS_SIZE = 0.6
_FULL_INTERVAL, _NGRAM_LAYER, _NGRAM_HEADS, _KERNEL, _STREAMS, _LOW_RANK = 4, 1, 16, 4, 4, 320
_STATE, _INDEX_HEADS = 128, 4
_MIXED_TYPES = (  # by kind of tensor
    (
        "attn_(q|k|v|output|qkv|gate)|ssm_out|ffn_(gate|up)_shexp",
        ("Q2_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ3_S", "IQ4_XS", "Q8_0"),
    ),
    ("ffn_down_shexp", ("Q2_0", "Q4_0", "Q5_0", "IQ4_NL", "Q8_0")),
    ("(hc_attn|hc_ffn|output_hc)_(down|up)|ssm_(alpha|beta)", ("BF16",)),
    ("hc_(attn|ffn)_inject", ("F32",)),
    ("output", ("Q5_K",)),
)


QWEN3 = Shape(151_936, 2048, 48, 32, 4, 128, 128, 8, 768)
QWEN36 = Shape(248_320, 2048, 40, 16, 2, 256, 256, 8, 512)
GPT_OSS = Shape(201_088, 2880, 24, 64, 8, 64, 32, 4, 2880)
FLASH_NEXT = Shape(248_320, 2560, 48, 24, 2, 256, 512, 10, 640)
TINY = Shape(8192, 1024, 4, 4, 2, 64, 32, 4, 256)


def qwen3(shape: Shape = QWEN3) -> Recipe:
    """With the types that llama-quantize gives for Q4_K_M."""
    tensors = [*parts.ends(shape, "Q4_K", "Q6_K"), parts.vector("output_norm.weight", shape.hidden)]
    for layer in range(shape.layers):
        at, mixed = f"blk.{layer}.", parts.mixed_type(shape, layer)
        tensors += [parts.signs(f"{at}{name}_norm.weight", shape.hidden) for name in ("attn", "ffn")]
        tensors += [
            *parts.attention(shape, at, "Q4_K", mixed, gated=False),
            *parts.experts(shape, at, "Q4_K", mixed),
        ]
    keys = parts.keys(shape) | {".rope.freq_base": 1e6, ".feed_forward_length": 3 * shape.hidden}
    return Recipe(parts.title(shape, QWEN3, "Qwen3-30B-A3B in Q4_K_M"), "qwen3moe", keys, tensors)


def qwen3_with_tokenizer(shape: Shape = QWEN3) -> Recipe:
    recipe = qwen3(shape)
    return replace(recipe, keys={**recipe.keys, **_tokenizer_keys(shape.vocabulary)})


def qwen36(shape: Shape = QWEN36) -> Recipe:
    """With the types that llama-quantize gives for Q4_K_M."""
    hidden, key_heads, value_heads = shape.hidden, shape.heads, 2 * shape.heads
    tensors = [*parts.ends(shape, "Q4_K", "Q6_K"), parts.vector("output_norm.weight", hidden)]
    for layer in range(shape.layers):
        at, mixed = f"blk.{layer}.", parts.mixed_type(shape, layer)
        tensors += [parts.signs(f"{at}{name}_norm.weight", hidden) for name in ("attn", "post_attention")]
        if (layer + 1) % _FULL_INTERVAL == 0:
            tensors += parts.attention(shape, at, "Q4_K", mixed, gated=True)
        else:
            tensors += _linear_attention(shape, at, "Q4_K", mixed, key_heads, value_heads, merged=False)
        tensors += [*parts.experts(shape, at, "Q4_K", mixed), *_shared_expert(shape, at, "Q4_K", mixed)]
    keys = _hybrid_keys(shape, key_heads, value_heads)
    return Recipe(parts.title(shape, QWEN36, "Qwen3.6-35B-A3B in Q4_K_M"), "qwen35moe", keys, tensors)


def gpt_oss(shape: Shape = GPT_OSS) -> Recipe:
    """With the types of the published GGUF. YaRN already makes its attention sharp."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    tensors = [*parts.ends(shape, "Q8_0", "Q8_0"), parts.vector("output_norm.weight", hidden)]
    for layer in range(shape.layers):
        at = f"blk.{layer}."
        matrices = [
            parts.matrix(f"{at}attn_q", "Q8_0", queries, hidden),
            *(parts.matrix(f"{at}attn_{part}", "Q8_0", keys, hidden) for part in "kv"),
            parts.matrix(f"{at}attn_output", "Q8_0", hidden, queries, gain=shape.last(parts.ATTENDED_SIZE)),
            *parts.experts(shape, at, "MXFP4", "MXFP4", _CLAMPED_EXPERTS_SIZE),
        ]
        tensors += [parts.signs(f"{at}{name}_norm.weight", hidden) for name in ("attn", "post_attention")]
        tensors += [
            *matrices,
            *map(parts.bias, matrices),
            parts.vector(f"{at}attn_sinks.weight", shape.heads),
        ]
    settings = parts.keys(shape) | {
        ".context_length": 131_072,
        ".feed_forward_length": shape.ffn,
        ".attention.sliding_window": 128,
        ".rope.freq_base": 150_000.0,
        ".rope.scaling.type": "yarn",
        ".rope.scaling.factor": 32.0,
        ".rope.scaling.original_context_length": 4096,
    }
    return Recipe(parts.title(shape, GPT_OSS, "gpt-oss-20b in MXFP4"), "gpt-oss", settings, tensors)


def flash_next(shape: Shape = FLASH_NEXT) -> Recipe:
    """With a dense part in Q8_0, whose matrices are merged where they share an input."""
    return _flash_next(shape, "a Q8_0 dense part", "Q8_0", "F32", merged=True)


def flash_next_mixed(shape: Shape = FLASH_NEXT) -> Recipe:
    """With the published files' types, and their separate tensors. It has a tokenizer, for `generate`."""
    recipe = _flash_next(shape, "a dense part of mixed types", "IQ4_XS", "BF16", merged=False)
    rng, left = np.random.default_rng(0), defaultdict[str, list[str]](list)

    def retyped(tensor: Tensor) -> Tensor:
        """The tensors of one kind go through all of its types, again and again, in a random order."""
        kind = tensor.name.split(".")[-2]
        if not (types := next((each for kinds, each in _MIXED_TYPES if re.fullmatch(kinds, kind)), ())):
            return tensor
        left[kind] = left[kind] or rng.permutation(types).tolist()
        return replace(tensor, type=left[kind].pop())

    keys = {**recipe.keys, **_tokenizer_keys(shape.vocabulary)}
    return replace(recipe, keys=keys, tensors=[retyped(tensor) for tensor in recipe.tensors])


def flash_next_draft(shape: Shape = FLASH_NEXT) -> Recipe:
    """Its MTP layer alone, all in Q8_0."""
    model, hidden = _flash_next(shape, "", "Q8_0", "BF16", merged=False), shape.hidden
    last, at = f"blk.{shape.layers - 1}.", f"blk.{shape.layers}."
    tensors = [
        replace(each, name=each.name.replace(last, at), type=each.type.replace("Q2_0", "Q8_0"))
        for each in model.tensors
        if each.name.startswith(last)
    ]
    tensors += [
        parts.matrix(f"{at}nextn.eh_proj", "Q8_0", hidden, 2 * hidden),
        parts.vector(f"{at}nextn.enorm.weight", hidden),
        parts.vector(f"{at}nextn.hnorm.weight", _STREAMS * hidden),
        *_mixer(shape, f"{at}nextn.hc_head", {"down": _LOW_RANK}, merged=False),
    ]
    ratios = [*model.keys[".attention.compress_ratios"], 4]
    keys = {
        ".block_count": shape.layers + 1,
        ".nextn_predict_layers": 1,
        ".attention.compress_ratios": ratios,
    }
    return Recipe("Its MTP layer", model.architecture, {**model.keys, **keys}, tensors)


def _flash_next(shape: Shape, about: str, embedding: str, router: str, *, merged: bool) -> Recipe:
    rows, hidden, wide = shape.vocabulary, shape.hidden, _STREAMS * shape.hidden  # rows for each n-gram head
    value_heads = 2 * shape.heads
    key_heads = value_heads // 3 if value_heads % 3 == 0 else value_heads // 2
    down = {"down": _LOW_RANK}
    tensors = [*parts.ends(shape, embedding, "Q8_0"), *_mixer(shape, "output_hc", down, merged=merged)]
    tensors += [
        Tensor("per_layer_token_embd.weight", "IQ4_NL", (_NGRAM_HEADS * rows, hidden // _NGRAM_HEADS), 1.0)
    ]
    full = [(layer + 1) % _FULL_INTERVAL == 0 for layer in range(shape.layers)]
    for layer in range(shape.layers):
        at = f"blk.{layer}."
        for block in ("attn", "ffn"):
            tensors += _mixer(shape, f"{at}hc_{block}", down | {"inject": _STREAMS}, merged=merged)
        if full[layer]:
            tensors += parts.attention(shape, at, "Q8_0", "Q8_0", gated=True)
            for part, heads in (("q", _INDEX_HEADS), ("k", 1)):
                tensors += [
                    parts.matrix(f"{at}indexer.{part}_proj", "BF16", heads * _STATE, hidden),
                    parts.vector(f"{at}indexer.{part}_norm.weight", _STATE),
                ]
        else:
            tensors += _linear_attention(shape, at, "Q8_0", "Q8_0", key_heads, value_heads, merged=merged)
        if layer == _NGRAM_LAYER:
            tensors += [
                parts.matrix(f"{at}ple_key", "Q8_0", wide, hidden),
                parts.matrix(f"{at}ple_value", "Q8_0", hidden, hidden, gain=parts.DRIFT),
                parts.matrix(f"{at}ple_conv1d", "F32", wide, _KERNEL, gain=parts.DRIFT / 2),
                *(parts.vector(f"{at}ple_norm_{part}.weight", wide) for part in ("key", "query", "conv")),
            ]
        tensors += parts.experts(shape, at, "Q2_0", "Q2_0", router=router)
        tensors += _shared_expert(shape, at, "Q8_0", "Q8_0")
    keys = _hybrid_keys(shape, key_heads, value_heads) | {
        ".hyper_connection.count": _STREAMS,
        ".hyper_connection.low_rank": _LOW_RANK,
        ".attention.indexer.head_count": _INDEX_HEADS,
        ".attention.indexer.key_length": _STATE,
        ".attention.indexer.top_k": 2048,
        ".attention.compress_ratios": [4 * each for each in full],
        ".embedding_length_per_layer_input": hidden // _NGRAM_HEADS,
        ".ple.layers": [_NGRAM_LAYER],
        ".ple.ngram_size": 3,
        ".ple.heads_per_ngram": _NGRAM_HEADS // 2,
        ".ple.conv_kernel": _KERNEL,
        ".ple.eos_token_id": 0,
        ".ple.layer_multipliers": np.random.default_rng(0).integers(1 << 40, size=3) | 1,
        ".ple.head_offsets": np.arange(_NGRAM_HEADS) * rows,
        ".ple.head_vocab_sizes": rows - np.arange(_NGRAM_HEADS),
    }
    title = (
        f"{parts.title(shape, FLASH_NEXT, 'Qwen3.8-Flash-Next')} with Q2_0 experts, {about}, and an "
        f"n-gram table cut from 320 million rows to {_NGRAM_HEADS * rows:,}"
    )
    return Recipe(title, "qwen4exp", keys, tensors)


def _tokenizer_keys(vocabulary: int) -> dict[str, Any]:
    """As costly to load as a real one of that size. After the bytes come all short runs of letters."""
    tokens = ["<end>", *sorted(ByteLevel.alphabet())]
    runs = (
        "".join(each) for n in itertools.count(2) for each in itertools.product(ascii_lowercase, repeat=n)
    )
    words = list(itertools.islice(runs, vocabulary - len(tokens)))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens + words,
        "tokenizer.ggml.token_type": [3] + [1] * (vocabulary - 1),
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.chat_template": "{% for message in messages %}{{ message.content }}<end>{% endfor %}",
    }


def _hybrid_keys(shape: Shape, key_heads: int, value_heads: int) -> dict[str, Any]:
    pairs = shape.head_dim // 8
    return parts.keys(shape) | {
        ".rope.freq_base": 1e7,
        ".rope.dimension_count": 2 * pairs,
        ".rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        ".expert_shared_feed_forward_length": shape.ffn,
        ".full_attention_interval": _FULL_INTERVAL,
        ".ssm.conv_kernel": _KERNEL,
        ".ssm.state_size": _STATE,
        ".ssm.group_count": key_heads,
        ".ssm.time_step_rank": value_heads,
        ".ssm.inner_size": value_heads * _STATE,
    }


def _side_by_side(
    stem: str, types: Sequence[str], rows: Mapping[str, int], columns: int, *, merged: bool
) -> list[Tensor]:
    """Matrices with one input. Merged, they have the first one's type."""
    if merged:
        return [parts.matrix(f"{stem}_{'_'.join(rows)}", types[0], sum(rows.values()), columns)]
    return [
        parts.matrix(f"{stem}_{part}", kind, rows[part], columns)
        for part, kind in zip(rows, itertools.cycle(types))
    ]


def _linear_attention(
    shape: Shape, at: str, usual: str, of_qkv: str, key_heads: int, value_heads: int, *, merged: bool
) -> Iterator[Tensor]:
    wide = {"qkv": (2 * key_heads + value_heads) * _STATE, "gate": value_heads * _STATE}
    narrow = {"beta": value_heads, "alpha": value_heads}
    yield from _side_by_side(f"{at}attn", [of_qkv, usual], wide, shape.hidden, merged=merged)
    yield from _side_by_side(f"{at}ssm", [usual], narrow, shape.hidden, merged=merged)
    yield parts.matrix(f"{at}ssm_conv1d", "F32", wide["qkv"], _KERNEL)
    yield parts.vector(f"{at}ssm_dt.bias", value_heads, -2.0)
    yield parts.vector(f"{at}ssm_a", value_heads, -1.0)
    yield parts.vector(f"{at}ssm_norm.weight", _STATE)
    yield parts.matrix(
        f"{at}ssm_out", usual, shape.hidden, wide["gate"], gain=shape.last(parts.ATTENDED_SIZE)
    )


def _shared_expert(shape: Shape, at: str, gate_up: str, down: str) -> Iterator[Tensor]:
    hidden = shape.hidden
    yield Tensor(f"{at}ffn_gate_inp_shexp.weight", "F32", (hidden,), hidden**-0.5)
    yield from (parts.matrix(f"{at}ffn_{part}_shexp", gate_up, shape.ffn, hidden) for part in ("gate", "up"))
    yield parts.matrix(f"{at}ffn_down_shexp", down, hidden, shape.ffn, gain=shape.last(1))


def _mixer(shape: Shape, stem: str, rows: Mapping[str, int], *, merged: bool) -> Iterator[Tensor]:
    """Its gates let half through, which the norm makes up for."""
    wide = _STREAMS * shape.hidden
    yield parts.vector(f"{stem}_norm.weight", wide, 2.0)
    yield from _side_by_side(stem, ["Q8_0"], rows, wide, merged=merged)
    yield parts.matrix(f"{stem}_up", "Q8_0", wide, _LOW_RANK)
