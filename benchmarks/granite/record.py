"""record.py CHECKPOINT FILE.npz: the inputs and outputs of each expert layer in transformers, on a text."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = "Why does the tide come in twice a day? Then write a Python function for the next high tide."
ANSWER = """The Moon pulls hardest on the near side of the Earth and least on the far side, so the oceans
bulge in two places. A coast passes through both bulges in 24 hours and 50 minutes.

def next_high_tide(last: datetime) -> datetime:
    return last + timedelta(hours=12, minutes=25)"""


def record(checkpoint: str, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    arrays = {}

    def keep(layer: int, _module: Any, inputs: tuple[torch.Tensor, ...], y: torch.Tensor) -> None:
        for name, tensor in zip(("x", "ids", "weights", "y"), (*inputs, y), strict=True):
            arrays[f"{name}{layer}"] = tensor.numpy().copy()

    for layer, block in enumerate(model.model.layers):
        block.block_sparse_moe.experts.register_forward_hook(partial(keep, layer))
    chat = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": ANSWER},
    ]
    prompt = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(chat, return_tensors="pt")
    with torch.no_grad():
        model(**prompt)
    unfinished = path.with_suffix(".unfinished.npz")
    np.savez(unfinished, **arrays)
    unfinished.replace(path)


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
