"""What the long-running commands share: settings, listeners and a clean stop."""

import asyncio
import signal
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from aiohttp import web
from aiohttp.typedefs import Handler
from cyclopts import Parameter, validators
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from gpudeck.kube.errors import KubeError
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from gpudeck.operations.documents import located, read_one
from gpudeck.serving.loops import Loop

SettingsFile = Annotated[
    Path | None,
    Parameter(
        name="--settings",
        help="A YAML or JSON file of settings. Flags that differ from their defaults win over it.",
    ),
]
SettingsFlags = Annotated[Settings, Parameter(name="*", group="Settings", negative_bool="no-")]
DEFAULT_SETTINGS = Settings()
POSITIVE = Parameter(validator=validators.Number(gt=0))

# A filter request with 5,000 whole Node objects comes to about 100 MiB.
MAX_BODY_BYTES = 256 << 20
# Longer than Go's 90 s, so that it is never we who close a connection that is about to be used.
_KEEPALIVE_SECONDS = 120
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@Parameter(name="*", group="As gpushare and Volcano spell them")
@dataclass(frozen=True, kw_only=True)
class InheritedFlags:
    memory_unit: Literal["GiB", "MiB"] | None = None
    """The same as --gpushare-unit."""
    gpu_memory_factor: Annotated[int | None, Parameter(env_var="GPU_MEMORY_FACTOR")] = None
    """The same as --volcano-memory-factor."""
    gpu_strategy: Annotated[str | None, Parameter(env_var="GPU_STRATEGY")] = None
    """Accepted and not needed: shares and whole cards are always both served."""

    def over(self, settings: Settings) -> Settings:
        factor = (
            settings.volcano_memory_factor
            if self.gpu_memory_factor is None
            else self.gpu_memory_factor
        )
        return replace(
            settings,
            gpushare_unit=self.memory_unit or settings.gpushare_unit,
            volcano_memory_factor=factor,
        )


NO_INHERITED_FLAGS = InheritedFlags()


def combined_settings(file: Path | None, flags: Settings) -> Settings:
    """They are checked together, since either may supply what the other needs."""
    if file is None:
        return flags.checked()
    document = read_one(str(file))
    with located(document.place):
        if not isinstance(document.content, dict):
            raise InputError("expected a mapping of settings")
        written = Settings.unchecked(document.content)
    names = (each.name for each in fields(flags))
    return replace(
        written,
        **{
            name: getattr(flags, name)
            for name in names
            if getattr(flags, name) != getattr(DEFAULT_SETTINGS, name)
        },
    ).checked()


def run_until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """SIGTERM, SIGINT and SIGHUP cancel it once, so that its cleanup runs. True if one came."""

    async def supervise() -> bool:
        task = asyncio.create_task(work)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: task.cancelling() or task.cancel()
            )
        with suppress(asyncio.CancelledError):
            await task
        return task.cancelled()

    import uvloop

    try:
        return uvloop.run(supervise())
    except* (InputError, KubeError) as group:
        # Task groups wrap it, and it is to be shown as one line.
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


@asynccontextmanager
async def listening(
    routes: Iterable[web.RouteDef],
    address: str,
    port: int,
    *,
    tls: ssl.SSLContext | None = None,
    draining: asyncio.Event | None = None,
) -> AsyncIterator[int]:
    """Gives the port, which is chosen freely if `port` is 0."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # aiohttp would first read up to the limit.
        if (size_bytes := request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size_bytes)
        response = await handler(request)
        # A caller that kept its connection to the end would lose the call that it was then making.
        if draining and draining.is_set():
            response.force_close()
        return response

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[guard])
    app.add_routes(routes)
    runner = web.AppRunner(
        app, access_log=None, keepalive_timeout=_KEEPALIVE_SECONDS, shutdown_timeout=2
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address or None, port, ssl_context=tls, backlog=1024).start()
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {address}:{port}: {error}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def probe(path: str, passes: Callable[[], bool]) -> web.RouteDef:
    async def answer(_: web.Request) -> web.Response:
        return web.Response(text="ok") if passes() else web.Response(status=503, text="no")

    return web.get(path, answer)


def metrics(registry: CollectorRegistry) -> web.RouteDef:
    """Wherever it is served, it collects on the calling event loop, whose state it reads."""
    ProcessCollector(registry=registry)
    loop = Loop(asyncio.get_running_loop())

    async def collect() -> bytes:
        return generate_latest(registry)

    async def answer(_: web.Request) -> web.Response:
        return web.Response(body=await loop.run(collect()), headers={"Content-Type": _METRICS_TYPE})

    return web.get("/metrics", answer)
