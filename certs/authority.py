"""A self-signed certificate authority, for clusters without cert-manager."""

import datetime
import ipaddress
from collections.abc import Iterable
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import oid

_AUTHORITY_LIFE = datetime.timedelta(days=3650)
_CERTIFICATE_LIFE = datetime.timedelta(days=365)
_CLOCK_SKEW = datetime.timedelta(hours=1)
_LONGEST_COMMON_NAME = 64


class Pair(NamedTuple):
    """A certificate and its private key, in PEM."""

    certificate: bytes
    key: bytes


def create_authority(name: str, now: datetime.datetime | None = None) -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _begin(name, key, now, _AUTHORITY_LIFE, is_authority=True).issuer_name(_subject(name))
    return _pair(builder.sign(key, hashes.SHA256()), key)


def issue(authority: Pair, hosts: Iterable[str], now: datetime.datetime | None = None) -> Pair:
    """A server certificate, good for a year, for these DNS names and IP addresses."""
    host_names = list(hosts)
    if not host_names:
        raise ValueError("a server certificate needs at least one DNS name or IP address")
    signer = serialization.load_pem_private_key(authority.key, password=None)
    if not isinstance(signer, ec.EllipticCurvePrivateKey):
        raise ValueError("the authority's key is not an elliptic-curve key; use one from create_authority")
    key = ec.generate_private_key(ec.SECP256R1())
    builder = (
        _begin(host_names[0], key, now, _CERTIFICATE_LIFE, is_authority=False)
        .issuer_name(x509.load_pem_x509_certificate(authority.certificate).subject)
        .add_extension(x509.SubjectAlternativeName(map(_alternative_name, host_names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    return _pair(builder.sign(signer, hashes.SHA256()), key)


def issued_at(certificate: x509.Certificate) -> datetime.datetime:
    return certificate.not_valid_before_utc + _CLOCK_SKEW


def _begin(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    now: datetime.datetime | None,
    life: datetime.timedelta,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    now = now or datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(oid.NameOID.COMMON_NAME, name[:_LONGEST_COMMON_NAME])])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _pair(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> Pair:
    pem = serialization.Encoding.PEM
    return Pair(
        certificate.public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
