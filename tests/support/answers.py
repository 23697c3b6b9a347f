"""A tiny whole model with lively answers, and what a float64 run of its graph answers. No torch."""

from functools import cache

import numpy as np

from strata_compile.families import dense_weights, read_graph
from strata_compile.formats.models.source import open_weights
from strata_compile.formats.tokenizer import open_tokenizer
from support.artifacts import build_for
from support.family_models import HIDDEN, SPECIAL, STREAMS, VOCABULARY, write_model
from support.graphs import RandomModel

QUESTION = "Why are there tides?"
CHAT = [{"role": "user", "content": QUESTION}]
CHAT_TEXT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"


class _FromFile(RandomModel):
    def __init__(self, source):
        weights, dense = open_weights(source), dense_weights(source)
        vars(self).update(graph=read_graph(source), weights=weights, model=weights.model, streams=STREAMS)
        vars(self).update(
            matrix=dense.matrix, vector=dense.vector, table=dense.table, top_k=weights.model.top_k
        )


class Talker:
    """It answers in printable ASCII, so that different tokens are different text."""

    def __init__(self, folder, architecture="qwen3moe", **options):
        embedding, head = np.random.default_rng(0).standard_normal((2, VOCABULARY, HIDDEN))
        printable = np.isin(np.arange(VOCABULARY) - len(SPECIAL), range(32, 127))
        head *= np.where(printable, 1, 0.1)[:, None] / HIDDEN**0.5
        tensors = {"token_embd.weight": np.float16(embedding / 2), "output.weight": np.float16(head)}
        self.folder, self.path = folder, write_model(folder, architecture, tensors=tensors, **options)
        self.tokenizer, self.exact = open_tokenizer(str(self.path)), _FromFile(str(self.path))
        self._last_logits = cache(lambda *ids: self.exact.logits(list(ids))[-1])

    def artifact(self, *slot_limits, context=128, **options):
        folder = self.folder / "-".join(map(str, ["artifact", *slot_limits, context, *options.values()]))
        if not folder.exists():
            build_for(self.path, folder, *slot_limits, context=context, cpu_share=0.0, **options)
        return folder

    def tokens(self, prompt, count=8, repetition_penalty=1.0):
        """The greedy answer to ids, or to text as it is."""
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        for _ in range(count):
            scores, seen = self._last_logits(*ids).copy(), list(set(ids))
            scores[seen] *= np.where(scores[seen] < 0, repetition_penalty, 1 / repetition_penalty)
            ids.append(int(scores.argmax()))
        return ids[-count:]

    def text(self, prompt, count=8, **options):
        return self.tokenizer.decode(self.tokens(prompt, count, **options))
