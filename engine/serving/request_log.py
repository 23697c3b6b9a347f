"""A line for each request that was answered or refused. Those that only look, as at /metrics, have none."""

from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

_KEY = "strata.remark"
_LONGEST = 400  # a refusal may quote what the client sent


def remark(scope: Scope, text: str) -> None:
    """Says what became of the request, if there is a log."""
    if write := scope.get(_KEY):
        line = f"{scope['method']} {scope['path']}: {text}"[:_LONGEST]
        write("".join(each if each.isprintable() else " " for each in line))  # no escapes for the terminal


class RequestLog:
    def __init__(self, app: ASGIApp, write: Callable[[str], None]) -> None:
        self._app, self._write = app, write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, _KEY: self._write}, receive, send)
