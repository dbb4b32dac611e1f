"""An admission is logged under the UID that the pod gets afterwards."""

import logging

import msgspec
import pytest

from tests.webhook import helpers
from webhook.serve import reviews, tracing


class Webhook:
    def __init__(self):
        self.now = 0
        self.trail = tracing.Trail(lambda: self.now)

    def admit(self, **metadata):
        pod = helpers.pod(helpers.container(core=5))
        pod["metadata"] |= metadata
        reviews.answer(helpers.review(pod), helpers.NO_POLICIES, note=self.trail.admitted)
        return helpers.admit(pod)

    def store(self, admitted, uid, name="sample"):
        metadata = {key: value for key, value in admitted["metadata"].items() if value}
        self.trail.put(msgspec.convert({"metadata": metadata | {"uid": uid, "name": name}}, tracing._Pod))


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO)
    return lambda: [(each.pod, each.uid) for each in caplog.records]


def test_a_pod_is_logged_once(logged):
    webhook = Webhook()
    admitted = webhook.admit()
    webhook.store(admitted, "u1")
    webhook.store(admitted, "u1")
    assert logged() == [("team/sample", "u1")]


def test_a_sibling_that_another_replica_admitted_does_not_take_a_pods_line(logged):
    webhook = Webhook()
    admitted = webhook.admit(name="", generateName="web-")
    webhook.store(admitted, "theirs", "web-1")
    webhook.store(admitted, "ours", "web-2")
    assert ("team/web-2", "ours") in logged()


def test_a_pod_that_this_replica_did_not_just_admit_is_not_logged(logged):
    webhook = Webhook()
    admitted = webhook.admit()
    webhook.store(admitted, "u1", "other")
    webhook.now = 3600
    webhook.store(admitted, "u2")
    assert logged() == []
