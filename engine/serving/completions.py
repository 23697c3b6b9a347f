"""The life of one request for a completion, from its body to its last byte or its client's leaving."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from strata_compile.engine import decoder
from strata_compile.engine.prompt import PromptTooLongError
from strata_compile.engine.serving.errors import ApiError, as_api_error, shutting_down, too_long
from strata_compile.engine.serving.metrics import Outcome
from strata_compile.engine.serving.replies import Reply
from strata_compile.engine.serving.requests import ChatRequest, Request
from strata_compile.engine.serving.worker import Job, Worker

_LEAST_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 2**20, 32
_ENCODERS = 4  # so that a long text, or a template that runs away, holds up neither the loop nor the others


class Completions:
    def __init__(self, worker: Worker, model: str, queue: int) -> None:
        self._worker, self._model, self._queue = worker, model, queue
        self._body_bytes = max(_LEAST_BODY_BYTES, _BODY_BYTES_PER_TOKEN * worker.context)
        self._encoding = 0
        self._encoder = ThreadPoolExecutor(_ENCODERS, "tokenizer")

    def response(self, kind: type[Request], owner: str) -> Response:
        return _Deferred(lambda scope, receive, send: self._exchange(kind, owner, scope, receive, send))

    async def _exchange(
        self, kind: type[Request], owner: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        outcome: Outcome
        try:
            body = await self._body(HttpRequest(scope, receive))
            request = await asyncio.to_thread(kind.parse, body, self._worker.context)
            outcome = await _while_connected(self._admit(request, owner, scope, receive, send), receive)
        except (ClientDisconnect, asyncio.CancelledError):  # the second: it had stopped reading at shutdown
            outcome = "abandoned"
        except Exception as error:
            refusal = as_api_error(error)
            outcome = "failed" if refusal.status >= 500 else "refused"
            await refusal.response()(scope, receive, send)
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

    async def _admit(
        self, request: Request, owner: str, scope: Scope, receive: Receive, send: Send
    ) -> Outcome:
        # A client that is slow to read a finished answer holds no place.
        if self._encoding + self._worker.open_jobs() >= self._worker.parallel + self._queue:
            message = f"The model is busy, and the queue of {self._queue:,} is full. Try again shortly."
            raise ApiError(429, "queue_full", message, headers={"Retry-After": "1"})
        self._encoding += 1
        try:
            job = await self._job(request, owner)
        finally:
            self._encoding -= 1
        self._worker.submit(job)
        try:
            return await self._answer(request, job, scope, receive, send)
        finally:
            self._worker.withdraw(job)

    async def _job(self, request: Request, owner: str) -> Job:
        tokenizer, context = self._worker.tokenizer, self._worker.context
        try:
            prompt = await asyncio.wrap_future(self._encoder.submit(request.encode, tokenizer, context))
        except PromptTooLongError as error:
            raise too_long(error, request.prompt_name) from None
        limit, sampling = request.limit() or context, request.sampling(tokenizer.sampling)
        return Job(decoder.Request(prompt.ids, limit, sampling, owner), request.stop, prompt.phase)

    async def _answer(
        self, request: Request, job: Job, scope: Scope, receive: Receive, send: Send
    ) -> Outcome:
        reply = Reply(self._model, job, chat=isinstance(request, ChatRequest))
        first = await job.next_piece()  # before the headers, so that a failure in the prompt has a status
        if not request.stream:
            await JSONResponse(await reply.whole(first))(scope, receive, send)
            return "finished"
        events = reply.events(first, request.stream_options.include_usage)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
        return "failed" if reply.failed else "finished"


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
