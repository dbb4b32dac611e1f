"""The one adapter to the Kubernetes API.

The official client finds a kubeconfig's credentials and refreshes them; a pod does without it. Bodies go
as raw JSON: its models are a hundred times slower, and it raises after a Binding that succeeded.
"""

import contextlib
import datetime
import logging
import os
import pathlib
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import urllib3

from gpuslice import errors
from gpuslice.api import objects
from gpuslice.k8s import in_cluster, transport

T = TypeVar("T")
Query = Mapping[str, str]

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_CONNECT_SECONDS = 3.0
_READ_SECONDS = 30.0
_LONGEST_EVENT = 1024
# Only a request that never left is sent again: a write may have landed though its answer was lost.
_RETRY = urllib3.Retry(connect=1, read=0, other=0, redirect=0, status=0, respect_retry_after_header=False)


class ApiError(errors.UserError):
    """A call failed. `status` is the HTTP status, or 0 when no answer came."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        # An overloaded API server means a pause, even where it names none.
        self.retry_after = retry_after or float(status == 429)

    @property
    def definite(self) -> bool:
        """Whether it is certain that the call changed nothing."""
        return 400 <= self.status < 500


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Leaves the block without an error if the API server answers with one of these."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


class Client:
    """Thread-safe. Paths are the API's own, such as `/api/v1/nodes/node-1`."""

    def __init__(self, configuration: Any) -> None:
        """Takes a pod's account, or the official client's configuration."""
        self._configuration = configuration
        self._pool: Any
        self._credentials: Callable[[], dict[str, str]]
        if isinstance(configuration, in_cluster.Account):
            self._pool = transport.pool(configuration.host, ca_certs=str(configuration.authority))
            self._credentials = configuration.headers
            return
        self._pool = transport.pool(
            configuration.host,
            configuration.proxy,
            cert_reqs="REQUIRED" if configuration.verify_ssl else "NONE",
            ca_certs=configuration.ssl_ca_cert,
            cert_file=configuration.cert_file,
            key_file=configuration.key_file,
            **({"server_hostname": configuration.tls_server_name} if configuration.tls_server_name else {}),
        )
        self._credentials = lambda: {
            auth["key"]: auth["value"] for auth in configuration.auth_settings().values()
        }

    def get(self, path: str, query: Query | None = None) -> Any:
        return self.request("GET", path, query=query)

    def read(self, path: str, kind: type[T], query: Query | None = None) -> T:
        """Like `get`, but decodes only the fields that `kind` has."""
        return self._decode(self._open("GET", path, query).data, kind)

    def find(self, path: str, kind: type[T]) -> T | None:
        """Like `read`, but None if there is no such object."""
        with ignoring(404):
            return self.read(path, kind)
        return None

    def text(self, path: str, query: Query | None = None, *, method: str = "GET", body: object = None) -> str:
        """For an answer that is not JSON, such as a log, or that is not worth decoding."""
        return str(self._open(method, path, query, body).data.decode(errors="replace"))

    def create(self, path: str, body: object, query: Query | None = None) -> Any:
        return self.request("POST", path, body, query)

    def patch(self, path: str, body: object, query: Query | None = None) -> Any:
        """A list is a JSON patch, anything else a merge patch."""
        return self.request("PATCH", path, body, query, JSON_PATCH if isinstance(body, list) else MERGE_PATCH)

    def delete(self, path: str, query: Query | None = None) -> Any:
        return self.request("DELETE", path, query=query)

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        content_type: str = "application/json",
    ) -> Any:
        return self._decode(self._open(method, path, query, body, content_type).data, object)

    def lines(self, path: str, query: Query, *, silence_seconds: float) -> Iterator[bytes]:
        """The lines of a streamed answer, as they arrive."""
        response = self._open("GET", path, query, stream_seconds=silence_seconds)
        try:
            with self._translated():
                rest = b""
                for chunk in response.stream(2**16):
                    *whole, rest = (rest + chunk).split(b"\n")
                    yield from whole
        finally:
            response.close()
            response.release_conn()

    def bind(self, pod: objects.Metadata, node: str, annotations: Mapping[str, str]) -> None:
        """Sets the node and the annotations in one write, and only on the pod with this UID."""
        metadata = {"name": pod.name, "uid": pod.uid, "annotations": annotations}
        self.create(
            f"{pod_path(pod)}/binding", {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        )

    def evict(self, pod: objects.Metadata, *, dry_run: bool = False) -> None:
        """Respects disruption budgets, with status 429. A pod that is already gone is no error."""
        options = {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []}
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        with ignoring(404, 409):
            self.create(f"{pod_path(pod)}/eviction", {**body, "deleteOptions": options})

    def delete_pod(self, pod: objects.Metadata) -> None:
        """Only the pod with this UID. One that is already gone is no error."""
        with ignoring(404, 409):
            self.request("DELETE", pod_path(pod), {"preconditions": {"uid": pod.uid}})

    def set_finalizers(self, pod: objects.Metadata, finalizers: Sequence[str]) -> None:
        """Fails with 409 if the pod has changed since it was read."""
        self.patch(
            pod_path(pod), {"metadata": {"resourceVersion": pod.resource_version, "finalizers": finalizers}}
        )

    def annotate(self, path: str, annotations: Mapping[str, str | None], *, uid: str = "") -> None:
        """With a `uid`, a newer object of the same name is left alone."""
        self.patch(path, {"metadata": {"annotations": annotations, **({"uid": uid} if uid else {})}})

    def annotate_unchanged(
        self, path: str, read: objects.Metadata, annotations: Mapping[str, str | None]
    ) -> None:
        """Fails with 409 if the object has changed since it was read."""
        self.patch(path, {"metadata": {"resourceVersion": read.resource_version, "annotations": annotations}})

    def event(
        self,
        kind: str,
        about: objects.Metadata,
        *,
        reason: str,
        message: str,
        source: str,
        warning: bool = True,
    ) -> None:
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        subject = {"apiVersion": "v1", "kind": kind, "name": about.name, "namespace": about.namespace}
        body = {
            "metadata": {"generateName": "gpuslice-"},
            "involvedObject": {**subject, "uid": about.uid},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:_LONGEST_EVENT],
            "source": {"component": source},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self.create(f"/api/v1/namespaces/{about.namespace or 'default'}/events", body)

    def try_event(self, kind: str, about: objects.Metadata, reason: str, message: str, source: str) -> bool:
        """Records a warning, and says whether that worked. A failure is only logged."""
        try:
            self.event(kind, about, reason=reason, message=message, source=source)
        except ApiError as error:
            logging.getLogger(__name__).warning("cannot record that as an Event: %s", error)
            return False
        return True

    def _decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.DecodeError as error:  # such as a proxy's login page
            raise ApiError(
                502, f"the answer is not the API server's ({error}); check its address and any proxy"
            ) from error

    def _open(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: object = None,
        content_type: str = "application/json",
        stream_seconds: float | None = None,
    ) -> Any:
        url = self._configuration.host + path + (f"?{urllib.parse.urlencode(query)}" if query else "")
        # Asked for on every call, because that is what makes the client reread an expiring token.
        try:
            headers = urllib3.HTTPHeaderDict(self._credentials())
        except errors.UserError as error:
            raise ApiError(401, str(error)) from error
        headers.extend(getattr(self._configuration, "impersonation", ()))
        headers |= {"Accept": "application/json", "Content-Type": content_type, "User-Agent": "gpuslice"}
        with self._translated():
            response = self._pool.request(
                method,
                url,
                body=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=stream_seconds or _READ_SECONDS),
                retries=_RETRY,
                preload_content=stream_seconds is None,
            )
            if response.status >= 300:
                pause = response.headers.get("Retry-After", "")
                message = _message(response.status, response.data)
                raise ApiError(response.status, message, int(pause) if pause.isdecimal() else 0)
        return response

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = getattr(error, "reason", None) or error
            raise ApiError(
                0, f"no answer from the API server at {self._configuration.host}: {cause}"
            ) from error


def _message(status: int, body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return f"HTTP {status}: {body[:200].decode(errors='replace')}"


def namespaced(namespace: str, resource: str) -> str:
    return f"/api/v1/namespaces/{urllib.parse.quote(namespace, safe='')}/{resource}"


def pod_path(pod: objects.Metadata) -> str:
    return namespaced(pod.namespace, f"pods/{urllib.parse.quote(pod.name, safe='')}")


def _has_own_kubeconfig() -> bool:
    try:
        return pathlib.Path("~/.kube/config").expanduser().exists()
    except (OSError, RuntimeError):  # a pod's user may have no home
        return False


def connect(kubeconfig: str | os.PathLike[str] | None = None, context: str | None = None) -> Client:
    """Uses the given kubeconfig; else, as kubectl does, `KUBECONFIG`, the user's, or the pod's account."""
    path = os.fspath(kubeconfig) if kubeconfig else os.environ.get("KUBECONFIG")
    in_pod = not (path or context or _has_own_kubeconfig()) and "KUBERNETES_SERVICE_HOST" in os.environ
    try:
        if in_pod and (account := in_cluster.find()):
            return Client(account)
        from gpuslice.k8s import kubeconfigs

        return Client(kubeconfigs.load(path, context))
    except errors.UserError as error:
        raise ApiError(401, str(error)) from error
    except Exception as error:  # a malformed kubeconfig raises whatever its parser trips over
        where = path or ("the pod's service account" if in_pod else "the default kubeconfig")
        raise ApiError(0, f"cannot use {where}: {error} Pass --kubeconfig or set KUBECONFIG.") from error


def default_namespace(kubeconfig: str | os.PathLike[str] | None = None, context: str | None = None) -> str:
    """As kubectl chooses it: the context's, or else the pod's own, or else `default`."""
    from gpuslice.k8s import kubeconfigs

    with contextlib.suppress(Exception):  # `connect` reports a bad kubeconfig
        return kubeconfigs.namespace(
            os.fspath(kubeconfig) if kubeconfig else os.environ.get("KUBECONFIG"), context
        )
    with contextlib.suppress(OSError):
        return (in_cluster.DIRECTORY / "namespace").read_text().strip()
    return "default"
