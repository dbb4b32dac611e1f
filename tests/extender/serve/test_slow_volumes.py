"""kube-scheduler waits up to 600 s for a pod's volumes, between filter and bind."""

import time

import msgspec
import pytest

from gpuslice.api import names, records
from tests import fake_api
from tests.builders import GI, ask, bound, node, pod
from tests.extender import served

CLAIM = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
EPHEMERAL = {"volumes": [{"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}]}
DEVICE = {"resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}]}
NO_CLAIM = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
PATH = "/api/v1/namespaces/default/pods/slow"


@pytest.fixture
def extender():
    api = fake_api.Server()
    api.put(served.NODES, node("n", 4 * GI))
    return served.Served(api)


def filtered(extender, spec, seconds_ago):
    slow = msgspec.to_builtins(pod(ask(4 * GI), name="slow"))
    slow["spec"] |= spec
    extender.api.put(served.PODS, slow)
    assert extender.filter(slow)["NodeNames"] == ["n"]
    extender.service.scheduler.expire(time.monotonic() + seconds_ago)
    return slow


@pytest.mark.parametrize("spec", [CLAIM, EPHEMERAL, DEVICE])
def test_a_pod_keeps_its_card_for_as_long_as_its_claims_may_take(extender, spec):
    before = time.monotonic()
    slow = filtered(extender, spec, 0)
    extender.service.scheduler.expire(before + 601)
    assert extender.filter(pod(ask(4 * GI)))["NodeNames"] == []
    assert extender.bind(slow) == {}


@pytest.mark.parametrize(("spec", "seconds"), [(NO_CLAIM, 30), (CLAIM, 630)])
def test_a_card_is_free_again_once_no_bind_is_expected(extender, spec, seconds):
    filtered(extender, spec, seconds)
    assert extender.filter(pod(ask(4 * GI)))["NodeNames"] == ["n"]


@pytest.mark.parametrize("restarted", [False, True])
def test_a_late_bind_succeeds_if_the_room_is_still_free(extender, restarted):
    slow = filtered(extender, CLAIM, 3600)
    assert extender.in_ledger() == []
    if restarted:
        extender = served.Served(extender.api)
    assert extender.bind(slow) == {}
    [binding] = extender.api.sent(path="*/binding")
    assert "n-0" in binding.body["metadata"]["annotations"][names.PLACEMENT]
    assert extender.filter(pod(ask(4 * GI)))["NodeNames"] == []


def test_a_late_bind_is_refused_if_the_room_has_gone(extender):
    slow = filtered(extender, CLAIM, 3600)
    extender.filter(pod(ask(4 * GI), name="next"))
    assert "not enough free memory" in extender.bind(slow)["Error"]
    assert (extender.api.sent(path="*/binding"), extender.in_ledger()) == ([], ["default/next"])


@pytest.mark.parametrize("fate", ["deleted", "replaced", "bound", "unreadable"])
def test_a_late_bind_is_refused_unless_the_same_pod_still_waits(extender, fate):
    slow, api = filtered(extender, CLAIM, 3600), extender.api
    live = pod(ask(GI), name="slow")
    if fate == "bound":
        live.metadata.uid = slow["metadata"]["uid"]
        live = bound(live, "other", records.Placement({}))
    api.watching = False  # so that only the read at bind can tell
    if fate == "deleted":
        api.remove(PATH)
    else:
        api.put(served.PODS, live)
    if fate == "unreadable":
        api.fail(503, "get", PATH, message="etcd is away")
    expected = "etcd is away" if fate == "unreadable" else "already bound or gone"
    assert expected in extender.bind(slow)["Error"]
    assert (api.sent(path="*/binding"), extender.in_ledger()) == ([], [])
