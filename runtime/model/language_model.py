"""A loaded model: the one interface to a graph on either back end."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import FULL
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.memory import DELTA_TILE_TOKENS
from strata_compile.formats.graph.operators import ModelGraph, Recurrent
from strata_compile.formats.kernels.abi import kernel_abi
from strata_compile.formats.kernels.batch import MOST_ROWS, PAGE_TOKENS, Mode
from strata_compile.formats.kernels.matches import MATCH_WORDS
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.plans.flow import CHUNKS_A_HANDOFF
from strata_compile.runtime.experts import LoadedExperts
from strata_compile.runtime.host.interrupts import allow_interrupt, uninterrupted
from strata_compile.runtime.model.blocks import Blocks
from strata_compile.runtime.model.blocks import CacheFullError as CacheFullError
from strata_compile.runtime.model.cache import Cache
from strata_compile.runtime.model.chunks import RowCost, flowing_chunks
from strata_compile.runtime.model.heap import Heap
from strata_compile.runtime.model.limit import Limit, kv_type_of, smaller_kv_types
from strata_compile.runtime.model.ngrams import NgramReader
from strata_compile.runtime.model.pages import Span
from strata_compile.runtime.model.steps import AtRouter, Batch, Draw, Executor, Feed, Verdict, accepted

_SAVED_LAYOUT = 1  # of snapshots and of the CPU's blocks. The kernels' stamp covers the rest

_T = TypeVar("_T")


class LanguageModel:
    """It has up to `most_sequences` sequences of up to `context` tokens, which are known by their numbers.

    They share its memory. Whatever needs more of that may raise CacheFullError, and then changes nothing.

    A step appends its feeds' tokens, or after an error none of them. Its mode says how many it may have:
    one for each sequence, WINDOW_TOKENS in all, or `most_rows` in all. A prompt's step that fails may have
    spoilt a recurrent state, so it empties the sequences that have one.

    On several stages, a prompt's steps overlap if each but the last is told that the prompt `goes_on`. An
    error then also takes back the earlier steps that were still under way.
    """

    def __init__(
        self,
        experts: LoadedExperts,
        graph: ModelGraph,
        executor: Executor,
        heaps: Sequence[Heap],
        limit: Limit,
        sequences: int,
        ngrams: NgramReader | None = None,
    ) -> None:
        self.experts, self.vocabulary, self.most_sequences = experts, graph.vocabulary, sequences
        self.graph, self.context, self.context_limit = graph, limit.tokens, limit.cause
        self._executor, self._session, self._row_limit = executor, experts.session, MOST_ROWS
        self._blocks = Blocks(heaps, smaller_kv_types(graph))
        self._cache = Cache(self._blocks, limit.tokens)
        self.page_bytes, self.snapshot_bytes = self._blocks.saved_bytes(FULL), self._cache.snapshot_bytes
        self.needs_snapshots = self.snapshot_bytes > 0
        self.cache_format = f"{executor.name}-{kv_type_of(graph)}-{_SAVED_LAYOUT}-{kernel_abi()}"
        self._is_recurrent = any(isinstance(each, Recurrent) for each in graph.operators)
        self._taken_in = [0] * sequences  # the tokens that a recurrent state may hold for good
        self._history_lengths = [0] * sequences  # beyond them may lie an earlier sequence's tokens
        self._ngrams, self.has_draft_layer = ngrams, draft_of(graph) is not None
        self._row_cost = RowCost.of(self._session.model, graph, range(graph.layer_count))
        self._under_way = deque[Sequence[Span]](maxlen=executor.stages_at_once - 1)  # of the latest steps
        self._prompt_start = 0  # of the first of the steps that have gone on since

    @property
    def most_rows(self) -> int:
        """Of a prompt's step. It may fall as slots are ceded, so `reserve` comes first. It can be capped."""
        return min(self._executor.most_rows, self._row_limit)

    @most_rows.setter
    def most_rows(self, rows: int) -> None:
        self._row_limit = rows

    @property
    def overlapping_tokens(self) -> int:
        """Of a prompt that keeps the stages busy for most of the time. With one stage it is 0."""
        rows = min(self._executor.least_rows, self.most_rows)
        return CHUNKS_A_HANDOFF // 2 * (self._executor.stages_at_once - 1) * rows

    @property
    def streams_misses(self) -> bool:
        """Whether a prompt's step fetches experts, and so is costly however short."""
        return self._executor.streams_misses

    @property
    def displaces_experts(self) -> bool:
        return self._blocks.displace_experts

    @property
    def held_blocks(self) -> int:
        return self._blocks.counts.total()

    def new_sequence(self) -> int:
        with self._session.open():
            sequence = self._unused_number()
            self._cache.open(sequence)
            return sequence

    def length(self, sequence: int) -> int:
        if sequence not in self._cache.lengths:
            raise InputError(f"There is no sequence {sequence!r}.")
        return self._cache.lengths[sequence]

    def fork(self, sequence: int) -> int:
        """A second sequence with the same tokens. They share pages until one of them writes."""
        with self._session.open():
            self.length(sequence)
            self._finish()
            twin = self._unused_number()
            self._cache.fork(sequence, twin)
            self._taken_in[twin] = self._taken_in[sequence]
            if self._ngrams:
                self._ngrams.copy(sequence, twin)
            return twin

    @uninterrupted()
    def commit(self, sequence: int, tokens: int) -> int:
        """Keeps the first so many tokens, or none where a sliding window or a recurrent state has moved too
        far on. It gives the new length. The rows of the latest window can always be taken back."""
        if not 0 <= tokens <= self.length(sequence):
            raise InputError(f"Cannot keep {tokens:,} of {self.length(sequence):,} tokens.")
        return self._cut(sequence, tokens)

    @uninterrupted()
    def free(self, sequence: int) -> None:
        self.commit(sequence, 0)
        self._cache.close(sequence)
        self._history_lengths[sequence] = 0
        for n, spans in enumerate(list(self._under_way)):
            self._under_way[n] = [span for span in spans if span[0] != sequence]
        if self._ngrams:
            self._ngrams.stop_reading(sequence)

    def reserve(self, sequence: int, length: int) -> None:
        """Sets aside what the sequence needs to reach that length, in place of any earlier such promise.
        It lasts until the sequence is freed. Holding a partial page, or forking, later costs one more."""
        with self._session.open():
            self.length(sequence)
            self._require_in_context(length)
            self._cache.reserve(sequence, length)

    @uninterrupted()
    def hold(self, sequence: int, first: int, end: int) -> list[int]:
        """One more reference to each of these pages of its full attention. They will never change."""
        if not 0 <= first <= end <= -(-self.length(sequence) // PAGE_TOKENS):
            raise InputError(f"{self.length(sequence):,} tokens have no pages {first:,} to {end - 1:,}.")
        self._finish()
        return self._cache.hold(sequence, first, end)

    @uninterrupted()
    def release(self, pages: Sequence[int]) -> None:
        self._blocks.require_pages(pages)
        self._blocks.release(pages)

    def save_pages(self, pages: Sequence[int]) -> list[NDArray[np.uint8]]:
        """Copies in host memory. Their bytes do not depend on how the layers are split over cards."""
        with self._session.open():
            self._blocks.require_pages(set(pages))
            arrays = [np.empty(self.page_bytes, np.uint8) for _ in pages]
            self._blocks.read(pages, arrays)
            return arrays

    def load_pages(self, arrays: Sequence[NDArray[np.uint8]]) -> list[int]:
        """New pages, each with one reference."""
        with self._session.open():
            return self._cache.load_pages(arrays)

    def snapshot(self, sequence: int) -> NDArray[np.uint8] | None:
        """All that the sequence has at its present length besides pages of full attention, if anything."""
        with self._session.open():
            self.length(sequence)
            self._finish()
            return self._cache.snapshot(sequence) if self.needs_snapshots else None

    def resume(
        self, sequence: int, tokens: Sequence[int], pages: Sequence[int], snapshot: NDArray[np.uint8] | None
    ) -> None:
        """An empty sequence becomes one of these tokens, with references of its own to their pages. The
        tokens end where the snapshot was taken or, for a model that needs none, anywhere in the pages."""
        with self._session.open():
            if self.length(sequence):
                raise InputError(f"Sequence {sequence} cannot resume, since it is not empty.")
            self._require_in_context(len(tokens))
            if len(tokens):
                self._cache.resume(sequence, len(tokens), pages, snapshot)
            self._taken_in[sequence] = len(tokens) if self._is_recurrent else 0
            if self._ngrams:
                self._ngrams.resume(sequence, tokens)

    def trim(self) -> None:
        """Moves blocks down, and gives back the slots and the memory that are not needed."""
        with self._session.open():
            self._cache.trim()

    def chunks(self, start: int, end: int, *, overlapping: bool = False) -> list[tuple[int, int]]:
        """The steps of a prompt, as spans. They are the fewest, since each streams the misses, and of even
        size, so that none is too short to hide that. A recurrent state gets whole tiles, and with them the
        same bits for any size of step. `overlapping` is for a caller that will say that the prompt `goes_on`.
        """
        most = min(self.most_rows, self._executor.prompt_rows(end))
        unit = DELTA_TILE_TOKENS if self._is_recurrent and most >= DELTA_TILE_TOKENS else 1
        if overlapping and (stages := self._executor.stages_at_once) > 1:
            least = max(min(self._executor.least_rows, most) // unit, 1) * unit
            prompt = range(min(self._prompt_start, start) if self._under_way else start, end)
            return flowing_chunks(self._row_cost, prompt, start, stages, range(least, most + 1, unit))
        units = -(-(end - start) // unit)
        count = -(-units // (most // unit))
        return list(pairwise([*(start + unit * (units * n // count) for n in range(count)), end]))

    def expect(self, sequence: int, tokens: Sequence[int]) -> None:
        """Says which tokens the sequence's next steps will append, so that what they need from disk is read
        while the earlier ones run."""
        if self._ngrams:
            self._session.require_open()
            self._ngrams.read_ahead(sequence, self.length(sequence), tokens)

    def write_history(self, sequence: int, tokens: Sequence[int]) -> None:
        """Gives look-up the sequence's tokens, from the first up to those that a step which looks up will
        feed. Such steps add their own. No other step does, nor does a fork inherit them."""
        with self._session.open():
            self.length(sequence)
            self._require_in_context(len(tokens))
            self._executor.write_history(sequence, np.array(tokens, np.int32))
            self._history_lengths[sequence] = len(tokens)

    def logits(
        self, feeds: Sequence[Feed], mode: Mode, at_router: AtRouter | None = None, *, goes_on: bool = False
    ) -> NDArray[np.float32]:
        """[outputs, vocabulary]. `goes_on` has an effect only on a prompt's step without outputs."""
        goes_on &= mode == Mode.PROMPT and not at_router and not any(feed.outputs for feed in feeds)
        with self._session.open():
            return self._step(
                feeds, mode, lambda batch: self._executor.logits(batch, at_router), goes_on=goes_on
            )

    def sample(self, feeds: Sequence[Feed], mode: Mode, draws: Sequence[Draw]) -> list[int]:
        """A token for each output, or NO_TOKEN where its logits are not numbers."""
        self._require_draws(sum([feed.outputs for feed in feeds]), draws)
        with self._session.open():
            return self._step(feeds, mode, lambda batch: self._executor.sample(batch, draws))

    def verify(
        self, feeds: Sequence[Feed], draws: Sequence[Draw], ahead: int = 0, looks_up: bool = False
    ) -> list[Verdict]:
        """Each feed is a token and drafts of those after it, and each row has a draw. A draft is accepted
        if it is what the row before it draws, so the tokens are those that single steps would give. The
        other rows are taken back. The draft layer then makes `ahead` more, which the context must hold.
        If it `looks_up`, each sequence's history is searched too."""
        rows = 0
        for feed in feeds:
            if feed.outputs != len(feed.tokens):
                raise InputError("Verifying needs every row as an output.")
            if looks_up and self.length(feed.sequence) > self._history_lengths[feed.sequence]:
                raise InputError(f"Look-up lacks tokens of sequence {feed.sequence}. Write its history.")
            rows += feed.outputs
        self._require_draws(rows, draws)
        if ahead and not (0 < ahead < WINDOW_TOKENS and self.has_draft_layer):
            raise InputError(f"This model cannot draft {ahead} tokens.")
        mode = Mode.DECODE if rows == len(feeds) else Mode.VERIFY
        with self._session.open():
            chosen = self._step(
                feeds, mode, lambda batch: self._executor.sample(batch, draws), ahead, looks_up
            )
            return self._verdicts(feeds, chosen, rows, ahead, looks_up)

    def draft_logits(self, feeds: int) -> NDArray[np.float32]:
        """Just after a `verify` of so many feeds, those that their last drafts were chosen from."""
        with self._session.open():
            return self._executor.draft_logits(feeds)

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
        self.experts.close()
        if self._ngrams:
            self._ngrams.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _unused_number(self) -> int:
        for sequence in range(self.most_sequences):
            if sequence not in self._cache.lengths:
                return sequence
        raise InputError(f"The model was loaded with room for {self.most_sequences} sequences. Free one.")

    def _step(
        self,
        feeds: Sequence[Feed],
        mode: Mode,
        run: Callable[[Batch], _T],
        ahead: int = 0,
        looks_up: bool = False,
        goes_on: bool = False,
    ) -> _T:
        """The caller has opened the session."""
        cache, (batch, spans) = self._cache, self._checked(feeds, mode, ahead, looks_up, goes_on)
        reach = [(sequence, start, end + ahead) for sequence, start, end in spans] if ahead else spans
        if lacks_pages := not cache.owns(reach):
            cache.make_room(reach)
            self._require_rows(batch)
        try:
            for sequence, start, end in spans if self._is_recurrent else ():
                self._taken_in[sequence] = end if mode == Mode.PROMPT else start
            if lacks_pages:
                cache.extend(reach)
            cache.publish()
            result = run(self._ngrams.with_rows(batch) if self._ngrams else batch)
            self._session.watch.check()
            self._session.backend.raise_faults()
            allow_interrupt()  # now, while no page has slid away and the step can be taken back
        except BaseException:
            self._take_back(spans)
            raise
        cache.advance(spans)
        if goes_on:
            self._prompt_start = self._prompt_start if self._under_way else spans[0][1]
            self._under_way.append(spans)
        else:
            self._under_way.clear()
        return result

    def _verdicts(
        self, feeds: Sequence[Feed], chosen: list[int], rows: int, ahead: int, looks_up: bool
    ) -> list[Verdict]:
        """From all that the executor has sampled. It takes the rejected rows back."""
        verdicts: list[Verdict] = []
        first = rejected = 0
        match = drafts_end = rows + ahead * len(feeds)
        for n, feed in enumerate(feeds):
            end = first + feed.outputs
            tokens, matched = chosen[first:end], chosen[match] if looks_up else 0
            if feed.outputs > 1:
                del tokens[accepted(feed.tokens, tokens) :]
            drafts = [max(each, 0) for each in chosen[rows + n : drafts_end : len(feeds)]] if ahead else []
            following = chosen[match + 1 : match + MATCH_WORDS] if matched else []
            verdicts.append(Verdict(tokens, drafts, matched, following))
            if (lost := feed.outputs - len(tokens)) or ahead:
                self._cut(feed.sequence, self._cache.lengths[feed.sequence] - lost)
                rejected |= (1 << end) - (1 << end - lost)
            if looks_up:
                self._history_lengths[feed.sequence] = self._cache.lengths[feed.sequence]
            first, match = end, match + MATCH_WORDS
        if rejected:
            self._executor.take_back(rejected)
        return verdicts

    def _cut(self, sequence: int, tokens: int) -> int:
        kept = tokens if self._cache.reaches(sequence, tokens) and tokens >= self._taken_in[sequence] else 0
        self._cache.cut(sequence, kept)
        self._taken_in[sequence] = min(kept, self._taken_in[sequence])
        return kept

    def _finish(self) -> None:
        """The steps that are under way, before anything keeps what they write."""
        if self._under_way:
            with self._session.open() as backend:
                try:
                    self._executor.finish()
                    self._session.watch.check()
                    backend.raise_faults()
                except BaseException:
                    self._take_back(())
                    raise
                self._under_way.clear()

    def _take_back(self, spans: Sequence[Span]) -> None:
        """With those that are under way."""
        for sequence, start, _ in chain(spans, *self._under_way):
            self.commit(sequence, min(start, self.length(sequence)))
        self._under_way.clear()

    def _checked(
        self, feeds: Sequence[Feed], mode: Mode, ahead: int, looks_up: bool, goes_on: bool
    ) -> tuple[Batch, list[Span]]:
        positions: list[int] = []
        spans: list[Span] = []
        rows = 0
        for feed in feeds:
            start, count = self.length(feed.sequence), len(feed.tokens)
            if not count or not 0 <= feed.outputs <= count:
                raise InputError(f"A feed of {count} tokens cannot have {feed.outputs} outputs.")
            if not 0 <= min(feed.tokens) <= max(feed.tokens) < self.vocabulary:
                raise InputError(f"There are tokens that are not among the model's {self.vocabulary:,}.")
            self._require_in_context(start + count + ahead)
            positions.append(start)
            spans.append((feed.sequence, start, start + count))
            rows += count
        if not feeds or (len(feeds) > 1 and len({feed.sequence for feed in feeds}) < len(feeds)):
            raise InputError("A step needs at least one feed, and at most one for each sequence.")
        batch = Batch(mode, feeds, positions, rows, None, ahead, goes_on, looks_up)
        self._require_rows(batch)
        return batch, spans

    def _require_draws(self, outputs: int, draws: Sequence[Draw]) -> None:
        if not 0 < len(draws) == outputs <= WINDOW_TOKENS:
            raise InputError(f"Sampling needs from 1 to {WINDOW_TOKENS} outputs, and a draw for each.")

    def _require_rows(self, batch: Batch) -> None:
        mode = batch.mode
        most = (
            len(batch.feeds)
            if mode == Mode.DECODE
            else WINDOW_TOKENS
            if mode == Mode.VERIFY
            else self.most_rows
        )
        if batch.rows > most:
            raise InputError(f"This {mode.name.lower()} step takes {most:,} tokens, not {batch.rows:,}.")

    def _require_in_context(self, length: int) -> None:
        if length > self.context:
            raise InputError(f"A sequence would have {length:,} tokens, and the context is {self.context:,}.")
