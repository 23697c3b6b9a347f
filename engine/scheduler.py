"""Runs several requests on one compiled model: which gets the next step, and which gets memory.

    scheduler.add(Request(prompt_ids, max_tokens=100))
    while scheduler.is_busy:
        for request, token_or_error in scheduler.step():
            ...

All of a prompt but its last token is *read*, in chunks. That token and the answer's are *decoded*, together
with those of other requests. So a prompt that is sent again gets the same bits from what was kept of it.

With drafts a pass may decide several tokens. They are still given one at a time, so that a request which ends
at one of them keeps none of the later ones.
"""

import time
from bisect import insort
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import count
from operator import attrgetter
from typing import NamedTuple, TypeVar

from strata_compile.engine.conversations import Conversations
from strata_compile.engine.cuts import snapshot_cuts
from strata_compile.engine.decoder import (
    NoMemoryError,
    NotNumbersError,
    OnStep,
    Request,
    Result,
    check_request,
    most_tokens,
)
from strata_compile.engine.drafts.drafter import Drafter
from strata_compile.engine.drafts.guesses import Guesses
from strata_compile.engine.draws import Draws
from strata_compile.engine.grammar import GrammarError
from strata_compile.engine.sampling import GREEDY, Sampling
from strata_compile.formats.graph.memory import DELTA_TILE_TOKENS
from strata_compile.formats.kernels.batch import NO_TOKEN, Mode
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.plans.draft_sources import DraftSource
from strata_compile.runtime.host.interrupts import uninterrupted
from strata_compile.runtime.model.language_model import CacheFullError, LanguageModel
from strata_compile.runtime.model.steps import Draw, Feed

_T = TypeVar("_T")
# Of a chunk that others wait for. One that streams the misses takes long however short it is.
_SHARED_ROWS, _SHARED_STREAMING_ROWS = 512, 2048
# Between snapshots. A card reads so many tokens in some ten times as long as it takes to copy a state.
_PROMPT_SPACING, _CPU_PROMPT_SPACING, _ANSWER_SPACING = 4096, 1024, 1024
_FOLLOWED_TOKENS = 256  # a request waits for another that has yet to read so many of the same tokens
_SETTLING_STEPS = 256
_BY_AGE = attrgetter("number")


class _Stretch(NamedTuple):
    """Of a prompt. Its mode does not depend on the chunks that it is read in, so nor do its bits."""

    end: int
    mode: Mode
    has_snapshot: bool


class _Task:
    """A request, and how far it has come."""

    def __init__(
        self, request: Request, number: int, context: int, vocabulary: int, guesses: Guesses
    ) -> None:
        self.request, self.number, self.tokens = request, number, list(request.prompt)
        self.most_tokens = len(self.tokens) + most_tokens(request, context)
        self.draws, self.guesses = Draws(request, vocabulary), guesses
        self.sequence, self.unread, self.was_opened = -1, deque[_Stretch](), False
        self.snapshot_at = 0  # the latest length that has one
        self.turn_s = 0.0  # its place in line for reading
        self.decided = deque[int]()  # tokens that are still to be given. All but the last were drafts

    @property
    def has_answered(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)


class Scheduler:
    """A `Decoder`. Each prompt that is being read, and all the answers together, get equal shares of time.

    When memory runs out the oldest request goes on, so every request ends.
    """

    remark: str | None = None

    def __init__(
        self,
        lm: LanguageModel,
        conversations: Conversations,
        closers: Collection[int] = (),
        *,
        snapshots: bool = True,
        draft: DraftSource = "off",
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`closers` are the tokens that end a message. Without `snapshots` no prompt is cut for them."""
        self.experts, self.vocabulary, self.parallel = lm.experts, lm.vocabulary, lm.most_sequences
        self.context, self.context_limit = lm.context, lm.context_limit
        self._lm, self._conversations, self._closers, self._clock = lm, conversations, closers, clock
        self._snapshots = snapshots and lm.needs_snapshots
        self._drafter = Drafter(draft, has_layer=lm.has_draft_layer)
        self._giving = list[_Task]()  # those that have decided tokens
        self._tasks, self._numbers = dict[Request, _Task](), count()
        # Each task is in one of these. The finished are ended later, so that their last token need not wait.
        self._waiting, self._reading = list[_Task](), list[_Task]()
        self._decoding, self._finished = list[_Task](), list[_Task]()
        self._may_admit, self._lacks_memory = False, False
        # Time is shared by start-time fair queuing: the least `turn_s` goes next, and grows by what it took.
        self._now_s = self._decoding_turn_s = 0.0
        self._decoded_steps = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def add(self, request: Request) -> None:
        check_request(request, self)
        task = _Task(request, next(self._numbers), self.context, self.vocabulary, self._drafter.guesses())
        self._tasks[request], self._may_admit = task, True
        self._waiting.append(task)

    def step(self, on_step: OnStep | None = None) -> list[Result]:
        if self._giving:
            return self._give()
        while self._finished:
            self.end(self._finished[0].request)
        if self._may_admit and (failed := self._admit()):
            return failed
        if not self._reading:
            self._decoding_turn_s = self._now_s
            return self._decode(on_step) if self._decoding else []
        task, start = min(self._reading, key=attrgetter("turn_s")), self._clock()
        if self._decoding and self._decoding_turn_s <= task.turn_s:
            self._now_s = max(self._now_s, self._decoding_turn_s)
            results = self._decode(on_step)
            self._decoding_turn_s = self._now_s + self._clock() - start
        else:
            self._now_s = task.turn_s
            results = self._attempt([task], lambda: self._read(task, on_step))
            task.turn_s += self._clock() - start
            if task not in self._reading:  # the next prompt follows it, or short ones would always be first
                self._now_s = min(each.turn_s for each in (task, *self._reading))
        return results

    @uninterrupted()
    def end(self, request: Request) -> None:
        if task := self._tasks.pop(request, None):
            self._release(task, keep=True)

    def warm_up(self) -> None:
        lm, sequence = self._lm, self._with_room(self._lm.new_sequence)
        try:
            if self.context > 1:
                self._with_room(lambda: lm.logits([Feed(sequence, [0], outputs=0)], Mode.PROMPT))
            lm.write_history(sequence, [0])
            for sampling in (GREEDY, Sampling(temperature=1))[: self.context - 1]:
                draws = [Draws(Request([0], 1, sampling), self.vocabulary).draw]
                verdicts = self._with_room(lm.verify, [Feed(sequence, [0])], draws, 0, self._drafter.looks_up)
                if verdicts[0].tokens == [NO_TOKEN]:
                    raise NotNumbersError
        finally:
            lm.free(sequence)

    def kept_tokens(self) -> Mapping[str, int]:
        usage = self._conversations.usage()
        return {"card": usage.card_tokens, "ram": usage.host_tokens, "disk": usage.disk_tokens}

    def close(self) -> None:
        """Ends every request, and closes the conversations. The model stays open."""
        try:
            for request in list(self._tasks):
                self.end(request)
        finally:
            self._conversations.close()

    def _running(self) -> list[_Task]:
        return [*self._reading, *self._decoding]

    def _admit(self) -> list[Result]:
        """In order of age. One that lacks memory is not overtaken."""
        for task in list(self._waiting):
            if self._lacks_memory or len(self._running()) == self.parallel:
                break
            if not self._follows_another(task) and (failed := self._attempt([task], self._open, task)):
                return failed
        self._may_admit = False
        return []

    def _follows_another(self, task: _Task) -> bool:
        for other in self._reading:
            end = self._lm.length(other.sequence) + _FOLLOWED_TOKENS
            is_near = other.request.owner == task.request.owner and end < len(task.tokens)
            if is_near and other.tokens[:end] == task.tokens[:end]:
                return True
        return False

    @uninterrupted()
    def _open(self, task: _Task) -> None:
        lm, request, tokens = self._lm, task.request, task.tokens
        for other in self._running():
            if other.request.owner == request.owner:
                self._keep(other, snapshot=False)
        task.sequence, reused = self._with_room(self._conversations.open, request.owner, tokens[:-1])
        request.is_running = True
        self._with_room(lm.reserve, task.sequence, len(tokens))
        self._conversations.settle()
        lm.expect(task.sequence, tokens[reused:])
        if self._drafter.looks_up:
            lm.write_history(task.sequence, tokens)
        if not task.was_opened:
            request.reused_tokens, task.was_opened = reused, True
        task.unread, task.snapshot_at, task.turn_s = self._stretches(tokens, reused), reused, self._now_s
        self._waiting.remove(task)
        (self._reading if task.unread else self._decoding).append(task)

    def _stretches(self, tokens: list[int], start: int) -> deque[_Stretch]:
        lm, end, stretches = self._lm, len(tokens) - 1, deque[_Stretch]()
        spacing = _CPU_PROMPT_SPACING if self.experts.backend == "cpu" else _PROMPT_SPACING
        spacing = max(spacing, min(lm.overlapping_tokens, 4 * spacing))  # the stages empty at a snapshot
        if lm.streams_misses:
            spacing += -spacing % lm.most_rows
        cuts = snapshot_cuts(tokens, start, end, self._closers, spacing) if self._snapshots else []
        for cut in sorted({*cuts, end} - {start}):
            mode = Mode.VERIFY if cut - start <= WINDOW_TOKENS else Mode.PROMPT
            stretches.append(_Stretch(cut, mode, cut in cuts))
            start = cut
        return stretches

    def _read(self, task: _Task, on_step: OnStep | None) -> None:
        lm, stretch = self._lm, task.unread[0]
        start, end, is_alone = lm.length(task.sequence), stretch.end, len(self._running()) == 1
        if stretch.mode == Mode.PROMPT:
            self._with_room(lm.reserve, task.sequence, len(task.tokens))  # which may lower `most_rows`
            end = lm.chunks(start, self._furthest(task, start, end), overlapping=is_alone)[0][1]
        if on_step:
            on_step(False)
        feeds = [Feed(task.sequence, task.tokens[start:end], outputs=0)]
        self._with_room(lambda: lm.logits(feeds, stretch.mode, goes_on=is_alone and end < stretch.end))
        self._may_admit = bool(self._waiting)
        if end == stretch.end:
            task.unread.popleft()
            if stretch.has_snapshot:
                self._keep(task, snapshot=True)
            if not task.unread:
                self._reading.remove(task)
                self._decoding.append(task)

    def _furthest(self, task: _Task, start: int, end: int) -> int:
        """While an answer or a short prompt waits, chunks are short. They are even, in whole tiles."""
        lm = self._lm
        rows = _SHARED_STREAMING_ROWS if lm.streams_misses else _SHARED_ROWS
        others = (each for each in self._running() if each is not task)
        if all(len(each.tokens) - lm.length(each.sequence) > rows for each in others):
            return end
        size = -(-(end - start) // -(-(end - start) // rows))
        return min(end, start + size + -size % DELTA_TILE_TOKENS)

    def _decode(self, on_step: OnStep | None) -> list[Result]:
        tasks = self._decoding.copy()
        if on_step:
            on_step(any(task.has_answered for task in tasks))
        return self._attempt(tasks, self._pass, tasks) or self._give()

    def _pass(self, tasks: list[_Task]) -> None:
        lm, drafter = self._lm, self._drafter
        self._decoded_steps += 1
        if not self._decoded_steps % _SETTLING_STEPS and lm.displaces_experts:
            self._conversations.settle()  # since answers have grown, or long ones have ended
        for task in tasks if self._snapshots else ():
            if len(task.tokens) > task.snapshot_at + _ANSWER_SPACING:
                self._keep(task, snapshot=True)
        if not drafter.is_on:
            return self._sample(tasks)
        if drafter.may_draft(guesses := [task.guesses for task in tasks]):
            offers, ahead = drafter.choose(guesses, [t.most_tokens - len(t.tokens) for t in tasks])
            if ahead or any(offers):
                with suppress(CacheFullError):  # nobody is to wait or fail for the sake of a guess
                    return self._verify(tasks, offers, ahead)
        return self._verify(tasks, None, 0)

    def _sample(self, tasks: list[_Task]) -> None:
        feeds = [Feed(task.sequence, task.tokens[-1:]) for task in tasks]
        draws = [task.draws.single() for task in tasks]
        for n, token in enumerate(self._with_room(self._lm.sample, feeds, Mode.DECODE, draws)):
            tasks[n].decided.append(token)
        self._giving = tasks

    def _verify(self, tasks: list[_Task], offers: Sequence[list[int]] | None, ahead: int) -> None:
        """The card stands idle between two passes, so an answer without drafts does as little as it can."""
        feeds: list[Feed] = []
        draws: list[Draw] = []
        for n, task in enumerate(tasks):
            tokens = task.tokens[-1:]
            if offers and offers[n]:
                drafts, own = task.draws.window(offers[n])
                tokens += drafts
                draws += own
            else:
                draws.append(task.draws.single())
            feeds.append(Feed(task.sequence, tokens, len(tokens)))
            if ahead:
                ahead = min(ahead, self.context + 1 - len(task.tokens) - len(tokens))
        drafter, start = self._drafter, time.perf_counter()
        verdicts = self._with_room(self._lm.verify, feeds, draws, ahead, drafter.looks_up)
        drafter.paces[len(tasks)].note(len(draws) - len(tasks), ahead, time.perf_counter() - start)
        for n, task in enumerate(tasks):
            task.request.drafted_tokens += feeds[n].outputs - 1
            task.decided += verdicts[n].tokens
            task.guesses.take(verdicts[n])
        self._giving = tasks

    def _give(self) -> list[Result]:
        results: list[Result] = []
        tasks, self._giving = self._giving, []
        for task in tasks:
            if (token := task.decided.popleft()) == NO_TOKEN:
                results += self._fail([task], NotNumbersError())
                continue
            task.tokens.append(token)
            task.request.accepted_tokens += bool(task.decided)
            try:
                task.draws.take(token)
            except GrammarError as error:
                self.end(task.request)
                results.append((task.request, error))
                continue
            results.append((task.request, token))
            if len(task.tokens) >= task.most_tokens or task.request.is_complete:
                self._decoding.remove(task)
                self._finished.append(task)
            elif task.decided:
                self._giving.append(task)
        return results

    def _with_room(self, take: Callable[..., _T], *arguments: object) -> _T:
        """Each failure parks twice as much as the last, since a try may itself bring pages back."""
        batches, has_idle = 1, True
        while True:
            try:
                return take(*arguments)
            except CacheFullError:
                if not (has_idle and self._conversations.make_room()):
                    raise
                has_idle = all(self._conversations.make_room() for _ in range(batches - 1))
                batches *= 2

    def _attempt(self, tasks: list[_Task], work: Callable[..., None], *arguments: object) -> list[Result]:
        """Gives the errors of those that the work has ended. What lacked memory is tried at a later step."""
        try:
            try:
                work(*arguments)
            except CacheFullError as error:
                return self._give_way(tasks[0], error)
        except Exception as error:
            return self._fail(tasks, error)
        return []

    def _give_way(self, task: _Task, error: CacheFullError) -> list[Result]:
        """No idle conversation is left on the card. A new request waits, or the youngest is parked."""
        running, is_new = self._running(), task in self._waiting
        if not any(other is not task for other in running):
            del self._tasks[task.request]
            self._release(task, keep=not is_new)
            wanted = f"There is no memory for a sequence of {len(task.tokens):,} tokens, even alone."
            return [(task.request, NoMemoryError(f"{wanted} {error}"))]
        parked = task if is_new else max(running, key=_BY_AGE)
        self._release(parked, keep=not is_new)
        insort(self._waiting, parked, key=_BY_AGE)
        self._lacks_memory = True  # until another one ends
        return []

    def _fail(self, tasks: list[_Task], error: Exception) -> list[Result]:
        """What was kept may be the cause, or may have been spoilt."""
        for task in tasks:
            self._tasks.pop(task.request, None)
            with suppress(Exception):  # a lost card fails everything, and the first error is the cause
                self._release(task, keep=False)
        with suppress(Exception):
            self._conversations.clear()
        return [(task.request, error) for task in tasks]

    @uninterrupted()
    def _release(self, task: _Task, *, keep: bool) -> None:
        for tasks in (self._waiting, self._reading, self._decoding, self._giving, self._finished):
            if task in tasks:
                tasks.remove(task)
        self._may_admit, self._lacks_memory = True, False
        if task.request.is_running:
            task.request.is_running = False
            try:
                if keep:
                    if self._lm.length(task.sequence) >= len(task.tokens):  # drafts that were never given
                        self._lm.commit(task.sequence, len(task.tokens) - 1)
                    self._keep(task, snapshot=self._snapshots)
            finally:
                self._lm.free(task.sequence)

    def _keep(self, task: _Task, *, snapshot: bool) -> None:
        length = self._lm.length(task.sequence)
        self._conversations.keep(task.request.owner, task.sequence, task.tokens[:length], snapshot=snapshot)
        if snapshot:
            task.snapshot_at = length
