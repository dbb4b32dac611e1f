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
from gpuslice.server import logs, loops

log = logging.getLogger(__name__)

# How long after a write the next may come: for a container that came or went, for other amounts, for neither.
_ARRIVAL_SECONDS, _CHANGE_SECONDS, _RENEW_SECONDS = 2.0, 10.0, 60.0
_CHECK_SECONDS = 1.0


class LeaseWriter:
    def __init__(
        self,
        api: kube.Client,
        namespace: str,
        node: str,
        measured: Callable[[], usage_reports.Usage],
        owner: Callable[[], objects.Pod | None] = lambda: None,
    ) -> None:
        """The Lease is deleted with its `owner`, the agent's own pod."""
        self._api = api
        self._leases = usage_reports.leases(namespace)
        self._node = node
        self._measured = measured
        self._owner = owner
        self._written = usage_reports.Usage()
        self._written_at = self._not_before = float("-inf")
        self._problems = logs.Problems(log)

    def start(self, stopped: threading.Event) -> None:
        self._not_before = time.monotonic() + _CHECK_SECONDS  # by when the node's pods are usually listed
        loops.Loop("publishing usage", lambda: self.step(time.monotonic()), stopped, _CHECK_SECONDS).start()

    def step(self, now: float) -> None:
        usage = self._measured()
        if now < self._not_before or now - self._written_at < self._pause(usage):
            return
        try:
            self._write(usage)
        except kube.ApiError as error:
            self._problems.report(f"cannot publish usage, so `gpuslice top` lacks this node: {error}")
            self._not_before = now + _CHANGE_SECONDS
            return
        self._written, self._written_at = usage, now
        self._problems.report(None)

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
        with kube.ignoring(404):
            self._api.patch(f"{self._leases}/{self._node}", body)
            return
        self._api.create(self._leases, body)


def _outline(usage: usage_reports.Usage) -> object:
    uses = (*usage.containers, *usage.strays)
    shares = [(use.uid, use.container, use.uuid, use.granted_mib, use.used_mib > 0) for use in uses]
    return usage.cards, shares, usage.resizes
