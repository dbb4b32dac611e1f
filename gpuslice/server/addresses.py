"""Where a server listens."""

import socket
from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self) -> socket.socket:
        """On `::` it takes IPv4 too, whatever the node's default."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server(self, family=family, dualstack_ipv6=self.host == "::")


def parse(text: str) -> Address:
    """Reads `HOST:PORT`, `[::1]:PORT`, or `:PORT` for every interface of both IP families."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and int(port) < 2**16):
        raise ValueError(f"{text!r} is not an address; write HOST:PORT, such as 127.0.0.1:8080")
    return Address(host.strip("[]") or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0"), int(port))
