"""Mutual TLS between gpudeck and its kube-scheduler.

The proxy always uses it, since kube-scheduler sends its token only over TLS. The extender uses it
on the host's network, where every process of the node can reach the pod's loopback address. The two
containers share one key, which is made for the pod and never leaves the pod. Each container trusts
only the certificate of that key.
"""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpudeck.admission.certificates.issuing import issue
from gpudeck.model.errors import InputError

ADDRESS = "127.0.0.1"
# kube-scheduler reads the files once, so the certificate has to outlast any pod.
_LIFETIME = timedelta(days=36500)


def write(folder: Path) -> None:
    pair = issue([ADDRESS], now=datetime.now(UTC), lifetime=_LIFETIME, also_for_clients=True)
    try:
        for name, content in pair.write().items():
            (folder / name).touch(mode=0o600)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write a key in {folder}: {error.strerror}") from None


def server_tls(folder: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        context.load_verify_locations(folder / "ca.crt")
    except OSError as error:
        raise InputError(f"cannot read the key in {folder}: {error.strerror}") from None
    return context
