"""gpt-oss as Ollama stores it, restated in the names and keys that llama.cpp's converter writes."""

import math
import re

from strata_compile.formats.models.gguf_header import GgufHeader
from strata_compile.formats.models.head import damaged
from strata_compile.formats.models.tensor import Tensor
from strata_compile.formats.quant import TYPES_BY_NAME

_THEIRS, _OURS = "gptoss", "gpt-oss"
_FIRST_MXFP4 = "TYPE_4"  # what Ollama's first files call it, from before ggml had the type
_NAMES = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}
_IN_LAYER = re.compile(r"(blk\.\d+\.)(.*)")
# Ollama keeps its template in another blob, and in Go's language. This is the harmony format, without tools.
_CHAT_TEMPLATE = """\
<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: {{ strftime_now("%Y-%m-%d") }}

Reasoning: {{ reasoning_effort | default("medium") }}

# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>
{%- for turn in messages %}
    {%- if turn.role in ("system", "developer") %}
        {{- "<|start|>developer<|message|># Instructions\\n\\n" + turn.content + "\\n\\n<|end|>" }}
    {%- elif turn.role == "user" %}
        {{- "<|start|>user<|message|>" + turn.content + "<|end|>" }}
    {%- elif turn.role == "assistant" %}
        {{- "<|start|>assistant<|channel|>final<|message|>" + turn.content + "<|end|>" }}
    {%- else %}
        {{- raise_exception("This template has no role " + turn.role + ".") }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


def normalised(source: str, header: GgufHeader) -> GgufHeader:
    """Any other file's header comes back as it is."""
    if header.metadata.get("general.architecture") != _THEIRS:
        return header
    tensors = tuple(_typed(source, _renamed(tensor)) for tensor in header.tensors)
    # Ollama has these in its code.
    metadata: dict[str, object] = {
        "general.name": _OURS,
        f"{_OURS}.rope.scaling.type": "yarn",
        "tokenizer.chat_template": _CHAT_TEMPLATE,
    }
    for tensor in tensors:
        if tensor.name.endswith(".ffn_down_exps.weight") and tensor.shape:
            metadata[f"{_OURS}.expert_feed_forward_length"] = tensor.shape[-1]
    metadata |= {re.sub(rf"^{_THEIRS}\.", f"{_OURS}.", key): value for key, value in header.metadata.items()}
    metadata |= {"general.architecture": _OURS, "tokenizer.ggml.pre": "gpt-4o"}  # the file says "default"
    paired = (new.name for old, new in zip(header.tensors, tensors, strict=True) if old.type == _FIRST_MXFP4)
    return GgufHeader(metadata, tensors, interleaved=True, paired=frozenset(paired))


def _renamed(tensor: Tensor) -> Tensor:
    match = _IN_LAYER.fullmatch(tensor.name)
    return tensor._replace(name=match[1] + _NAMES.get(match[2], match[2])) if match else tensor


def _typed(source: str, tensor: Tensor) -> Tensor:
    """Until its type is known, a tensor's size is the room before the next."""
    if tensor.type != _FIRST_MXFP4:
        return tensor
    quant = TYPES_BY_NAME["MXFP4"]
    if len(tensor.shape) != 3 or tensor.shape[-1] % quant.block_weights:
        raise damaged(source, f"{tensor.name[:60]!r} is MXFP4, but no stack of experts in whole blocks")
    if (size_bytes := quant.size_bytes(math.prod(tensor.shape))) > tensor.size_bytes:
        raise damaged(source, f"{tensor.name[:60]!r} is cut short of its {size_bytes:,} bytes")
    return tensor._replace(type=quant.name, size_bytes=size_bytes)
