"""Who we are and where the API server is. kubernetes-asyncio reads and renews all of it."""

import asyncio
import logging
import os
import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import yaml

from gpudeck.kube.errors import KubeError

# Shorter than the time for which the kubelet's last token outlives its successor's arrival.
_RENEW_SECONDS = 60.0


@dataclass(frozen=True)
class Access:
    server: str
    authorization: str = ""
    tls: ssl.SSLContext | bool = True
    server_name: str | None = None
    proxy: str | None = None
    namespace: str = "default"

    async def current(self) -> "Access":
        return self

    def rejected(self) -> None:
        """A fixed token cannot be renewed."""


class Credentials(Protocol):
    async def current(self) -> Access: ...

    def rejected(self) -> None:
        """The API server answered 401."""


class Kubeconfig:
    """Looks where kubectl does: the given file, $KUBECONFIG, ~/.kube/config, then the pod."""

    def __init__(self, path: Path | None = None, context: str | None = None) -> None:
        self._wanted = str(path or os.environ.get("KUBECONFIG") or Path.home() / ".kube" / "config")
        self._may_be_in_pod = not path and "KUBERNETES_SERVICE_HOST" in os.environ
        self._context = context
        self._loader: Any = None
        self._access: Access | None = None
        self._loaded_s = 0.0
        self._tls: tuple[object, ssl.SSLContext] | None = None
        self._lock = asyncio.Lock()

    async def current(self) -> Access:
        async with self._lock:
            if self._access is None or time.monotonic() - self._loaded_s > _RENEW_SECONDS:
                self._access = await self._load()
                self._loaded_s = time.monotonic()
            return self._access

    def rejected(self) -> None:
        self._access = self._loader = None

    async def _load(self) -> Access:
        # It takes a second to import, and commands that read only files never need it.
        from kubernetes_asyncio import client, config

        # It logs each failure as well as raising it.
        logging.getLogger("kubernetes_asyncio").setLevel(logging.CRITICAL)
        paths = [
            path
            for each in self._wanted.split(os.pathsep)
            if (path := Path(each).expanduser()).is_file()
        ]
        if not paths and not self._may_be_in_pod:
            raise KubeError(f"no kubeconfig at {self._wanted}; give --kubeconfig or set KUBECONFIG")
        found = client.Configuration()
        try:
            if not paths:
                config.load_incluster_config(found)
            elif self._loader:
                await self._loader.load_and_set(found)
            else:
                self._loader = await config.load_kube_config(
                    os.pathsep.join(map(str, paths)),
                    context=self._context or _first_current_context(paths),
                    client_configuration=found,
                    persist_config=False,
                )
            context = self._loader.current_context["context"] if self._loader else {}
            return Access(
                server=str(found.host),
                authorization=found.api_key.get("BearerToken", "").strip(),
                tls=self._tls_for(found),
                server_name=found.tls_server_name,
                proxy=found.proxy,
                namespace=context.get("namespace") or "default",
            )
        except Exception as error:
            # A malformed file surfaces as whatever the library tripped over.
            source = self._wanted if paths else "the pod's service account"
            raise KubeError(f"cannot use {source}: {' '.join(str(error).split())}") from error

    def _tls_for(self, found: Any) -> ssl.SSLContext:
        """The same context for as long as the files are, since connections are pooled by it."""
        files = (found.ssl_ca_cert, found.cert_file, found.key_file)
        identity = (found.verify_ssl, *(Path(file).read_bytes() if file else b"" for file in files))
        if self._tls is None or self._tls[0] != identity:
            context = trusting(Path(found.ssl_ca_cert).read_text() if found.ssl_ca_cert else None)
            if found.cert_file:
                context.load_cert_chain(found.cert_file, found.key_file)
            if not found.verify_ssl:
                context.check_hostname = False
                context.verify_mode = ssl.CERT_NONE
            self._tls = identity, context
        return self._tls[1]


def trusting(authorities_pem: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authorities_pem)
    # Python 3.13 insists on certificate extensions that many clusters' own CAs lack.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _first_current_context(paths: list[Path]) -> str | None:
    """kubectl takes it from the first file that sets it. The library would take the last."""
    names = ((yaml.safe_load(path.read_bytes()) or {}).get("current-context") for path in paths)
    return next(filter(None, names), None)
