"""etcd, kube-apiserver, kube-controller-manager and the default kube-scheduler."""

import base64
import json
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpudeck.admission.certificates.issuing import issue
from gpudeck.kube.client import Client
from gpudeck.kube.credentials import Access, trusting
from gpudeck.kube.errors import KubeError
from gpudeck.kube.paths import SERVICE_ACCOUNTS, path_to
from gpudeck.sandbox.processes import Process, free_ports


class ControlPlane:
    def __init__(
        self,
        programs: Path,
        home: Path,
        *,
        address: str = "127.0.0.1",
        port: int = 0,
        api_flags: Sequence[str] = (),
    ) -> None:
        self.programs = programs
        self.home = home
        etcd_port, etcd_peer_port, api_port = free_ports(3)
        api_port = port or api_port
        self.url = f"https://{address}:{api_port}"
        self._pair = issue([address], now=datetime.now(UTC), lifetime=timedelta(days=3650))
        self.admin = self.access(secrets.token_hex(24))
        self.kubeconfig = self.write_kubeconfig(home / "admin.kubeconfig", self.admin)
        token = self.admin.authorization.removeprefix("Bearer ")
        tokens = self._write("tokens.csv", f"{token},admin,admin,system:masters\n".encode())
        certificate = self._write("tls.crt", self._pair.certificate)
        key = self._write("tls.key", self._pair.key)
        etcd_url, peer_url = (f"http://127.0.0.1:{port}" for port in (etcd_port, etcd_peer_port))
        self.etcd = self.process(
            "etcd",
            f"--data-dir={home / 'etcd'}",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        )
        self.api_server = self.process(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            f"--secure-port={api_port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=Node,RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--allow-privileged",
            # Simulated nodes are ready from birth, and need not wait for a taint to be lifted.
            "--disable-admission-plugins=TaintNodesByCondition",
            *api_flags,
        )
        as_admin = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self.controller_manager = self.process(
            "kube-controller-manager",
            *as_admin,
            f"--root-ca-file={certificate}",
            # Simulated nodes never fail, so they are spared sending heartbeats.
            "--node-monitor-grace-period=87600h",
            # A claim that is created together with its volume would otherwise wait for up to 15 s.
            "--pvclaimbinder-sync-period=2s",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        )
        self.default_scheduler = self.process("kube-scheduler", *as_admin)

    async def start(self, client: Client) -> None:
        self.etcd.start()
        self.api_server.start()
        await self.api_server.until(lambda: answers(client, "/readyz"))
        self.controller_manager.start()
        self.default_scheduler.start()

    async def until_pods_can_be_created(self, client: Client, namespace: str = "default") -> None:
        account = path_to(SERVICE_ACCOUNTS, namespace, "default")
        await self.controller_manager.until(lambda: answers(client, account))

    async def stop(self) -> None:
        for process in (
            self.default_scheduler,
            self.controller_manager,
            self.api_server,
            self.etcd,
        ):
            await process.stop()

    def process(self, program: str, *flags: object, name: str = "") -> Process:
        return Process(name or program, [self.programs / program, *flags], logs=self.home)

    def access(self, token: str) -> Access:
        return Access(self.url, f"Bearer {token}", trusting(self._pair.authority.decode()))

    def write_kubeconfig(self, path: Path, access: Access) -> Path:
        authority = base64.b64encode(self._pair.authority).decode()
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
            "clusters": [
                {
                    "name": "sandbox",
                    "cluster": {"server": access.server, "certificate-authority-data": authority},
                }
            ],
            "users": [
                {"name": "sandbox", "user": {"token": access.authorization.removeprefix("Bearer ")}}
            ],
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config, indent=2) + "\n")
        return path

    def _write(self, name: str, content: bytes) -> Path:
        (self.home / name).write_bytes(content)
        return self.home / name


async def answers(client: Client, path: str) -> bool:
    try:
        await client.call("GET", path, timeout_s=5)
    except KubeError:
        return False
    return True
