"""The Lease with a node's usage, on a clock of its own."""

import datetime

import msgspec

from agent import reporting
from gpuslice import kube, usages
from tests.agent import helpers

OWNER = helpers.pod("agent")


def using(mib, *pods):
    return usages.Usage(("GPU-a",), tuple(usages.Use("GPU-a", p, p, "main", 100, 0, mib) for p in pods))


class Node:
    def __init__(self):
        self.now, self.lease, self.refusal, self.calls = 0, None, None, []
        self._reporter = reporting.Reporter(self, "ns", "n", lambda: self.usage, lambda: OWNER)

    def patch(self, path, body):
        self.calls.append(self.now)
        if self.refusal or not self.lease:
            raise self.refusal or kube.ApiError(404, "not found")
        self.lease = body

    def create(self, path, body):
        self.lease = body

    def run(self, seconds, usage):
        self.usage = usage
        for _ in range(seconds):
            self._reporter.step(self.now)
            self.now += 1
        return self.calls


def test_the_lease_is_created_readable_and_owned_by_the_agents_pod():
    node = Node()
    node.run(1, using(5, "a"))
    read = msgspec.convert(node.lease, usages.Lease).usage(datetime.datetime.now(datetime.UTC))
    assert read.containers == using(5, "a").containers
    assert node.lease["metadata"]["ownerReferences"][0]["uid"] == OWNER.metadata.uid


def test_an_arrival_is_written_soon_an_amount_later_and_no_change_rarely():
    node = Node()
    node.run(1, using(5, "a"))
    node.run(2, using(5, "a", "b"))
    assert node.run(80, using(6, "a", "b")) == [0, 2, 12, 72]


def test_a_refusal_is_logged_once_and_retried_slowly(caplog):
    node = Node()
    node.refusal = kube.ApiError(403, "forbidden")
    assert node.run(25, using(5, "a")) == [0, 10, 20]
    assert caplog.text.count("cannot publish usage") == 1
    node.refusal = None
    node.run(10, using(5, "a"))
    assert node.lease
