"""The page's files, which need no key, and its figures, which do."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Depends, HTTPException, Response

from strata_compile.engine.serving.metrics import Metrics
from strata_compile.engine.serving.page.figures import Figures, Watcher

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Should a model's text ever become markup, the browser still runs none of it and fetches nothing for it.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": _POLICY,
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or showing a link would look up its host
}


def page_routes(model: str, metrics: Metrics, authorise: Callable[..., Awaitable[object]]) -> APIRouter:
    router, watcher = APIRouter(), Watcher(model, metrics)
    contents = {
        file.name: (file.read_bytes(), media_type)
        for file in files("strata_compile.engine.serving.page").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    @router.get("/page/figures", dependencies=[Depends(authorise)])
    def show_figures() -> Figures:  # not on the event loop, since the driver may be slow to answer
        return watcher.figures()

    @router.get("/page/{name}")
    async def show_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        content, media_type = contents[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def show_page() -> Response:
        return await show_file("index.html")

    return router
