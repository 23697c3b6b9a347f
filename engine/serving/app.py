"""The routes, and who may use them."""

import hashlib
import hmac
import time
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from strata_compile.engine.serving.access import Allowed, LocalOnly
from strata_compile.engine.serving.completions import Completions
from strata_compile.engine.serving.errors import ApiError, as_api_error
from strata_compile.engine.serving.page.routes import page_routes
from strata_compile.engine.serving.requests import ChatRequest, TextRequest
from strata_compile.engine.serving.page.routes import page_routes
from strata_compile.engine.serving.worker import Worker

_ROUTES = "This server answers POST /v1/chat/completions, POST /v1/completions and GET /v1/models."


def make_app(
    worker: Worker, *, name: str, queue: int, api_keys: Sequence[str], allowed: Allowed, on_loopback: bool
) -> FastAPI:
    """`queue` is how many requests may wait. Each key has conversations of its own."""
    completions = Completions(worker, name, queue)
    model = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "strata-compile",
        "max_model_len": worker.context,
    }

    async def authorise(request: Request) -> str:
        """Gives the request's owner, from which the key cannot be read."""
        if not api_keys:
            return ""
        if not (keys := [key for key in api_keys if _is_key(request.headers.get("authorization", ""), key)]):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        return hashlib.sha256(keys[0].encode()).hexdigest()

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    guarded = APIRouter(dependencies=[Depends(authorise)])

    @guarded.post("/v1/chat/completions")
    async def complete_chat(owner: Annotated[str, Depends(authorise)]) -> Response:
        return completions.response(ChatRequest, owner)

    @guarded.post("/v1/completions")
    async def complete_text(owner: Annotated[str, Depends(authorise)]) -> Response:
        return completions.response(TextRequest, owner)

    @guarded.get("/v1/models")
    async def list_models() -> dict[str, object]:
        return {"object": "list", "data": [model]}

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
    return app


def _is_key(header: str, api_key: str) -> bool:
    scheme, _, given = header.partition(" ")
    same = hmac.compare_digest(given.strip().encode(), api_key.encode())
    return same and scheme.lower() == "bearer"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}. {_ROUTES}"
        error = ApiError(error.status_code, "unknown_url", message, headers=error.headers)
    return as_api_error(error).response()
