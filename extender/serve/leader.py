"""Whether the kube-scheduler beside this extender is the one that leads."""

import contextlib
import threading

import msgspec

from gpuslice.api import objects, usage_reports
from gpuslice.k8s import kube

LEASE = "gpuslice-scheduler"
_TIMEOUT_SECONDS = 2.0  # a scrape must succeed also while the API server is away


class _Spec(objects.Fields):
    holder_identity: str | None = None


class _Lease(objects.Fields):
    spec: _Spec = msgspec.field(default_factory=_Spec)


class Leadership:
    def __init__(self, api: kube.Client, namespace: str, own_pod: str | None) -> None:
        """Without `own_pod` there is only this replica."""
        self._api = api
        self._path = f"{usage_reports.leases(namespace)}/{LEASE}"
        self._own_pod = own_pod
        self._leads = own_pod is None
        self._lock = threading.Lock()
        self._reader: threading.Thread | None = None

    def leads(self) -> bool:
        """By the Lease as it is now or, if that cannot be read in time, as it last was."""
        if self._own_pod:
            with self._lock:
                if not (self._reader and self._reader.is_alive()):
                    self._reader = threading.Thread(target=self._read, name="lease", daemon=True)
                    self._reader.start()
                reader = self._reader
            reader.join(_TIMEOUT_SECONDS)
        return self._leads

    def _read(self) -> None:
        with contextlib.suppress(kube.ApiError):
            holder = self._api.read(self._path, _Lease).spec.holder_identity or ""
            self._leads = holder.startswith(f"{self._own_pod}_")
