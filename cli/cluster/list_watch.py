"""The lists that a view is made of, and what to say when one cannot be read."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from gpuslice.api import objects
from gpuslice.k8s import informer, kube

T = TypeVar("T", bound=objects.Object)

FORBIDDEN = 403
AWAY = "The API server does not answer, so this may be out of date or incomplete."
_GONE = 410
_RETRY_SECONDS = 1.0
_FORBIDDEN_RETRY_SECONDS = 10.0


class Route(NamedTuple):
    path: str
    refusal: str  # what is lacking without the right to it, and which right that is


def lacking(effect: str, resource: str) -> str:
    return f"{effect}: that needs the right to list and watch {resource}."


class Source(Generic[T]):
    """The objects at the first route that the user may list."""

    def __init__(
        self,
        api: kube.Client,
        what: str,
        kind: type[T],
        routes: Sequence[Route],
        query: kube.Query,
        changed: Callable[[], None],
        wanted: Callable[[T], bool] = lambda _: True,
    ) -> None:
        self.settled = False  # it has been listed, or that has failed
        self.whole = False  # the first route has been listed
        self.refusals: list[str] = []
        self.error: kube.ApiError | None = None  # anything but a lack of rights
        self._api, self._what, self._kind, self._routes, self._query = api, what, kind, routes, query
        self._changed, self._wanted = changed, wanted
        self._items: dict[str, T] = {}
        self._watches: list[informer.Watch[T]] = []
        self._stopped = threading.Event()

    @property
    def items(self) -> list[T]:
        return list(self._items.copy().values())

    @property
    def refused(self) -> bool:
        """Whether the user may list none of it."""
        return len(self.refusals) == len(self._routes)

    @property
    def listed(self) -> bool:
        """Whether any route has been listed, however long ago."""
        return self.whole or (bool(self.refusals) and not self.refused)

    @property
    def missing(self) -> list[str]:
        if self.error is None:
            return self.refusals
        # Without an answer the text is the same for every source, so that it is said once.
        if not self.error.status:
            return [*self.refusals, AWAY]
        return [*self.refusals, f"The {self._what} may be out of date or incomplete: {self.error}"]

    def put(self, item: T) -> None:
        if not self._wanted(item):
            self.remove(item)
            return
        self._items[item.metadata.uid] = item
        self._changed()

    def remove(self, item: objects.Object) -> None:
        if self._items.pop(item.metadata.uid, None):
            self._changed()

    def read(self) -> None:
        for number, route in enumerate(self._routes):
            try:
                listed = informer.list_all(self._api, route.path, self._kind, self._query)
                self._items = {item.metadata.uid: item for item in listed if self._wanted(item)}
                self._settle(number)
                return
            except kube.ApiError as error:
                if error.status != FORBIDDEN:
                    self._fail(error)
                    return
        self._settle(len(self._routes))

    def follow(self) -> None:
        """Until `stop`. With the right to list but not to watch, that comes to listing now and then."""
        while not self._stopped.is_set():
            self._stopped.wait(self._follow_until_error())

    def stop(self) -> None:
        self._stopped.set()
        for watch in self._watches:
            watch.stop()

    def _follow_until_error(self) -> float:
        for number in range(len(self._routes)):
            error, listed = self._watch(number)
            if error is None or (error.status == _GONE and listed):
                return 0
            if error.status != FORBIDDEN:
                self._fail(error)
                return _RETRY_SECONDS
            if listed:
                return _FORBIDDEN_RETRY_SECONDS
        self._items = {}
        self._settle(len(self._routes))
        return _FORBIDDEN_RETRY_SECONDS

    def _watch(self, number: int) -> tuple[kube.ApiError | None, bool]:
        """Why it ended, and whether it came as far as a whole list."""
        found = _Relay[T]()

        def listed() -> None:
            # Swapped in at once, so that half a list never looks like free cards.
            self._items = {uid: item for uid, item in found.items.items() if self._wanted(item)}
            found.target = self
            self._settle(number)
            self._changed()

        self._watches = [informer.Watch(self._api, self._routes[number].path, self._kind, found, self._query)]
        try:
            if not self._stopped.is_set():
                self._watches[0].run_until_error(listed)
        except kube.ApiError as error:
            return error, found.target is not None
        except Exception as error:  # such as a proxy's page in place of JSON; the view must say so
            return kube.ApiError(500, f"unreadable answer: {error}"), False
        return None, True

    def _settle(self, refused: int) -> None:
        refusals = [route.refusal for route in self._routes[:refused]]
        same = self.settled and not self.error and refusals == self.refusals
        self.refusals, self.whole, self.error, self.settled = refusals, not refused, None, True
        if not same:
            self._changed()

    def _fail(self, error: kube.ApiError) -> None:
        before = self.missing
        self.error, self.settled = error, True
        if self.missing != before:
            self._changed()


class _Relay(Generic[T]):
    """Collects a list, and passes on the changes after it."""

    def __init__(self) -> None:
        self.items: dict[str, T] = {}
        self.target: Source[T] | None = None

    def put(self, item: T) -> None:
        if self.target:
            self.items.clear()
            self.target.put(item)
        else:
            self.items[item.metadata.uid] = item

    def remove(self, item: objects.Object) -> None:
        if self.target:
            self.target.remove(item)
