"""Keeps the node's usage in a Lease, where one list or watch finds that of every node.

It is not on the Node, whose every write goes to all who watch nodes.
"""

import datetime
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from gpuslice.api import names, objects, usage_reports
from gpuslice.k8s import kube

log = logging.getLogger(__name__)

# How long after a write the next may come: for a container that came or went, for other amounts, for neither.
_ARRIVAL_SECONDS, _CHANGE_SECONDS, _RENEW_SECONDS = 2.0, 10.0, 60.0
_CHECK_SECONDS = 1.0


class Reporter:
    def __init__(
        self,
        api: kube.Client,
        namespace: str,
        node: str,
        measured: Callable[[], usage_reports.Usage],
        owner: Callable[[], objects.Pod | None] = lambda: None,
    ) -> None:
        """The Lease goes with its `owner`, the agent's own pod."""
        self._api = api
        self._leases = usage_reports.leases(namespace)
        self._node = node
        self._measured = measured
        self._owner = owner
        self._written = usage_reports.Usage()
        self._written_at = self._failed_at = float("-inf")
        self._problem = ""

    def start(self, stopped: threading.Event) -> None:
        def run() -> None:
            while not stopped.wait(_CHECK_SECONDS):
                self.step(time.monotonic())

        threading.Thread(target=run, name="usage", daemon=True).start()

    def step(self, now: float) -> None:
        usage = self._measured()
        if now - self._failed_at < _CHANGE_SECONDS or now - self._written_at < self._pause(usage):
            return
        try:
            self._write(usage)
        except kube.ApiError as error:
            if str(error) != self._problem:
                log.warning("cannot publish usage, so `gpuslice top` lacks this node: %s", error)
            self._problem, self._failed_at = str(error), now
            return
        self._written, self._written_at, self._problem = usage, now, ""

    def _pause(self, usage: usage_reports.Usage) -> float:
        if usage == self._written:
            return _RENEW_SECONDS
        return _CHANGE_SECONDS if _outline(usage) == _outline(self._written) else _ARRIVAL_SECONDS

    def _write(self, usage: usage_reports.Usage) -> None:
        metadata: dict[str, Any] = {
            "name": self._node,
            "labels": {names.USAGE: "true"},
            "annotations": {names.USAGE: usage_reports.encode(usage)},
        }
        if pod := self._owner():
            owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid}
            metadata["ownerReferences"] = [owner]
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"renewTime": now, "leaseDurationSeconds": usage_reports.STALE_SECONDS}
        body = {"metadata": metadata, "spec": spec}
        try:
            self._api.patch(f"{self._leases}/{self._node}", body)
        except kube.ApiError as error:
            if error.status != 404:
                raise
            self._api.create(self._leases, body)


def _outline(usage: usage_reports.Usage) -> object:
    uses = (*usage.containers, *usage.strays)
    return usage.cards, [(each.uid, each.container, each.uuid, each.used_mib > 0) for each in uses]
