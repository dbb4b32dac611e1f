"""Where a server listens."""

from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse(text: str) -> Address:
    """Reads `HOST:PORT`, `[::1]:PORT`, or `:PORT` for every IPv4 interface."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and int(port) < 2**16):
        raise ValueError(f"{text!r} is not an address; write HOST:PORT, such as 127.0.0.1:8080")
    return Address(host.strip("[]") or "0.0.0.0", int(port))
