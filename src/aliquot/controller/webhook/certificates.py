"""The webhook's certificates, as the data of a Secret.

Each is self-signed. The API server is told to trust the previous, the current and the next one, so the
next has been trusted for months by the time that it is served, and no call fails at a rotation.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

ROTATION = timedelta(days=90)
_CLOCK_SKEW = timedelta(hours=1)


def renewed(data: Mapping[str, bytes], host: str, now: datetime) -> Mapping[str, bytes]:
    """`data` itself for as long as it needs no change."""
    if _serves(data, "tls", host, now + ROTATION) and _serves(data, "next", host, now + ROTATION):
        return data
    if _serves(data, "next", host, now + ROTATION):
        certificate, key = data["next.crt"], data["next.key"]
    else:
        certificate, key = _issue(host, now, now + 2 * ROTATION)
    next_certificate, next_key = _issue(host, now, now + 3 * ROTATION)
    previous = data["tls.crt"] if _serves(data, "tls", host, now) else b""
    return {
        "tls.crt": certificate,
        "tls.key": key,
        "next.crt": next_certificate,
        "next.key": next_key,
        "ca.crt": previous + certificate + next_certificate,
    }


def _serves(data: Mapping[str, bytes], name: str, host: str, until: datetime) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(data[f"{name}.crt"])
        key = serialization.load_pem_private_key(data[f"{name}.key"], password=None)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (KeyError, ValueError, TypeError, x509.ExtensionNotFound):
        return False
    return (
        data[f"{name}.crt"] in data.get("ca.crt", b"")
        and certificate.public_key() == key.public_key()
        and host in names.get_values_for_type(x509.DNSName)
        and until < certificate.not_valid_after_utc
    )


def _issue(host: str, now: datetime, until: datetime) -> tuple[bytes, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    # Verifiers look trusted certificates up by name, so the three of a bundle must not share one.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"aliquot-webhook-{serial:x}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), serial, now - _CLOCK_SKEW, until)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private
