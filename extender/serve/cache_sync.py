"""Makes sure that the ledger has all that another replica bound before this one took over.

The extender is not told of a takeover, but one always follows a silence. So after a silence it writes a
mark on its own pod, and answers once the watch has brought that mark, and with it all earlier writes.
"""

import secrets
import threading
import time

from gpuslice.api import names, objects
from gpuslice.k8s import kube

_SILENCE_SECONDS = 5.0  # less than a scheduler needs to lose the lease, restart and win it again
_TIMEOUT_SECONDS = 3.0


class Barrier:
    def __init__(self, api: kube.Client, own_pod: objects.Metadata) -> None:
        self._api = api
        self._pod = own_pod
        self._lock = threading.Lock()
        self._mark = ""
        self._arrived = threading.Event()
        self._current_until = 0.0

    def notice(self, pod: objects.Pod) -> None:
        if self._mark and pod.metadata.annotations.get(names.CAUGHT_UP) == self._mark:
            self._arrived.set()

    def behind(self) -> str | None:
        """Why the ledger may be behind, or None. Call it for each request of the scheduler."""
        with self._lock:
            if time.monotonic() > self._current_until:
                self._mark = secrets.token_hex(8)
                self._arrived.clear()
                try:
                    self._api.annotate(kube.pod_path(self._pod), {names.CAUGHT_UP: self._mark})
                except kube.ApiError as error:
                    return f"gpuslice cannot check that its ledger is current: {error}"
                if not self._arrived.wait(_TIMEOUT_SECONDS):
                    return "gpuslice is still catching up with the cluster's pods"
            self._current_until = time.monotonic() + _SILENCE_SECONDS
            return None
