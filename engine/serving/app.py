"""The routes, and who may use them."""

import hashlib
import hmac
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from strata_compile.engine.serving.access import Allowed, LocalOnly
from strata_compile.engine.serving.anthropic_messages import MessagesBody
from strata_compile.engine.serving.completions import Completions
from strata_compile.engine.serving.errors import ApiError, as_api_error
from strata_compile.engine.serving.openai_chat import ChatBody, TextBody
from strata_compile.engine.serving.openai_responses import ResponsesBody
from strata_compile.engine.serving.page.routes import page_routes
from strata_compile.engine.serving.request_log import RequestLog
from strata_compile.engine.serving.tokens import DetokenizeBody, TokenizeBody
from strata_compile.engine.serving.worker import Worker

_ROUTES = (
    "This server answers GET /v1/models, and POST /v1/chat/completions, /v1/completions, /v1/messages, "
    "/v1/responses, /tokenize and /detokenize. Its page to chat on is at /."
)


def make_app(
    worker: Worker,
    *,
    name: str,
    queue: int,
    api_keys: Sequence[str],
    allowed: Allowed,
    on_loopback: bool,
    sampling: Mapping[str, float] | None = None,
    log: Callable[[str], None] | None = None,
) -> FastAPI:
    """`queue` is how many requests may wait. Each key has conversations of its own.

    `sampling` has the fields of `Sampling` for a request that leaves them out. `log` gets a line for each
    request that is answered or refused.
    """
    completions = Completions(worker, name, queue, sampling or {})
    model = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "strata-compile",
        "max_model_len": worker.context,
        # These are for Anthropic's clients.
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }

    async def authorise(request: Request) -> str:
        """Gives the request's owner, from which the key cannot be read."""
        if not api_keys:
            return ""
        if not (keys := [key for key in api_keys if _bears(request, key)]):
            message = (
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or x-api-key: KEY."
            )
            raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        return hashlib.sha256(keys[0].encode()).hexdigest()

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    guarded = APIRouter(dependencies=[Depends(authorise)])

    @guarded.post("/v1/chat/completions")
    async def complete_chat(owner: Annotated[str, Depends(authorise)]) -> Response:
        return completions.response(ChatBody, owner)

    @guarded.post("/v1/completions")
    async def complete_text(owner: Annotated[str, Depends(authorise)]) -> Response:
        return completions.response(TextBody, owner)

    @guarded.post("/v1/responses")
    async def respond(owner: Annotated[str, Depends(authorise)]) -> Response:
        return completions.response(ResponsesBody, owner)

    @guarded.post("/v1/messages")
    async def write_message(owner: Annotated[str, Depends(authorise)]) -> Response:
        return completions.response(MessagesBody, owner)

    @guarded.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await completions.without_the_model(request, MessagesBody, completions.count_tokens)

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await completions.without_the_model(request, TokenizeBody, completions.tokens.tokenize)

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await completions.without_the_model(request, DetokenizeBody, completions.tokens.detokenize)

    @guarded.get("/v1/models")
    async def list_models() -> dict[str, object]:
        return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}

    @guarded.get("/v1/models/{wanted:path}")
    async def show_model(wanted: str) -> dict[str, object]:
        if wanted != name:
            raise ApiError(404, "model_not_found", f"The only model here is {name}.", param="model")
        return model

    @guarded.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    def show_health() -> dict[str, str]:
        if not worker.is_healthy():  # the cause may name files, and this route needs no key
            raise ApiError(503, "model_failed", "The model no longer runs. The server's stderr says why.")
        return {"status": "ok"}

    app.include_router(guarded)
    app.include_router(page_routes(name, worker.metrics, authorise))
    if allowed.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sorted(allowed.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    if on_loopback and not api_keys:
        app.add_middleware(LocalOnly, allowed=allowed)
    if log:
        app.add_middleware(RequestLog, write=log)
    return app


def _bears(request: Request, api_key: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    return any(hmac.compare_digest(each.strip().encode(), api_key.encode()) for each in given)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}. {_ROUTES}"
        error = ApiError(error.status_code, "unknown_url", message, headers=error.headers)
    return as_api_error(error).response(request.scope)
