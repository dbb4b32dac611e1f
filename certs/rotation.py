"""Serves TLS from a mounted Secret, and follows its renewals.

The kubelet renews a Secret by swapping the `..data` symlink and deleting the old directory, so the
files are opened by path for each new connection. Connections that are already open are not disturbed.
"""

import logging
import pathlib
import ssl
import threading
from typing import Any

from cryptography import x509

from gpuslice import errors

CERTIFICATE_FILE = "tls.crt"
KEY_FILE = "tls.key"

log = logging.getLogger(__name__)


class CertificateError(errors.UserError):
    """A directory does not hold a certificate and its key."""


class Rotation:
    """Thread-safe. Raises `CertificateError` unless it can start with a good pair."""

    def __init__(self, directory: pathlib.Path) -> None:
        self._files = (directory / CERTIFICATE_FILE, directory / KEY_FILE)
        self._lock = threading.Lock()
        self._tried = self._contents()
        self._context, self._expiry = self._load(), self._read_expiry()

    def context(self) -> ssl.SSLContext:
        """Uses the files on disk, or the last good pair while those are missing, partial or mismatched."""
        with self._lock:
            if (contents := self._contents()) != self._tried:
                try:
                    self._context, self._expiry = self._load(), self._read_expiry()
                    log.info("serving the renewed certificate")
                except CertificateError as error:
                    log.warning("keeping the last good certificate: %s", error)
                # OpenSSL reads the files itself. If they changed meanwhile, it is unknown what it saw.
                self._tried = contents if contents == self._contents() else None
            return self._context

    def expiry(self) -> float | None:
        """When the certificate that a new connection gets expires, in seconds since 1970."""
        self.context()
        return self._expiry

    def gunicorn_settings(self) -> dict[str, Any]:
        certificate, key = map(str, self._files)
        return {
            "certfile": certificate,
            "keyfile": key,
            "ssl_context": lambda _config, _default: self.context(),
        }

    def _contents(self) -> tuple[bytes, ...] | None:
        try:
            return tuple(path.read_bytes() for path in self._files)
        except OSError:
            return ()

    def _read_expiry(self) -> float | None:
        try:
            certificate = x509.load_pem_x509_certificate(self._files[0].read_bytes())
        except (OSError, ValueError):  # OpenSSL takes more forms, and serving must not depend on this
            return None
        return certificate.not_valid_after_utc.timestamp()

    def _load(self) -> ssl.SSLContext:
        certificate, key = self._files
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            # Without a password, OpenSSL would prompt for that of an encrypted key.
            context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError as error:
            raise CertificateError(
                f"{certificate} and {key} are not a matching pair; "
                "they must hold a certificate and its unencrypted key, in PEM"
            ) from error
        except OSError as error:
            raise CertificateError(
                f"cannot read {certificate} and {key}: {error.strerror}; mount a TLS Secret there"
            ) from error
        return context
