"""Our side with drafts: real ones, or an MTP layer's whole work with its acceptance forced."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import numpy as np

from benchmarks.versus.ours import OurSide
from benchmarks.versus.routing import of_the_same_topic
from strata_compile.engine.conversations import Conversations
from strata_compile.engine.decoder import Request
from strata_compile.engine.opening import open_model
from strata_compile.engine.scheduler import Scheduler
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.plans.draft_sources import DRAFT_SOURCES, DraftSource
from strata_compile.runtime.model.steps import Batch, Draw, Feed, accepted


@dataclass(frozen=True)
class Drafted:
    tokens: list[int]
    tokens_per_s: float  # from the first token to the last
    drafted: int
    accepted: int
    hit_rate: float


class Drafting(OurSide):
    def load(self, artifact: Path, backend: str) -> None:
        self._lm = lm = open_model(artifact, backend=backend, strict=True)
        self._experts, self._conversations = lm.experts, Conversations(lm, host_bytes=0)
        self._schedulers = {
            source: Scheduler(lm, self._conversations, snapshots=False, draft=source)
            for source in DRAFT_SOURCES
            if source != "mtp" or lm.has_draft_layer
        }

    def capture(self, text: Sequence[int]) -> None:
        """The first pass of each shape captures a graph, which a process does once."""
        lm, sequence = self._lm, self._lm.new_sequence()
        for rows, looks_up in product(range(1, WINDOW_TOKENS + 1), (False, True)):
            feeds, ahead = [Feed(sequence, text[:rows], rows)], (rows - 1) * lm.has_draft_layer
            lm.verify(feeds, [Draw()] * rows, ahead, looks_up)
            lm.commit(sequence, 0)
        lm.free(sequence)

    def answer(
        self, source: DraftSource, prompt: Sequence[int], count: int, stops: Sequence[int] = ()
    ) -> Drafted:
        scheduler, request, tokens = self._schedulers[source], Request(prompt, count), list[int]()
        scheduler.add(request)
        while len(tokens) < count and not (tokens and tokens[-1] in stops):
            for _, result in scheduler.step():
                if isinstance(result, Exception):
                    raise result
                if not tokens:
                    before, began = self._usage(), time.perf_counter()
                tokens.append(result)
        speed, (hits, misses) = (len(tokens) - 1) / (time.perf_counter() - began), self._usage() - before
        scheduler.end(request)
        self._conversations.clear()
        self._experts.check()
        return Drafted(tokens, speed, request.drafted_tokens, request.accepted_tokens, hits / (hits + misses))

    def forced(
        self, source: Literal["off", "mtp"], text: list[int], prompt_tokens: int, acceptance: float
    ) -> Drafted:
        """The card does all that it would. Its choices are then replaced by the text's tokens, and each of
        its drafts by one that is right at that share of the places, if the one before was."""
        executor, rng = self._lm._executor, np.random.default_rng(text[0])
        sample, last, count = executor.sample, len(text) - 1, len(text) - prompt_tokens
        is_right = [False] * prompt_tokens + (rng.permutation(count) < acceptance * count).tolist()
        wrong = [of_the_same_topic(self._lm.vocabulary, token, rng) for token in text]

        def scripted(batch: Batch, draws: Sequence[Draw]) -> list[int]:
            sample(batch, draws)
            start = batch.positions[0] + 1
            chosen, holds = text[start : start + batch.rows], True
            start += accepted(batch.feeds[0].tokens, chosen)
            for at in range(start, start + batch.ahead):
                holds = holds and is_right[min(at, last)]
                chosen.append((text if holds else wrong)[min(at, last)])
            return chosen

        with patch.object(executor, "sample", scripted):
            return self.answer(source, text[:prompt_tokens], count)
