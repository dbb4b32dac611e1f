"""Keeps a copy of some Kubernetes objects current: it lists, then watches, and lists again when it must."""

import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Generic, NamedTuple, Protocol, TypeVar

import msgspec
import tenacity

from gpuslice.api import objects
from gpuslice.k8s import kube
from gpuslice.server import loops

Item = TypeVar("Item")
T = TypeVar("T", bound=objects.Object)
T_contra = TypeVar("T_contra", bound=objects.Object, contravariant=True)

_PAGE = 1000
_WATCH_SECONDS = 60  # the server ends each watch by then, so a longer silence is a dead connection


class Handler(Protocol[T_contra]):
    """Receives every change, on the watch's thread."""

    def put(self, item: T_contra, /) -> None: ...

    def remove(self, item: objects.Object, /) -> None:
        """The object is gone or no longer matches the query. Its name, namespace and UID are set."""


class _ListMetadata(objects.Fields):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(objects.Fields):
    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


class _Event(objects.Fields):
    type: str
    object: msgspec.Raw


def _pages(api: kube.Client, path: str, query: kube.Query) -> Iterator[_Page]:
    """The API server makes the next page while the caller works through this one."""

    def fetch(token: str) -> _Page:
        return api.read(path, _Page, {**query, "limit": str(_PAGE), "continue": token})

    page = fetch("")
    with futures.ThreadPoolExecutor(1) as pool:
        while page.metadata.next_page:
            coming = pool.submit(fetch, page.metadata.next_page)
            yield page
            page = coming.result()
    yield page


def list_all(
    api: kube.Client, path: str, kind: type[Item], query: kube.Query | None = None
) -> Iterator[Item]:
    for page in _pages(api, path, query or {}):
        yield from (msgspec.json.decode(raw, type=kind) for raw in page.items or ())


class Callbacks(NamedTuple, Generic[T]):
    """A handler that is made of two functions."""

    put: Callable[[T], None]
    remove: Callable[[objects.Object], None]


class Watch(Generic[T]):
    """`synced` is set while the handler has everything up to the last list and follows from there."""

    def __init__(
        self, api: kube.Client, path: str, kind: type[T], mirror: Handler[T], query: kube.Query | None = None
    ) -> None:
        self.synced = threading.Event()
        self._api = api
        self._path = path
        self._query = query or {}
        self._decoder = msgspec.json.Decoder(kind)
        self._handler = mirror
        self._known: dict[str, tuple[str, str]] = {}  # UID: namespace and name
        self._version = ""
        self._stopped = threading.Event()

    def start(self) -> "Watch[T]":
        loops.Loop(f"the watch of {self._path}", self._step, self._stopped, every=0).start()
        return self

    def stop(self) -> None:
        self._stopped.set()

    def run_until_error(self, listed: Callable[[], None]) -> None:
        """In place of `start`, for a caller that deals with `ApiError` itself. Each call lists anew."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: getattr(error, "status", 0) == 429),
            wait=loops.backoff,
            sleep=self._stopped.wait,  # type: ignore[arg-type]
            stop=tenacity.stop_when_event_set(self._stopped),
            reraise=True,
        )
        retrying(self._list)
        listed()
        while not self._stopped.is_set():
            retrying(self._follow)

    def _step(self) -> None:
        try:
            if not self._version:
                self.synced.clear()
                self._list()
                self.synced.set()
            self._follow()
        except Exception as error:
            if _must_list_again(error):
                self._version = ""
            raise

    def _list(self) -> None:
        missing = set(self._known)
        for page in _pages(self._api, self._path, self._query):
            for raw in page.items or ():
                item = self._decoder.decode(raw)
                missing.discard(item.metadata.uid)
                self._put(item)
        # Removals come last, so that a reader in between sees too much in use and never too little.
        for uid in missing:
            namespace, name = self._known.pop(uid)
            self._handler.remove(objects.Object(objects.Metadata(name=name, namespace=namespace, uid=uid)))
        self._version = page.metadata.resource_version

    def _follow(self) -> None:
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        for line in self._api.lines(self._path, query, silence_seconds=_WATCH_SECONDS + 10):
            if self._stopped.is_set():
                return
            event = msgspec.json.decode(line, type=_Event)
            if event.type == "ERROR":
                status = msgspec.json.decode(event.object)
                pause = (status.get("details") or {}).get("retryAfterSeconds", 0)
                raise kube.ApiError(status.get("code") or 500, status.get("message", ""), pause)
            if event.type == "BOOKMARK":
                item = msgspec.json.decode(event.object, type=objects.Object)
            elif event.type == "DELETED":
                item = self._decoder.decode(event.object)
                self._known.pop(item.metadata.uid, None)
                self._handler.remove(item)
            else:
                self._put(item := self._decoder.decode(event.object))
            self._version = item.metadata.resource_version

    def _put(self, item: T) -> None:
        self._known[item.metadata.uid] = (item.metadata.namespace, item.metadata.name)
        self._handler.put(item)


def _must_list_again(error: Exception) -> bool:
    """Only if the server cannot go on from our version, or if a change may have been lost on our side."""
    if not isinstance(error, kube.ApiError):
        return True
    return error.status == 410 or "too large resource version" in str(error).lower()
