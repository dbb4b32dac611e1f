"""Asks Prometheus's query API. No message holds the credentials of its URL."""

import re
import urllib.parse
from typing import NamedTuple

import msgspec
import urllib3

from cli.printers import text
from gpuslice import errors

_TIMEOUT = urllib3.Timeout(connect=10, read=150)  # Prometheus itself gives up on a query after 2 minutes
_EXAMPLE = "http://localhost:9090"
_URL = re.compile(
    r"(?P<scheme>[a-z]+://)?(?:(?P<credentials>.*)@)?(?P<place>[^?#]*)(?P<rest>.*)", re.I | re.S
)


class PrometheusError(errors.UserError):
    """Prometheus cannot be asked, or lacks what a report needs."""


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float


class _Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Data(msgspec.Struct):
    result: list[_Series] = []


class _Answer(msgspec.Struct):
    status: str
    data: _Data = msgspec.field(default_factory=_Data)
    error: str = ""
    warnings: list[str] = []


class Client:
    def __init__(self, url: str) -> None:
        self.url, credentials = _split(url.strip())
        self.warnings: list[str] = []  # Prometheus's own, such as that a remote store did not answer
        headers = urllib3.make_headers(accept_encoding=True, basic_auth=credentials)
        self._pool = urllib3.PoolManager(headers=headers, timeout=_TIMEOUT, retries=False)

    def query(self, expression: str, at: float | None = None) -> list[Sample]:
        fields = {"query": expression} | ({} if at is None else {"time": str(at)})
        try:
            response = self._pool.request("GET", f"{self.url}/api/v1/query", fields=fields, redirect=False)
        except urllib3.exceptions.SSLError as error:
            fix = "name its authority's certificate in SSL_CERT_FILE, or write http:// if it has no TLS"
            raise self.error(f"gave no trusted TLS connection ({error}); {fix}") from error
        except urllib3.exceptions.HTTPError as error:
            fix = "check --prometheus, and that Prometheus or `kubectl port-forward` is running"
            raise self.error(f"did not answer ({error.__cause__ or error}); {fix}") from error
        try:
            answer = msgspec.json.decode(response.data, type=_Answer)
        except (msgspec.DecodeError, UnicodeError):
            answer = None
        if answer and answer.status == "error" and response.status not in (401, 403, 404):
            raise self.error(f"refused a query ({answer.error}); try a shorter --since, or read its log")
        if not (answer and answer.status == "success"):
            raise self.error(_not_the_api(response))
        self.warnings += [warning for warning in answer.warnings if warning not in self.warnings]
        return [Sample(series.metric, float(series.value[1])) for series in answer.data.result]

    def error(self, problem: str) -> PrometheusError:
        return PrometheusError(text.plain(f"Prometheus at {self.url} {problem}"))


def _split(url: str) -> tuple[str, str | None]:
    """The URL that may be shown, and the credentials, one character for each byte."""
    parts = _URL.fullmatch(url)
    assert parts
    shown, credentials = (parts["scheme"] or "") + parts["place"].rstrip("/"), parts["credentials"]
    if re.search("[/?#]", credentials or ""):
        raise PrometheusError(
            "--prometheus has /, ? or # before an @; in a password, write them as %2F, %3F and %23"
        )
    try:
        parsed = urllib3.util.parse_url(shown)
    except urllib3.exceptions.LocationParseError:
        parsed = urllib3.util.Url()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise PrometheusError(f"--prometheus: {shown!r} is not an HTTP URL; write one such as {_EXAMPLE}")
    if parts["rest"]:
        raise PrometheusError(f"--prometheus: leave out the ? or # after {shown!r}, and all that follows it")
    if not credentials:
        return shown, None
    user, _, password = credentials.partition(":")
    return shown, urllib.parse.unquote_to_bytes(f"{user}:{password}").decode("latin-1")


def _not_the_api(response: urllib3.BaseHTTPResponse) -> str:
    """The body and a redirect's target are left out, since either may repeat the credentials."""
    status, direct = f"HTTP {response.status}", "reach it directly with `kubectl port-forward`"
    if response.status in (401, 403):
        return f"refused access ({status}); check USER:PASSWORD@ before the host in --prometheus, or {direct}"
    if response.status == 404:
        return (
            f"has no /api/v1/query ({status}); "
            "end --prometheus with the server's path prefix, such as /prometheus, and nothing after it"
        )
    if response.get_redirect_location():
        return f"redirects ({status}), perhaps to a login page; give --prometheus its final URL, or {direct}"
    if response.status >= 500:
        return f"is not serving ({status}); try again once it is ready"
    if "html" in response.headers.get("Content-Type", ""):
        return f"answered with a web page ({status}), perhaps to log in; check --prometheus, or {direct}"
    return f"did not answer as Prometheus does ({status}); check the host and port in --prometheus"
