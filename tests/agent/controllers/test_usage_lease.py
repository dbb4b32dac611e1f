"""The Lease with a node's usage, on a clock of its own."""

import datetime

import msgspec

from agent.controllers import usage_lease
from gpuslice.api import usage_reports
from tests import fake_api
from tests.agent import helpers

OWNER = helpers.pod("agent")


def using(mib, *pods):
    return usage_reports.Usage(
        ("GPU-a",), tuple(usage_reports.Use("GPU-a", p, p, "main", 100, 0, mib) for p in pods)
    )


class Node:
    def __init__(self):
        self.now, self.calls, self.api = 0, [], fake_api.Server()
        self.api.before = lambda request: request.verb == "patch" and self.calls.append(self.now)
        self._reporter = usage_lease.LeaseWriter(
            self.api.client, "ns", "n", lambda: self.usage, lambda: OWNER
        )

    @property
    def lease(self):
        return self.api.get("/apis/coordination.k8s.io/v1/namespaces/ns/leases/n")

    def run(self, seconds, usage):
        self.usage = usage
        for _ in range(seconds):
            self._reporter.step(self.now)
            self.now += 1
        return self.calls


def test_the_lease_is_created_readable_and_owned_by_the_agents_pod():
    node = Node()
    node.run(1, using(5, "a"))
    read = msgspec.convert(node.lease, usage_reports.Lease).usage(datetime.datetime.now(datetime.UTC))
    assert read.containers == using(5, "a").containers
    assert node.lease["metadata"]["ownerReferences"][0]["uid"] == OWNER.metadata.uid


def test_an_arrival_is_written_soon_an_amount_later_and_no_change_rarely():
    node = Node()
    node.run(1, using(5, "a"))
    node.run(2, using(5, "a", "b"))
    assert node.run(80, using(6, "a", "b")) == [0, 2, 12, 72]


def test_a_refusal_is_logged_once_and_retried_slowly(caplog):
    node = Node()
    node.api.fail(403)
    assert node.run(25, using(5, "a")) == [0, 10, 20]
    assert caplog.text.count("cannot publish usage") == 1
    node.api.recover()
    node.run(10, using(5, "a"))
    assert node.lease
