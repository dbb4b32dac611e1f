"""Follows the policy ConfigMaps of a cluster, and the namespace labels that they match by."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import TypeVar

from gpuslice.api import names, objects
from gpuslice.k8s import informer, kube
from gpuslice.server import loops
from policies.api import policy_set
from policies.cache import last_good, namespaces, store

T = TypeVar("T", bound=objects.Object)

log = logging.getLogger(__name__)

_WAIT_SECONDS = 1
_RESAVE_SECONDS = 60  # brings the archive back if someone deletes it


class PolicyInformer:
    """`current` is replaced only by a change that can matter. `synced` is set once it is first complete.

    `cached` has the same policies, for use under a lock: where `current` would ask the API server for a
    namespace, it raises `policy_set.UnknownNamespace`.
    """

    def __init__(
        self, api: kube.Client, namespace: str, event_source: str | None, *, cards_only: bool = False
    ) -> None:
        self.current = self.cached = policy_set.PolicySet()
        self.synced = threading.Event()
        self._api = api
        self._namespace = namespace
        self._cards_only = cards_only
        self._event_source = event_source
        self._lock = threading.Lock()
        self._faults: list[tuple[objects.ConfigMap, str]] = []
        self._store = store.Store(lambda config_map, problem: self._faults.append((config_map, problem)))
        self._labels = namespaces.Labels(api, watched=not cards_only)
        self._archive = last_good.Archive(api, namespace)
        self._unsaved = threading.Event()
        self._stopped = threading.Event()
        self._stop_syncing = threading.Event()
        self._config_map_watch: informer.Watch[store.ConfigMap] | None = None
        labels = self._guarded(self._labels)
        self._namespace_watch = informer.Watch(api, namespaces.PATH, objects.Object, labels)
        if not cards_only:
            self._namespace_watch.start()
        loops.Loop("reading the policies", self._sync, self._stop_syncing, every=0).start()

    def stop(self) -> None:
        for event in (self._stopped, self._stop_syncing, self._unsaved):
            event.set()
        self._namespace_watch.stop()
        if self._config_map_watch:
            self._config_map_watch.stop()

    @property
    def problems(self) -> dict[str, str]:
        """What is wrong with each ConfigMap whose stored data is not in force, by its name."""
        with self._lock:
            return {name: self._with_effect(name, text) for name, text in self._store.problems.items()}

    def check(self, config_map: store.ConfigMap) -> None:
        """Raises `DocumentError` if this edit would not take effect."""
        with self._lock:
            self._store.check(config_map)

    def fetch_namespace(self, name: str) -> None:
        """Makes it known to `cached`, if it exists. Raises `ApiError`."""
        self._labels.look_up(name)

    def _sync(self) -> None:
        """Runs again and again until the policies are complete."""
        if not self._config_map_watch:
            saved = self._archive.load()
            with self._lock:
                self._store.restore(saved)
            path, query = kube.namespaced(self._namespace, "configmaps"), {"labelSelector": names.POLICY}
            handler = self._guarded(self._store)
            self._config_map_watch = informer.Watch(self._api, path, store.ConfigMap, handler, query).start()
        if not self._config_map_watch.synced.wait(_WAIT_SECONDS):
            return
        with self._changing():
            self._store.finish_restoring()
        by_labels = self.current.namespace_labels_in_use
        if by_labels and not self._cards_only and not self._namespace_watch.synced.wait(_WAIT_SECONDS):
            log.info("waiting for the list of namespaces, since a policy matches by their labels")
            return
        self.synced.set()
        self._stop_syncing.set()
        if self._event_source:
            loops.Loop(f"saving ConfigMap {last_good.NAME}", self._save, self._stopped, every=0).start()

    def _save(self) -> None:
        with self._lock:
            self._unsaved.clear()
            good, bad_now = self._store.good_data, set(self._store.problems)
        pause, reported = _WAIT_SECONDS, self._archive.left_out
        with kube.ignoring(409):  # another replica saved first
            self._archive.save(good, bad_now)
            pause = _RESAVE_SECONDS
        for name in self._archive.left_out - reported:
            problem = "no last good copy of it is kept, as the policies together are over 1 MiB; shorten them"
            about = objects.ConfigMap(objects.Metadata(name, self._namespace))
            self._report(about, f"ConfigMap {name}: {problem}")
        self._unsaved.wait(pause)

    def _guarded(self, handler: informer.Handler[T]) -> informer.Callbacks[T]:
        return informer.Callbacks(self._changing()(handler.put), self._changing()(handler.remove))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            before = self._store.good_data
            yield
            policies = self._store.current
            labels = self._labels.that_matter(policies)
            if (policies.all, labels) != (self.current.all, self.current.namespace_labels):
                self.current = policy_set.PolicySet(policies.all, labels, self._labels.look_up)
                self.cached = policy_set.PolicySet(policies.all, labels, self._labels.cached)
            if self._store.good_data != before:
                self._unsaved.set()
            faults = [
                (faulty, self._with_effect(faulty.metadata.name, text)) for faulty, text in self._faults
            ]
            self._faults.clear()
        for config_map, message in faults:
            self._report(config_map, message)

    def _with_effect(self, name: str, problem: str) -> str:
        if name in self._store.good_data:
            return f"{problem} (the last good policies of this ConfigMap stay in force)"
        return f"NONE of this ConfigMap's policies is in force, as no good version is known: {problem}"

    def _report(self, config_map: objects.ConfigMap, message: str) -> None:
        log.error("%s", message)
        if source := self._event_source:
            self._api.try_event("ConfigMap", config_map.metadata, "InvalidPolicy", message, source)


def follow(
    api: kube.Client, namespace: str, *, event_source: str | None = None, cards_only: bool = False
) -> PolicyInformer:
    """With an `event_source`, it also saves good data and raises Events. Only one component should pass it.

    With `cards_only`, namespaces are not followed: card policies do not match by them, and a rare question
    about a pod asks the API server.
    """
    return PolicyInformer(api, namespace, event_source, cards_only=cards_only)
