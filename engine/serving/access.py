"""Keeps web pages away from a server that has no key.

A page can point its own host name at 127.0.0.1, and its browser then lets it read the answers. Such a request
still bears that name in `Host`, and another site's request bears the site in `Origin`.
"""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_compile.engine.serving.errors import ApiError
from strata_compile.formats.errors import InputError

_ANY = "*"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}")


@dataclass(frozen=True)
class Allowed:
    """Beyond loopback's names and the server's own origin."""

    hosts: frozenset[str] = frozenset()
    origins: frozenset[str] = frozenset()

    @classmethod
    def from_flags(cls, hosts: Iterable[str], origins: Iterable[str]) -> Self:
        return cls(frozenset(map(_allowed_host, hosts)), frozenset(map(_allowed_origin, origins)))


class LocalOnly:
    def __init__(self, app: ASGIApp, allowed: Allowed) -> None:
        self._app, self._allowed = app, allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _name(host)
        if not _is_loopback(name) and self._allowed.hosts.isdisjoint({name, _ANY}):
            message = (
                f"This server has no key, so it answers only to loopback names, and not to {host!r}. Start "
                "it with --allow-host NAME, and for a web page --allow-origin URL, or with --api-key KEY."
            )
            return ApiError(403, "host_not_allowed", message)
        if origin is None or origin.lower() in (f"http://{host}", f"https://{host}"):
            return None
        if self._allowed.origins.isdisjoint({origin.lower(), _ANY}):
            message = f"This server answers no page from {origin!r}. Start it with --allow-origin URL."
            return ApiError(403, "origin_not_allowed", message)
        return None


def _name(host: str) -> str:
    """Without the port. It is empty if this is no host."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2]).removesuffix(".") if found else ""


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _allowed_host(flag: str) -> str:
    if not (name := flag if flag == _ANY else _name(flag) or _name(f"[{flag}]")):
        raise InputError(f"--allow-host is {flag!r}. Give a name such as llm.example.com, or * for all.")
    return name


def _allowed_origin(flag: str) -> str:
    """As a browser spells it."""
    origin = flag.lower().removesuffix("/")
    if origin != _ANY and not _ORIGIN.fullmatch(origin):
        raise InputError(f"--allow-origin is {flag!r}. Give one such as http://localhost:3000, or * for all.")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
