"""A loaded model: the one interface to a graph on either back end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.batch import Mode
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.memory import DELTA_TILE_TOKENS
from strata_compile.formats.graph.operators import Graph, Paged, Recurrent
from strata_compile.formats.scratch import WINDOW_TOKENS
from strata_compile.runtime.experts import Experts, session_of
from strata_compile.runtime.interrupts import allow_interrupt, uninterrupted
from strata_compile.runtime.model.ngrams import NgramReader
from strata_compile.runtime.model.pages import Pages
from strata_compile.runtime.model.steps import AtRouter, Batch, Draw, Executor, Feed

_T = TypeVar("_T")


class LanguageModel:
    """It has room for some sequences of `context` tokens each, which are known by their numbers.

    A step appends its feeds' tokens, or after an error none of them. Its mode says how many it may have:
    one for each sequence, WINDOW_TOKENS in all, or `most_rows` in all. A prompt's step that fails may have
    spoilt a recurrent state, so it empties the sequences that have one.
    """

    def __init__(
        self,
        experts: Experts,
        graph: Graph,
        executor: Executor,
        context: int,
        sequences: int,
        ngrams: NgramReader | None = None,
    ) -> None:
        self.experts, self.context, self.vocabulary = experts, context, graph.vocabulary
        self.most_rows = executor.most_rows
        self._executor, self._session, self._most_sequences = executor, session_of(experts), sequences
        windows = dict.fromkeys(each.window for each in graph.operators if isinstance(each, Paged))
        self._pages = {window: Pages(window, context, sequences) for window in windows}
        self._lengths: dict[int, int] = {}
        self._is_recurrent = any(isinstance(each, Recurrent) for each in graph.operators)
        self._taken_in = [0] * sequences  # the tokens that a recurrent state may hold for good
        self._ngrams = ngrams

    def new_sequence(self) -> int:
        for sequence in range(self._most_sequences):
            if sequence not in self._lengths:
                self._lengths[sequence] = 0
                return sequence
        raise InputError(f"The model was loaded with room for {self._most_sequences} sequences. Free one.")

    def length(self, sequence: int) -> int:
        if sequence not in self._lengths:
            raise InputError(f"There is no sequence {sequence!r}.")
        return self._lengths[sequence]

    @uninterrupted()
    def fork(self, sequence: int) -> int:
        """A second sequence with the same tokens. They share pages until one of them writes."""
        length, twin = self.length(sequence), self.new_sequence()
        if self._is_recurrent:
            try:
                with self._session.open():
                    self._executor.copy_state(sequence, twin)
            except BaseException:
                self.free(twin)
                raise
        self._lengths[twin], self._taken_in[twin] = length, self._taken_in[sequence]
        for pages in self._pages.values():
            pages.share(sequence, twin)
        if self._ngrams:
            self._ngrams.copy(sequence, twin)
        return twin

    @uninterrupted()
    def commit(self, sequence: int, tokens: int) -> int:
        """Keeps the first so many tokens, or none where a sliding window or a recurrent state has moved too
        far on. It gives the new length. The rows of the latest window can always be taken back."""
        if not 0 <= tokens <= self.length(sequence):
            raise InputError(f"Cannot keep {tokens:,} of {self.length(sequence):,} tokens.")
        reaches = all(pages.reaches(sequence, tokens) for pages in self._pages.values())
        kept = tokens if reaches and tokens >= self._taken_in[sequence] else 0
        for pages in self._pages.values():
            pages.cut(sequence, kept)
        self._lengths[sequence], self._taken_in[sequence] = kept, min(kept, self._taken_in[sequence])
        return kept

    @uninterrupted()
    def free(self, sequence: int) -> None:
        self.commit(sequence, 0)
        del self._lengths[sequence]

    def chunks(self, start: int, end: int) -> list[tuple[int, int]]:
        """The steps of a prompt, as spans. They are the fewest, since each streams the misses, and of even
        size, so that none is too short to hide that. A recurrent state gets whole tiles, and with them the
        same bits for any size of step."""
        most = min(self.most_rows, self._executor.prompt_rows(end))
        unit = DELTA_TILE_TOKENS if self._is_recurrent and most >= DELTA_TILE_TOKENS else 1
        units = -(-(end - start) // unit)
        count = -(-units // (most // unit))
        return list(pairwise([*(start + unit * (units * n // count) for n in range(count)), end]))

    def expect(self, sequence: int, tokens: Sequence[int]) -> None:
        """Says which tokens the sequence's next steps will append, so that what they need from disk is read
        while the earlier ones run."""
        if self._ngrams:
            self._ngrams.read_ahead(sequence, self.length(sequence), tokens)

    def logits(
        self, feeds: Sequence[Feed], mode: Mode, at_router: AtRouter | None = None
    ) -> NDArray[np.float32]:
        """[outputs, vocabulary]"""
        return self._step(feeds, mode, lambda batch: self._executor.logits(batch, at_router))

    def sample(self, feeds: Sequence[Feed], mode: Mode, draws: Sequence[Draw]) -> list[int]:
        """A token for each output, or NO_TOKEN where its logits are not numbers."""
        if not 0 < len(draws) == sum(feed.outputs for feed in feeds) <= WINDOW_TOKENS:
            raise InputError(f"Sampling needs from 1 to {WINDOW_TOKENS} outputs, and a draw for each.")
        return self._step(feeds, mode, lambda batch: self._executor.sample(batch, draws))

    def routes(
        self, feeds: Sequence[Feed], mode: Mode, advance: Callable[[int], object] = lambda _rows: None
    ) -> NDArray[np.int32]:
        """The experts that each token chose, as [MoE layers, rows, top_k]. `advance` follows the layers."""
        chosen = []

        def note(_layer: int, ids: NDArray[np.int32]) -> None:
            chosen.append(ids.copy())
            advance(len(ids))

        self.logits(feeds, mode, note)
        return np.stack(chosen)

    def close(self) -> None:
        if self._ngrams:
            self._ngrams.stop_reading()
        self.experts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _step(self, feeds: Sequence[Feed], mode: Mode, run: Callable[[Batch], _T]) -> _T:
        with self._session.open() as backend:
            batch = Batch(mode, feeds, [self.length(feed.sequence) for feed in feeds], self._pages)
            spans = [
                (f.sequence, at, at + len(f.tokens)) for f, at in zip(feeds, batch.positions, strict=True)
            ]
            self._check(batch, max((end for _, _, end in spans), default=0))
            try:
                for sequence, start, end in spans if self._is_recurrent else ():
                    self._taken_in[sequence] = end if mode == Mode.PROMPT else start
                for window, pages in self._pages.items():
                    for source, target in pages.extend(spans):
                        self._executor.copy_page(window, source, target)
                result = run(self._with_ngram_rows(batch))
                self._session.watch.check()
                backend.raise_faults()
                allow_interrupt()  # now, while no window has slid and the step can be taken back
            except BaseException:
                for sequence, start, _ in spans:
                    self.commit(sequence, start)
                raise
            for sequence, start, end in spans:
                self._lengths[sequence] = end
                for pages in self._pages.values():
                    pages.slide(sequence, start, end)
            return result

    def _with_ngram_rows(self, batch: Batch) -> Batch:
        if not (ngrams := self._ngrams):
            return batch
        starts = zip(batch.feeds, batch.positions, strict=True)
        rows = [ngrams.append(feed.sequence, position, feed.tokens) for feed, position in starts]
        return replace(batch, ngram_rows=np.concatenate(rows))

    def _check(self, batch: Batch, end: int) -> None:
        feeds = batch.feeds
        most = {Mode.DECODE: len(feeds), Mode.VERIFY: WINDOW_TOKENS, Mode.PROMPT: self.most_rows}[batch.mode]
        if not feeds or len({feed.sequence for feed in feeds}) < len(feeds):
            raise InputError("A step needs at least one feed, and at most one for each sequence.")
        if batch.rows > most:
            raise InputError(
                f"This {batch.mode.name.lower()} step takes {most:,} tokens, not {batch.rows:,}."
            )
        if end > self.context:
            raise InputError(f"A sequence would have {end:,} tokens, and the context is {self.context:,}.")
        for feed in feeds:
            if not len(feed.tokens) or not 0 <= feed.outputs <= len(feed.tokens):
                raise InputError(f"A feed of {len(feed.tokens)} tokens cannot have {feed.outputs} outputs.")
            if not 0 <= min(feed.tokens) <= max(feed.tokens) < self.vocabulary:
                raise InputError(f"There are tokens that are not among the model's {self.vocabulary:,}.")
