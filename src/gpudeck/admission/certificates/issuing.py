"""The webhook's certificates, and the order in which one certificate replaces another.

A certificate is served only after the API server has trusted it for a while, and it stays trusted
after it is replaced. So the API server is never shown a certificate that it does not know.
"""

import ipaddress
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_CLOCK_SKEW = timedelta(hours=1)
_FILES = ("tls.crt", "tls.key", "ca.crt")


@dataclass(frozen=True)
class Pair:
    """A certificate, its private key and its authority, all in PEM format."""

    certificate: bytes
    key: bytes
    authority: bytes

    @classmethod
    def read(cls, data: Mapping[str, bytes], prefix: str = "") -> Self | None:
        """Returns None unless the Secret holds a certificate and the matching key."""
        certificate, key, authority = (data.get(prefix + name, b"") for name in _FILES)
        try:
            public_key = x509.load_pem_x509_certificate(certificate).public_key()
            matches = serialization.load_pem_private_key(key, None).public_key() == public_key
        except (ValueError, TypeError):
            return None
        return cls(certificate, key, authority or certificate) if matches else None

    def write(self, prefix: str = "") -> dict[str, bytes]:
        values = (self.certificate, self.key, self.authority)
        return {prefix + name: value for name, value in zip(_FILES, values, strict=True)}

    def is_expired(self, now: datetime) -> bool:
        return x509.load_pem_x509_certificate(self.certificate).not_valid_after_utc <= now

    def is_due(self, hosts: Sequence[str], now: datetime) -> bool:
        """Whether the certificate is two thirds through its life, or lacks one of the hosts."""
        parsed = x509.load_pem_x509_certificate(self.certificate)
        life = parsed.not_valid_after_utc - parsed.not_valid_before_utc - _CLOCK_SKEW
        names = {
            name
            for extension in parsed.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value
        }
        is_old = now >= parsed.not_valid_after_utc - life / 3
        return is_old or not names.issuperset(map(_general_name, hosts))


def issue(
    hosts: Sequence[str], *, now: datetime, lifetime: timedelta, also_for_clients: bool = False
) -> Pair:
    """Returns a self-signed certificate, so that there is no long-lived CA key to guard."""
    usages = [ExtendedKeyUsageOID.SERVER_AUTH]
    if also_for_clients:
        usages.append(ExtendedKeyUsageOID.CLIENT_AUTH)
    key = ec.generate_private_key(ec.SECP256R1())
    # OpenSSL looks an authority up by name, so each certificate needs a name of its own.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gpudeck-{secrets.token_hex(4)}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    key_pem = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    return Pair(certificate, key_pem, certificate)


@dataclass(frozen=True)
class Keyring:
    """The keys that the scheduler's replicas share through their Secret."""

    serving: Pair | None = None
    coming: Pair | None = None
    retired_authority: bytes = b""
    peer_token: bytes = b""

    @classmethod
    def read(cls, data: Mapping[str, bytes]) -> Self:
        return cls(
            Pair.read(data),
            Pair.read(data, "next-"),
            data.get("previous-ca.crt", b""),
            data.get("peer-token", b""),
        )

    def write(self) -> dict[str, bytes | None]:
        """Returns the Secret's data as a merge patch, in which None removes a key."""
        return {
            **dict.fromkeys(f"next-{name}" for name in _FILES),
            **(self.serving.write() if self.serving else {}),
            **(self.coming.write("next-") if self.coming else {}),
            "previous-ca.crt": self.retired_authority or None,
            "peer-token": self.peer_token,
        }

    @property
    def bundle(self) -> bytes:
        authorities = (
            self.retired_authority,
            *(pair.authority for pair in (self.serving, self.coming) if pair),
        )
        return b"".join(pem.strip() + b"\n" for pem in dict.fromkeys(authorities) if pem)

    def offered(self, pair: Pair, now: datetime) -> Self:
        """Makes `pair` the next to be served, or serves it at once if no other pair is valid."""
        if self.serving is None or self.serving.is_expired(now):
            return replace(self, serving=pair, coming=None)
        return replace(self, coming=pair)

    def promoted(self) -> Self:
        retired = self.serving.authority if self.serving else b""
        return replace(self, serving=self.coming, coming=None, retired_authority=retired)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
