"""The page's files, and its one source of data."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib import resources

import msgspec
from aiohttp import web

_FILES = {
    "/": ("index.html", "text/html"),
    "/app.js": ("app.js", "text/javascript"),
    "/style.css": ("style.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Filters:
    node: str = ""
    model: str = ""
    namespace: str = ""
    page: int = 0


def routes(state: Callable[[Filters], Awaitable[object]]) -> list[web.RouteDef]:
    files = [web.get(path, partial(_file, *file)) for path, file in _FILES.items()]
    return [*files, web.get("/state", partial(_state, state))]


async def _file(name: str, content_type: str, request: web.Request) -> web.Response:
    _check_host(request)
    body = resources.files(__package__).joinpath("static", name).read_bytes()
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)


async def _state(
    state: Callable[[Filters], Awaitable[object]], request: web.Request
) -> web.Response:
    _check_host(request)
    try:
        filters = msgspec.convert(dict(request.query), Filters, strict=False)
    except msgspec.ValidationError as error:
        raise web.HTTPBadRequest(text=f"these are no filters: {error}") from None
    body = msgspec.json.encode(await state(filters))
    return web.Response(body=body, content_type="application/json", headers=_HEADERS)


def _check_host(request: web.Request) -> None:
    """Another site could point a name of its own at loopback, and so read the cluster."""
    if request.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
        raise web.HTTPForbidden(text="open this page as 127.0.0.1 or localhost")
