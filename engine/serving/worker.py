"""The one thread that runs the model, and the queue before it."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

from strata_compile.engine.generator import Generator, Piece
from strata_compile.engine.hits import HitCounter
from strata_compile.engine.prompt import EncodedPrompt
from strata_compile.engine.sampling import Sampling
from strata_compile.engine.serving.errors import ApiError, failure, shutting_down
from strata_compile.engine.serving.metrics import Metrics
from strata_compile.formats.errors import StrataError
from strata_compile.runtime.experts import session_of

_log = logging.getLogger(__name__)


class Job:
    """A request on its way from the event loop to the worker, and its pieces on the way back."""

    def __init__(
        self, prompt: EncodedPrompt, max_tokens: int, sampling: Sampling, stops: Sequence[str]
    ) -> None:
        self.prompt, self.phase = prompt.ids, prompt.phase
        self.max_tokens, self.sampling, self.stops = max_tokens, sampling, stops
        self.wanted = True
        self.reused_tokens = 0
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Piece | ApiError] = asyncio.Queue()

    def deliver(self, result: Piece | ApiError) -> None:
        """It never waits, so a slow reader does not hold the model."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)

    async def next_piece(self) -> Piece:
        result = await self._results.get()
        if isinstance(result, ApiError):
            raise result
        return result


class Worker:
    """Answers jobs in the order of their arrival, within a `with` block."""

    def __init__(self, generator: Generator) -> None:
        self.metrics = Metrics()
        self.context, self.tokenizer = generator.decoder.context, generator.tokenizer
        self.broken: str | None = None  # why the model has not run since a failure
        self._generator, self._experts = generator, generator.decoder.experts
        self._told_of_files = False
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self._stopping = False
        self._changed = threading.Condition()
        self._ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self.metrics.waiting.set_function(lambda: len(self._waiting))
        self.metrics.running.set_function(lambda: self._running is not None)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self._ready.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()
        self._thread.join()

    def is_healthy(self) -> bool:
        """Any thread may ask, but not the event loop: a model file that has a new date is read again."""
        try:
            session_of(self._experts).watch.check()
        except StrataError as error:
            if not self._told_of_files:
                self._told_of_files = True
                _log.error("error: %s", str(error))
            return False
        return not self.broken

    def open_jobs(self) -> int:
        """Those that wait for the model or have it, and are still wanted."""
        with self._changed:
            return sum(job.wanted for job in filter(None, [self._running, *self._waiting]))

    def submit(self, job: Job) -> None:
        self._generator.check(job.prompt)
        with self._changed:
            if self._stopping:
                raise shutting_down()
            self._waiting.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> None:
        """Work on it ends with the chunk or the token in hand."""
        with self._changed:
            job.wanted = False
            if job in self._waiting:
                self._waiting.remove(job)

    def stop(self) -> None:
        """Fails every job, and takes no more."""
        with self._changed:
            self._stopping = True
            for job in filter(None, [self._running, *self._waiting]):
                self.withdraw(job)
                job.deliver(shutting_down())
            self._changed.notify()

    def ends_within(self, seconds: float) -> bool:
        """After `stop`, which lets the chunk in hand finish."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._warm_up()
        except Exception as error:
            self._ready.set_exception(error)
            return
        self._ready.set_result(None)
        while job := self._take():
            result = self._attempt(job)
            self._running = None
            if result:  # only now, so that a client finds its request in the metrics
                job.deliver(result)
            del job, result  # or they would last through the wait

    def _take(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopping)
            self._running = None if self._stopping else self._waiting.popleft()
            return self._running

    def _attempt(self, job: Job) -> Piece | ApiError | None:
        try:
            last = self._answer(job)
            self._experts.check()  # also of an abandoned job, whose fault would otherwise fail the next
        except Exception as error:
            failed = failure(error)
        else:
            self.broken = None
            return last
        _log.error("error: a request failed: %s", str(failed))
        self._recover()
        return failed

    def _answer(self, job: Job) -> Piece | None:
        """Delivers all pieces but the last, which it returns if the job gets so far."""
        session_of(self._experts).watch.check()  # before a long prompt. The decoder checks each token
        start = time.perf_counter()
        pieces = self._generator.generate(
            job.prompt, job.max_tokens, job.sampling, job.stops, phase=job.phase, wanted=lambda: job.wanted
        )
        if (piece := next(pieces, None)) is None:
            return None
        job.reused_tokens = self._generator.decoder.reused_tokens
        self.metrics.prompt_seconds.inc(time.perf_counter() - start)
        self.metrics.prompt_tokens.inc(len(job.prompt))
        self.metrics.cached_tokens.inc(job.reused_tokens)
        self.metrics.completion_tokens.inc()
        counter = HitCounter(self._experts)
        while job.wanted and not piece.ending:
            job.deliver(piece)
            start = time.perf_counter()
            piece = next(pieces)
            self.metrics.decode_seconds.inc(time.perf_counter() - start)
            self.metrics.completion_tokens.inc()
        self.metrics.count_experts(*counter.hits_and_misses())
        return piece if piece.ending else None

    def _recover(self) -> None:
        """Starts afresh, and learns whether the fault was the request's alone. A lost card stays lost."""
        with suppress(Exception):
            self._experts.check()  # what else the failed request left
        try:
            self._warm_up()
        except Exception as error:
            self.broken = str(failure(error))
        else:
            self.broken = None

    def _warm_up(self) -> None:
        self._generator.warm_up()
        self._experts.check()
