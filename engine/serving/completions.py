"""The life of one request, from its body to its last byte or its client's leaving."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from strata_compile.engine.decoder import Request
from strata_compile.engine.grammar import Grammar
from strata_compile.engine.prompt import EncodedPrompt, PromptTooLongError
from strata_compile.engine.serving.errors import ApiError, as_api_error, shutting_down, too_long
from strata_compile.engine.serving.fields import Document, Object
from strata_compile.engine.serving.inbox import Inbox
from strata_compile.engine.serving.metrics import Outcome
from strata_compile.engine.serving.reply import Body, Reply, Run
from strata_compile.engine.serving.request_log import remark
from strata_compile.engine.serving.task import Task
from strata_compile.engine.serving.tokens import Tokens
from strata_compile.engine.serving.worker import Job, Worker
from strata_compile.engine.tools.grammar import grammar_for

_LEAST_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 2**20, 32
_ENCODERS = 4  # so that a long text, or a template that runs away, holds up neither the loop nor the others
_COUNTED_CONTEXTS = 4  # a tokenizer takes much memory, so even a text that is only counted has a limit
_Parsed = TypeVar("_Parsed", bound=Object)


class Completions:
    def __init__(self, worker: Worker, model: str, queue: int, sampling: Mapping[str, float]) -> None:
        self._worker, self._model, self._queue, self._sampling = worker, model, queue, sampling
        self._most_counted = _COUNTED_CONTEXTS * worker.context
        self.tokens = Tokens(worker.tokenizer, worker.vocabulary, self._most_counted)
        self._body_bytes = max(_LEAST_BODY_BYTES, _BODY_BYTES_PER_TOKEN * worker.context)
        self._encoding = 0
        self._encoder = ThreadPoolExecutor(_ENCODERS, "tokenizer")

    def response(self, kind: type[Body], owner: str) -> Response:
        return _Deferred(lambda scope, receive, send: self._exchange(kind, owner, scope, receive, send))

    async def without_the_model(
        self, http: HttpRequest, kind: type[_Parsed], answer: Callable[[_Parsed], Document]
    ) -> Response:
        def respond(body: bytes) -> Response:
            return JSONResponse(answer(kind.parse(body, self._worker.context)))

        try:
            return await asyncio.wrap_future(self._encoder.submit(respond, await self._body(http)))
        except PromptTooLongError:
            message = f"The text is too long to count. The context has {self._worker.context:,} tokens."
            return ApiError(400, "context_length_exceeded", message).response(http.scope)
        except Exception as error:
            return as_api_error(error).response(http.scope)

    def count_tokens(self, body: Body) -> Document:
        """Also beyond the context, since a client asks in order to learn how much to drop."""
        return {"input_tokens": len(body.task().encode(self._worker.tokenizer, self._most_counted).ids)}

    async def _exchange(
        self, kind: type[Body], owner: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        outcome: Outcome
        try:
            sent = await self._body(HttpRequest(scope, receive))
            body = await asyncio.to_thread(kind.parse, sent, self._worker.context)
            outcome = await _while_connected(self._admit(body, owner, scope, receive, send), receive)
        except (ClientDisconnect, asyncio.CancelledError):  # the second: it had stopped reading at shutdown
            outcome = "abandoned"
        except Exception as error:
            outcome = _outcome_of(refusal := as_api_error(error))
            await refusal.response(scope)(scope, receive, send)
        self._worker.metrics.count_request(outcome)

    async def _body(self, http: HttpRequest) -> bytes:
        # A web page may send other types to any address, loopback included, without the browser asking.
        if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "unsupported_media_type", "Send the header Content-Type: application/json.")
        self._require_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for part in http.stream():
                body += part
                self._require_size(len(body))
        except asyncio.CancelledError:  # the server has waited long enough for the rest
            raise shutting_down() from None
        return bytes(body)

    def _require_size(self, size_bytes: int) -> None:
        if size_bytes > self._body_bytes:
            raise ApiError(
                413, "body_too_large", f"The body is over the limit of {self._body_bytes:,} bytes."
            )

    async def _admit(self, body: Body, owner: str, scope: Scope, receive: Receive, send: Send) -> Outcome:
        task, worker, inbox = body.task(), self._worker, Inbox()
        self._require_places(task.choices)
        self._encoding += task.choices
        try:
            prompt, grammar = await asyncio.wrap_future(self._encoder.submit(self._prepare, task))
        finally:
            self._encoding -= task.choices
        jobs = []
        try:
            for choice in range(task.choices):
                sampling = task.sampling_of(choice, worker.tokenizer.sampling, self._sampling)
                limit = task.max_tokens or worker.context
                request = Request(prompt.ids, limit, sampling, owner, grammar, task.logprobs)
                jobs.append(Job(request, task.stops, prompt, inbox, choice))
                worker.submit(jobs[-1])
            reply = body.reply(Run(self._model, self.tokens, task, jobs))
            try:
                if body.stream:
                    return await _stream(reply, inbox, scope, send)
                async for _ in _followed(reply, inbox):
                    pass
            finally:
                remark(scope, reply.summary())
            await JSONResponse(reply.whole())(scope, receive, send)
            return "finished"
        finally:
            for job in jobs:
                worker.withdraw(job)

    def _require_places(self, count: int) -> None:
        """A client that is slow to read a finished answer holds none."""
        if count > (places := self._worker.parallel + self._queue):
            message = f"`n` is {count}, and --parallel and --queue leave room for {places}."
            raise ApiError(400, "invalid_value", message, param="n")
        if self._encoding + self._worker.open_jobs() + count > places:
            message = f"The model is busy, and the queue of {self._queue:,} is full. Try again shortly."
            raise ApiError(429, "queue_full", message, headers={"Retry-After": "1"})

    def _prepare(self, task: Task) -> tuple[EncodedPrompt, Grammar | None]:
        try:
            prompt = task.encode(self._worker.tokenizer, self._worker.context)
        except PromptTooLongError as error:
            raise too_long(error, task.prompt_name) from None
        if task.logprobs is not None:
            self.tokens.prepare()
        rules = grammar_for(
            prompt, schema=task.schema, tool_choice=task.tools.choice, parallel=task.tools.parallel
        )
        return prompt, None if rules is None else self._worker.grammars.compile(rules)


def _outcome_of(refusal: ApiError) -> Outcome:
    return "failed" if refusal.status >= 500 else "refused"


async def _followed(reply: Reply, inbox: Inbox) -> AsyncIterator[str]:
    """The events of all the pieces that are waiting, again and again."""
    taken = await inbox.take()
    reply.on_start()  # now that the reused tokens are known
    while True:
        for choice, pieces in taken.items():
            reply.add(choice, pieces)
        yield reply.take_events()
        if reply.is_finished:
            return
        await inbox.rest()
        taken = await inbox.take()


async def _stream(reply: Reply, inbox: Inbox, scope: Scope, send: Send) -> Outcome:
    outcome: Outcome = "finished"
    writes = _followed(reply, inbox)
    first = await anext(writes)  # before the headers, so that a failure in the prompt has a status

    async def events() -> AsyncIterator[str]:
        nonlocal outcome
        yield first
        try:
            async for write in writes:
                if write:
                    yield write
        except Exception as error:  # too late for a status
            outcome = _outcome_of(refusal := as_api_error(error))
            remark(scope, str(refusal))
            reply.on_error(refusal)
            yield reply.take_events()

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    await StreamingResponse(events(), 200, headers, "text/event-stream").stream_response(send)
    return outcome


class _Deferred(Response):
    """Gives its function the connection. A plain handler never learns that its client has left."""

    def __init__(self, exchange: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._exchange = exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._exchange(scope, receive, send)


async def _while_connected(work: Coroutine[None, None, Outcome], receive: Receive) -> Outcome:
    async def until_disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(until_disconnected())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else "abandoned"
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working])  # so that its job is withdrawn before it counts as abandoned
