"""A run's credentials: the controller's certificate and token, and the snapshot stores' key."""

import datetime
import os
import secrets
import ssl
from importlib.metadata import PackageNotFoundError, version

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from regrow.core.common.model import Model


class ControllerIdentity(Model):
    """A controller's TLS certificate and key, and the token that its agents must show."""

    certificate: str
    key: str = Field(repr=False)
    token: str = Field(repr=False)

    def context(self) -> ssl.SSLContext:
        """Return the TLS context for the controller's server."""
        return tls_context(self.key + self.certificate, server=True, mutual=False)


class LeaderRecord(Model):
    """A controller's address and credentials, with which its successor takes over its agents."""

    format: int = 1
    url: str
    epoch: int
    term: int = 0
    asked: str = ""  # a digest of the job as it was asked for
    release: str = ""  # of Regrow, which its agents run too
    identity: ControllerIdentity


def tls_context(pem: str, *, server: bool, mutual: bool = True) -> ssl.SSLContext:
    """Return a TLS 1.3 context for a key and certificate. If `mutual`, the peer needs the same."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # `ssl` reads keys only from a path. This one is never on a disk.
    with os.fdopen(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(pem.encode())
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        if mutual:
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.load_verify_locations(path)
    return context


def snapshot_key(token: str) -> str:
    """Derive the snapshot stores' key and certificate from the token, so that none is sent."""
    seed = HKDF(hashes.SHA256(), 32, salt=None, info=b"regrow vault").derive(token.encode())
    key = ed25519.Ed25519PrivateKey.from_private_bytes(seed)  # whose signatures are repeatable
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "regrow vault")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, None)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (private + certificate.public_bytes(pem)).decode()


def own_release() -> str:
    """Return the installed version of Regrow, or "" if it is not installed."""
    try:
        return version("regrow")
    except PackageNotFoundError:
        return ""


def new_identity() -> ControllerIdentity:
    """Generate the credentials for a new run."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "regrow controller")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=3650),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    public = certificate.public_bytes(pem)
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return ControllerIdentity(
        certificate=public.decode(), key=private.decode(), token=secrets.token_urlsafe(32)
    )
