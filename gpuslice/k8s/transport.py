"""Opens connections to the API server, through the proxy that kubectl would choose."""

import contextlib
import ipaddress
import os
import socket
import urllib.parse
from collections.abc import Mapping
from typing import Any

import urllib3
from urllib3 import connection

_CONNECTIONS = 64
# Load balancers forget an idle connection after a few minutes, and the next call on it would hang.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [
    *connection.HTTPConnection.default_socket_options,
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), n)
        for name, n in _KEEP_ALIVE.items()
        if hasattr(socket, name)
    ),
]


def pool(server: str, proxy_url: str | None = None, **tls: Any) -> urllib3.PoolManager:
    """`proxy_url` is the kubeconfig's, which wins over the variables. Raises `ValueError` for a bad proxy."""
    options = {"maxsize": _CONNECTIONS, "socket_options": _SOCKET_OPTIONS, **tls}
    if not (proxy := proxy_url or proxy_for(server)):
        return urllib3.PoolManager(**options)
    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    if url.scheme not in ("http", "https"):
        raise ValueError(f"the proxy at {url.host} uses {url.scheme}; use an HTTP proxy, or set NO_PROXY")
    headers = urllib3.make_headers(proxy_basic_auth=url.auth and urllib.parse.unquote(url.auth))
    return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=headers, **options)


def proxy_for(server: str, variables: Mapping[str, str] = os.environ) -> str | None:
    """By Go's rules. Python's own know no address ranges, which is how clusters exempt their Services."""
    url = urllib.parse.urlsplit(server)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)

    def variable(name: str) -> str:
        return variables.get(name.upper()) or variables.get(name) or ""

    exempt = ["localhost", "127.0.0.0/8", "::1", *variable("no_proxy").lower().split(",")]
    if any(_covers(entry.strip(), host, port) for entry in exempt):
        return None
    return variable(f"{url.scheme}_proxy") or None


def _covers(entry: str, host: str, port: int) -> bool:
    name = entry.removesuffix(f":{port}").strip("[]")
    for network in (entry, name):
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    if name.startswith((".", "*.")):
        return host.endswith(name.removeprefix("*"))
    return name == "*" or (bool(name) and f".{host}".endswith(f".{name}"))
