"""A pod's own way to the API server, found without the official client, whose import takes over 40 MiB."""

import contextlib
import os
import pathlib
import time
from collections.abc import Callable, Mapping

DIRECTORY = pathlib.Path("/var/run/secrets/kubernetes.io/serviceaccount")
REREAD_SECONDS = 60.0  # the kubelet replaces a token at least two minutes before it expires


class Account:
    def __init__(self, host: str, directory: pathlib.Path, clock: Callable[[], float]) -> None:
        self.host = host
        self.authority = directory / "ca.crt"
        self._file = directory / "token"
        self._clock = clock
        self._token, self._read_at = self._file.read_text().strip(), clock()

    @property
    def complete(self) -> bool:
        return bool(self._token and self.authority.read_bytes())

    def headers(self) -> dict[str, str]:
        if (now := self._clock()) - self._read_at >= REREAD_SECONDS:
            with contextlib.suppress(OSError):  # the last token may still hold, and the next call tries again
                if token := self._file.read_text().strip():
                    self._token, self._read_at = token, now
        return {"Authorization": f"Bearer {self._token}"}


def find(
    variables: Mapping[str, str] = os.environ,
    directory: pathlib.Path = DIRECTORY,
    clock: Callable[[], float] = time.monotonic,
) -> Account | None:
    """None outside a pod, and in one that has no token."""
    host, port = variables.get("KUBERNETES_SERVICE_HOST"), variables.get("KUBERNETES_SERVICE_PORT")
    if not (host and port):
        return None
    try:
        account = Account(f"https://{f'[{host}]' if ':' in host else host}:{port}", directory, clock)
        return account if account.complete else None
    except (OSError, UnicodeDecodeError):
        return None
