"""The whole extender and the agent's check of what it writes, over the fake API server."""

import msgspec
import pytest

from agent.dra import plugin
from agent.node import kubelet, kubelet_api, pod_cache
from gpuslice.api import names, objects
from gpuslice.dra import resource_claims
from tests import builders, claims, fake_api
from tests.builders import GI
from tests.extender import served
from tests.extender.controllers import upkeep
from tests.webhook.helpers import container, pod

CLAIMS = f"{resource_claims.API}/namespaces/default/resourceclaims"
SHARE = claims.store(claims.claim(claims.request(memory="4Gi", core=30)))


def cluster(stored=SHARE):
    api = upkeep.server(builders.node("n", 24 * GI), builders.node("m", 24 * GI))
    api.put(CLAIMS, stored)
    api.extender = served.Served(api, claims=True)
    return api


def user(api, name="a", stored=SHARE):
    made = claims.admit(claims.using(pod(container()), stored), stored)
    made["metadata"] |= {"name": name, "namespace": "default", "uid": f"uid-{name}"}
    made["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    api.put(served.PODS, made)
    return msgspec.convert(made, objects.Pod)


def place(api, subject, node="n"):
    verdict = api.extender.filter(subject, [node])
    return api.extender.bind(subject, node).get("Error", "") if verdict["NodeNames"] else str(verdict)


def results(api):
    return api.get(f"{CLAIMS}/share")["status"]["allocation"]["devices"]["results"]


def prepare(api, tmp_path, node="n"):
    agent = plugin.Plugin(api.client, kubelet.Paths(tmp_path), pod_cache.NodePods(api.client, node))
    uid = api.get(f"{CLAIMS}/share")["metadata"]["uid"]
    return agent.prepare(kubelet_api.Claim(namespace="default", name="share", uid=uid))


def test_the_claim_is_allocated_in_one_write_before_the_binding(tmp_path):
    api = cluster()
    assert place(api, user(api)) == ""
    writes = [its.path.rpartition("/")[2] for its in api.done if its.verb in ("patch", "create")]
    assert writes == ["status", "binding"]
    (result,) = results(api)
    assert (result["pool"], result["device"]) == ("n", "n-0")
    assert result["consumedCapacity"] == {"memory": "4Gi", "core": "30"}
    assert [device.device_name for device in prepare(api, tmp_path).devices] == ["n-0"]


@pytest.mark.parametrize("change", [{"device": "n-1"}, {"consumedCapacity": {"memory": "8Gi", "core": "30"}}])
def test_the_agent_prepares_no_allocation_that_differs_from_the_placement(change, tmp_path):
    api = cluster()
    place(api, user(api))
    api.patch(
        f"{CLAIMS}/share", {"status": {"allocation": {"devices": {"results": [results(api)[0] | change]}}}}
    )
    assert "is not its pod's placement" in prepare(api, tmp_path).error


def test_after_a_crash_between_the_writes_the_claim_follows_the_new_placement(tmp_path):
    api = cluster()
    subject = user(api)
    api.fail(fake_api.CUT, path="*/binding")
    assert place(api, subject)
    api.extender.service.stop()
    api.recover()
    api.extender = served.Served(api, claims=True)
    assert api.extender.in_ledger() == []
    assert place(api, subject, "m") == ""
    assert [its.body["status"]["allocation"] is None for its in api.sent("patch", "*/status")] == [
        False,
        True,
        False,
    ]
    assert [result["device"] for result in results(api)] == ["m-0"]
    assert not prepare(api, tmp_path, "m").error


def test_a_claim_that_cannot_be_written_binds_nothing_and_keeps_no_room():
    api = cluster()
    api.fail(403, path="*/status")
    assert "cannot be allocated" in place(api, user(api))
    assert api.sent(path="*/binding") == api.extender.in_ledger() == []


def test_a_second_pod_waits_for_the_claim_and_is_woken_when_it_is_free():
    api = cluster()
    place(api, user(api))
    second = user(api, "b")
    served.until(lambda: api.extender.service.claim_obstacle(second))
    assert "is in use by pod a" in place(api, second)
    api.patch(f"{CLAIMS}/share", {"status": None})
    served.until(lambda: names.RETRY in upkeep.read(api, "b").metadata.annotations)
    assert place(api, second) == ""


def test_a_claim_that_was_made_again_with_other_amounts_is_not_allocated():
    api = cluster(claims.store(claims.claim(claims.request(memory="8Gi"))))
    assert "is not the one that the pod was created with" in place(api, user(api))


def test_an_extender_without_the_flag_binds_no_such_pod():
    api = cluster()
    api.extender = served.Served(api)
    assert "set claims.enabled" in place(api, user(api))


def test_a_gang_whose_members_name_one_claim_does_not_start():
    api = cluster()
    members = [user(api, name) for name in "ab"]
    for member in members:
        member.metadata.annotations |= {names.GANG: "g", names.GANG_SIZE: "2"}
    verdicts = [api.extender.filter(member) for member in members * 2]
    assert not any(verdict["NodeNames"] for verdict in verdicts)
    assert "is also named by pod a" in str(verdicts[-1])
