"""Decides when to renew the self-signed CA and the server's certificate. Any replica may do so.

A new CA is first trusted beside the old one, then signs the leaf, and only later stands alone.
"""

import datetime
from collections.abc import Mapping, Sequence

from cryptography import exceptions, x509
from cryptography.hazmat.primitives import serialization

from certs import authority

CA_FILES = ("ca.crt", "ca.key")
LEAF_FILES = ("tls.crt", "tls.key")
OVERLAP = datetime.timedelta(minutes=10)  # for every replica to serve the new leaf before the old CA goes

Files = Mapping[str, bytes]


def next_files(files: Files, host: str, now: datetime.datetime, *, trusted: bool) -> Files:
    """The Secret after one step. `trusted` says that every API server has had time to learn of its CA."""
    issuer = _usable(files, CA_FILES, now)
    if not issuer:
        made = authority.create_authority(f"gpuslice {now:%Y-%m-%d %H:%M:%S}", now)
        return {**files, **dict(zip(CA_FILES, made, strict=True))}
    leaf = _usable(files, LEAF_FILES, now)
    if not trusted or (leaf and has_signed(issuer, leaf) and host in hosts(leaf)):
        return files
    made = authority.issue(authority.Pair(*(files[name] for name in CA_FILES)), [host], now)
    return {**files, **dict(zip(LEAF_FILES, made, strict=True))}


def next_bundle(bundles: Sequence[bytes], files: Files, now: datetime.datetime) -> bytes:
    """What the API server should trust, given what its rules trust now."""
    issuer, leaf = x509.load_pem_x509_certificate(files[CA_FILES[0]]), _usable(files, LEAF_FILES, now)
    others = {ca for bundle in bundles for ca in certificates(bundle) if ca.not_valid_after_utc > now}
    if leaf and has_signed(issuer, leaf) and now - authority.issued_at(leaf) > OVERLAP:
        others.clear()
    return b"".join(sorted(ca.public_bytes(serialization.Encoding.PEM) for ca in {issuer, *others}))


def certificates(pem: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError:
        return []


def _usable(files: Files, names: tuple[str, str], now: datetime.datetime) -> x509.Certificate | None:
    """The certificate, if its key is beside it and a third of its life is left."""
    try:
        certificate = x509.load_pem_x509_certificate(files[names[0]])
        key = serialization.load_pem_private_key(files[names[1]], password=None)
    except (KeyError, ValueError, TypeError):
        return None
    life = certificate.not_valid_after_utc - certificate.not_valid_before_utc
    fresh = certificate.not_valid_after_utc - now > life / 3
    return certificate if fresh and key.public_key() == certificate.public_key() else None


def has_signed(issuer: x509.Certificate, leaf: x509.Certificate) -> bool:
    try:
        leaf.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, exceptions.InvalidSignature):
        return False
    return True


def hosts(leaf: x509.Certificate) -> list[str]:
    found = (item.value for item in leaf.extensions if isinstance(item.value, x509.SubjectAlternativeName))
    return [host for names in found for host in names.get_values_for_type(x509.DNSName)]
