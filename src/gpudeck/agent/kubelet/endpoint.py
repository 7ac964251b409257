"""One resource's socket. The kubelet's calls do not name the resource, so each has its own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from pathlib import Path
from typing import Any, Protocol

import grpc

from gpudeck.agent.hardware.source import SourceError
from gpudeck.agent.kubelet.identity import AllocationRefused
from gpudeck.agent.kubelet.messages import wire

log = logging.getLogger(__name__)

_CHANNEL_OPTIONS = (
    # grpcio would send the socket's path, which Go's server refuses.
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 64 << 20),
)
_OPTIONS = wire.Options(pre_start_required=True)


class Handler(Protocol):
    async def allocate(self, resource: str) -> Any: ...

    async def before_start(self, resource: str, ids: Set[str]) -> None: ...


async def call(socket: Path, method: str, request: Any, kind: Any) -> Any:
    async with grpc.aio.insecure_channel(f"unix:{socket}", _CHANNEL_OPTIONS) as channel:
        try:
            return kind.FromString(
                await channel.unary_unary(method)(request.SerializeToString(), timeout=5)
            )
        except grpc.aio.AioRpcError as error:
            raise SourceError(
                f"the kubelet does not answer at {socket}: {error.details()}"
            ) from None


class Endpoint:
    def __init__(self, socket: Path, resource: str, handler: Handler) -> None:
        self._socket = socket
        self._resource = resource
        self._handler = handler
        self._server: grpc.aio.Server | None = None
        self._devices = b""
        self._changed = asyncio.Condition()
        self._listeners = 0
        self._registered_s = 0.0

    async def offer(self, ids: list[str]) -> None:
        """All are healthy, always. A sick card is kept out of use by the ledger."""
        devices = b"".join(
            wire.Devices(devices=[wire.Device(id=each, health="Healthy")]).SerializeToString()
            for each in ids
        )
        async with self._changed:
            self._devices = devices
            self._changed.notify_all()

    async def keep_registered(self) -> None:
        """A kubelet that restarts deletes every plugin's socket, and waits to be told again."""
        now_s = asyncio.get_running_loop().time()
        if (
            self._server
            and self._socket.exists()
            and (self._listeners or now_s - self._registered_s < 5)
        ):
            return
        await self.stop()
        self._server = grpc.aio.server(handlers=[self._methods()])
        try:
            self._server.add_insecure_port(f"unix:{self._socket}")
        except RuntimeError as error:
            raise SourceError(f"cannot listen at {self._socket}") from error
        await self._server.start()
        registration = wire.Registration(
            version="v1beta1", endpoint=self._socket.name, resource=self._resource, options=_OPTIONS
        )
        await call(
            self._socket.with_name("kubelet.sock"),
            "/v1beta1.Registration/Register",
            registration,
            wire.Empty,
        )
        self._registered_s = now_s
        log.info("registered %s", self._resource)

    async def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            # Long enough for an Allocate in flight, whose failure would fail its pod.
            await server.stop(grace=1)

    def _methods(self) -> grpc.GenericRpcHandler:
        def unary(serve: Callable[[Any], Awaitable[Any]], kind: Any) -> Any:
            async def guarded(request: Any, context: Any) -> Any:
                try:
                    return (await serve(request)).SerializeToString()
                except (AllocationRefused, SourceError) as error:
                    log.warning("%s: %s", self._resource, error)
                    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpudeck: {error}")

            return grpc.unary_unary_rpc_method_handler(guarded, kind.FromString)

        methods = {
            "GetDevicePluginOptions": unary(lambda _: asyncio.sleep(0, _OPTIONS), wire.Empty),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
            "Allocate": unary(self._allocate, wire.AllocateRequest),
            "PreStartContainer": unary(self._before_start, wire.Ids),
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    async def _list_and_watch(self, _request: bytes, _context: Any) -> AsyncIterator[bytes]:
        self._listeners += 1
        try:
            while True:
                sent = self._devices
                yield sent
                async with self._changed:
                    while self._devices == sent:
                        await self._changed.wait()
        finally:
            self._listeners -= 1

    async def _allocate(self, request: Any) -> Any:
        if len(request.containers) != 1:
            raise AllocationRefused("the kubelet asked for several containers at once")
        return wire.AllocateResponse(containers=[await self._handler.allocate(self._resource)])

    async def _before_start(self, request: Any) -> Any:
        await self._handler.before_start(self._resource, set(request.ids))
        return wire.Empty()
