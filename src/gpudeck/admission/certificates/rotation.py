"""Keeps the Secret, the webhook's CA bundle and the served certificate in step, with no restart.

Every replica runs this loop. Each write has a version precondition, so no replica can undo the
write of another.
"""

import asyncio
import logging
import secrets
import ssl
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from gpudeck.admission.certificates.issuing import Keyring, Pair, issue
from gpudeck.kube.client import Client
from gpudeck.kube.credentials import trusting
from gpudeck.kube.errors import ApiError, KubeError
from gpudeck.kube.objects import Object, Secret, Slim
from gpudeck.kube.paths import MUTATING_WEBHOOKS, SECRETS, path_to

log = logging.getLogger(__name__)

SECRET_NAME = "gpudeck-keys"
WEBHOOKS_PATH = path_to(MUTATING_WEBHOOKS, name="gpudeck")


class _ClientConfig(Slim):
    ca_bundle: bytes = b""


class _Webhook(Slim):
    name: str
    client_config: _ClientConfig


class _Webhooks(Object):
    webhooks: tuple[_Webhook, ...] = ()

    def names_without(self, bundle: bytes) -> list[str]:
        return [hook.name for hook in self.webhooks if hook.client_config.ca_bundle != bundle]


@dataclass(frozen=True, kw_only=True)
class Rotation:
    hosts: Sequence[str]
    lifetime_s: float
    issuer_secret: str = ""
    """The name of a Secret in which another issuer, such as cert-manager, keeps a certificate."""
    period_s: float = 5.0


class CertificateRotator:
    def __init__(self, client: Client, namespace: str, rotation: Rotation) -> None:
        self.ready = asyncio.Event()
        self.server_name = rotation.hosts[0]
        self.peer_token = secrets.token_hex(32)
        self.peer_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        """A listener cannot swap its context, so this context forwards to `_serving_tls`."""
        self.server_tls.sni_callback = self._choose_context
        self._serving_tls = self.server_tls
        self._client = client
        self._secrets = path_to(SECRETS, namespace)
        self._rotation = rotation
        self._keyring = Keyring()
        self._trusted_since: tuple[bytes, float] = (b"", 0.0)

    async def run(self) -> None:
        while True:
            try:
                await self._reconcile()
            except KubeError as error:
                if not (isinstance(error, ApiError) and error.is_conflict):
                    log.warning("certificates: %s", error)
            await asyncio.sleep(self._rotation.period_s if self.ready.is_set() else 0.5)

    async def _reconcile(self) -> None:
        # The webhook is read first, so that publishing the bundle of an outdated Secret conflicts.
        webhooks = await self._client.find(WEBHOOKS_PATH, _Webhooks) or _Webhooks()
        path = f"{self._secrets}/{SECRET_NAME}"
        secret = await self._client.get(path, Secret)
        stored = Keyring.read(secret.data)
        keyring = await self._advance(stored, webhooks)
        if keyring != stored:
            precondition = {"resourceVersion": secret.metadata.resource_version}
            await self._client.patch(path, {"metadata": precondition, "data": keyring.write()})
        if keyring.serving is None:
            raise KubeError(f"the Secret {self._rotation.issuer_secret} has no certificate yet")
        self._adopt(keyring, keyring.serving)
        await self._publish(keyring.bundle, webhooks)
        self.ready.set()

    async def _advance(self, keyring: Keyring, webhooks: _Webhooks) -> Keyring:
        now = datetime.now(UTC)
        rotation = self._rotation
        keyring = replace(keyring, peer_token=keyring.peer_token or secrets.token_hex(32).encode())
        if keyring.coming:
            return keyring.promoted() if self._has_settled(keyring.bundle, webhooks) else keyring
        if rotation.issuer_secret:
            issued = await self._client.find(f"{self._secrets}/{rotation.issuer_secret}", Secret)
            pair = Pair.read(issued.data) if issued else None
            return keyring.offered(pair, now) if pair and pair != keyring.serving else keyring
        if keyring.serving is None or keyring.serving.is_due(rotation.hosts, now):
            lifetime = timedelta(seconds=rotation.lifetime_s)
            return keyring.offered(issue(rotation.hosts, now=now, lifetime=lifetime), now)
        return keyring

    def _has_settled(self, bundle: bytes, webhooks: _Webhooks) -> bool:
        if webhooks.names_without(bundle):
            self._trusted_since = (b"", 0.0)
            return False
        if self._trusted_since[0] != bundle:
            self._trusted_since = (bundle, time.monotonic())
        # The API servers and the replicas get three periods to learn of a new authority.
        return time.monotonic() - self._trusted_since[1] >= 3 * self._rotation.period_s

    async def _publish(self, bundle: bytes, webhooks: _Webhooks) -> None:
        if stale := webhooks.names_without(bundle):
            patch = {
                "metadata": {"resourceVersion": webhooks.metadata.resource_version},
                "webhooks": [
                    {"name": name, "clientConfig": {"caBundle": bundle}} for name in stale
                ],
            }
            await self._client.patch(WEBHOOKS_PATH, patch, strategy="strategic-merge")

    def _adopt(self, keyring: Keyring, serving: Pair) -> None:
        if serving != self._keyring.serving:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            # Python reads certificates only from files.
            with tempfile.NamedTemporaryFile() as file:
                file.write(serving.certificate + b"\n" + serving.key)
                file.flush()
                context.load_cert_chain(file.name)
            self._serving_tls = context
            log.info("serving a new certificate")
        if keyring.bundle != self._keyring.bundle:
            self.peer_tls = trusting(keyring.bundle.decode())
        self.peer_token = keyring.peer_token.decode(errors="replace")
        self._keyring = keyring

    def _choose_context(
        self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object
    ) -> None:
        connection.context = self._serving_tls
