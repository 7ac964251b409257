"""`gpudeck scheduler`: the extender and the webhook, in one process."""

import asyncio
import secrets
import socket
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import aiohttp
from aiohttp import web
from cyclopts import Parameter

from gpudeck.admission import extender_keys, webhook
from gpudeck.admission.rotation import CertificateRotator, Rotation
from gpudeck.cli.options import AS_KUBECTL, Connection
from gpudeck.compat import routes as gpushare_routes
from gpudeck.kube.client import Client
from gpudeck.kube.leases import Election
from gpudeck.limiter import files
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings
from gpudeck.scheduler import metrics
from gpudeck.scheduler.leadership import (
    LEASE_NAME,
    NOT_SERVING_ANNOTATION,
    PEER_URL_ANNOTATION,
    Leadership,
)
from gpudeck.scheduler.routes import Routes
from gpudeck.serving import http as serving
from gpudeck.serving import logs
from gpudeck.serving.loops import loop_in_thread

# How long the webhook's thread waits for the interpreter while placement has it.
_THREAD_SWITCH_SECONDS = 0.001


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Replica:
    namespace: str = "gpudeck"
    """Where gpudeck's Lease and Secret are."""
    identity: str = ""
    """Its name in the election, which no other live process may have. Random by default."""
    address: str = "127.0.0.1"
    """Where the webhook and the status listen, and where other replicas find this one."""
    extender_port: int = 8765
    """For kube-scheduler, always on loopback."""
    extender_keys: Path | None = None
    """A folder with the key that kube-scheduler has to show, where others share the loopback."""
    webhook_port: int = 8443
    """For the API server and the other replicas, over TLS."""
    status_port: int = 8080
    """For probes and metrics."""
    gpushare_port: int = 12345
    """For gpushare's routes, if they are served. Whoever can reach it can bind pods."""
    webhook_host: str = ""
    """The name in the certificate. By default that of the Service gpudeck."""
    image: str = "gpudeck"
    """The image that brings the limiter into pods."""
    lease_seconds: Annotated[int, serving.POSITIVE] = 15
    """How long a standby waits for a silent leader."""
    drain_seconds: float = 0.0
    """How long the webhook goes on answering after SIGTERM."""
    certificate_seconds: Annotated[int, serving.POSITIVE] = 90 * 24 * 3600
    """The life of a certificate that gpudeck issues."""
    certificate_secret: str = ""
    """Take certificates from this Secret, as cert-manager writes it, instead of issuing them."""


def scheduler(
    *,
    replica: Replica = Replica(),
    issue_extender_keys: bool = False,
    settings_file: serving.SettingsFile = None,
    settings: serving.SettingsFlags = serving.DEFAULT_SETTINGS,
    inherited: serving.InheritedFlags = serving.NO_INHERITED_FLAGS,
    connection: Connection = AS_KUBECTL,
) -> None:
    """Run the scheduler extender and the admission webhook.

    Args:
        issue_extender_keys: Only write a key into the folder of --extender-keys.
    """
    if issue_extender_keys:
        if replica.extender_keys is None:
            raise InputError("give the folder with --extender-keys")
        extender_keys.write(replica.extender_keys)
        return
    settings = serving.combined_settings(settings_file, inherited.over(settings))
    if settings.enforcement == "limiter" and not files.is_built():
        raise InputError(f"enforcement is limiter, but {files.ABSENT}")
    logs.start_logging()
    serving.run_until_signalled(_serve(replica, settings, connection))


async def _serve(replica: Replica, settings: Settings, connection: Connection) -> None:
    """Placement runs on this event loop. The webhook, the lease and the probes get their own."""
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(connection.client())
        await client.credentials.current()
        side, side_stack = (
            await stack.enter_async_context(loop_in_thread("admission")),
            AsyncExitStack(),
        )
        stack.push_async_callback(lambda: side.run(side_stack.aclose()))
        side_client = await side.run(_open_client(connection, side_stack))
        rotation = Rotation(
            hosts=[replica.webhook_host or f"gpudeck.{replica.namespace}.svc"],
            lifetime_s=replica.certificate_seconds,
            issuer_secret=replica.certificate_secret,
            period_s=min(5.0, replica.certificate_seconds / 30),
        )
        rotator = CertificateRotator(side_client, replica.namespace, rotation)
        host = f"[{replica.address}]" if ":" in replica.address else replica.address
        election = Election(
            side_client,
            namespace=replica.namespace,
            name=LEASE_NAME,
            identity=replica.identity or f"{socket.gethostname()}_{secrets.token_hex(4)}",
            duration_s=replica.lease_seconds,
            annotations=lambda: {
                PEER_URL_ANNOTATION: f"https://{host}:{replica.webhook_port}",
                NOT_SERVING_ANNOTATION: leadership.why_not_serving,
            },
        )
        leadership: Leadership = Leadership(client, replica.namespace, settings, election, side)
        routes = Routes(
            leadership, rotator, await stack.enter_async_context(aiohttp.ClientSession())
        )
        draining = asyncio.Event()
        for listener in (
            serving.listening(
                webhook.routes(settings, image=replica.image) + routes.for_peers(),
                replica.address,
                replica.webhook_port,
                tls=rotator.server_tls,
                draining=draining,
            ),
            serving.listening(
                _status_routes(leadership, rotator), replica.address, replica.status_port
            ),
        ):
            await side.run(side_stack.enter_async_context(listener))
        tls = extender_keys.server_tls(replica.extender_keys) if replica.extender_keys else None
        await stack.enter_async_context(
            serving.listening(
                routes.for_kube_scheduler(), extender_keys.ADDRESS, replica.extender_port, tls=tls
            )
        )
        if settings.gpushare_routes:
            theirs = routes.for_kube_scheduler(gpushare_routes.PREFIX)
            theirs += gpushare_routes.inspection(client)
            await stack.enter_async_context(
                serving.listening(theirs, replica.address, replica.gpushare_port)
            )
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(side.run(rotator.run()))
                tasks.create_task(leadership.run())
        except asyncio.CancelledError:
            # The lease is given up by now, but the Service may still send pods to this webhook.
            draining.set()
            await asyncio.sleep(replica.drain_seconds)
            raise


async def _open_client(connection: Connection, stack: AsyncExitStack) -> Client:
    """A client belongs to the event loop that makes it."""
    return await stack.enter_async_context(connection.client())


def _status_routes(leadership: Leadership, rotator: CertificateRotator) -> list[web.RouteDef]:
    metrics.REGISTRY.register(
        metrics.ClusterMetrics(lambda: each.state if (each := leadership.extender) else None)
    )
    return [
        serving.metrics(metrics.REGISTRY),
        serving.probe("/healthz", lambda: not leadership.is_stalled),
        serving.probe("/readyz", lambda: rotator.ready.is_set() and not leadership.why_not_serving),
        serving.probe("/leading", lambda: leadership.extender is not None),
    ]
