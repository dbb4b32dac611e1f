"""Policy edits take effect on a running cluster."""

import pytest

from gpuslice.api import names
from gpuslice.k8s import kube
from policies.cache import last_good
from tests.cluster import workspace
from tests.cluster.workspace import container, pod

pytestmark = pytest.mark.long


def cards_of(space, *pod_names):
    running = space.run(*(pod(name, container(memory="1Gi")) for name in pod_names))
    return {space.check_placement(live)["main"][0][0] for live in running}


def test_an_edit_from_binpack_to_spread_moves_the_next_pods(space):
    space.set_policy("strategy: binpack")
    packed = cards_of(space, "a", "b", "c")
    space.set_policy("strategy: spread")
    spread = cards_of(space, "d", "e", "f")
    assert len(packed) == 1
    assert len(spread - packed) == 3


def test_a_bad_edit_is_refused_and_unlabelling_is_not(space):
    space.set_policy("strategy: spread")
    with pytest.raises(kube.ApiError, match=r"key policy\.yaml, line 4: .* did you mean 'spread'\?"):
        space.set_policy("strategy: sprad")
    unlabelled = {"metadata": {"labels": {names.POLICY: None}}, "data": {"policy.yaml": "notes"}}
    assert space.api.patch(f"{workspace.POLICIES}/test", unlabelled)["data"] == {"policy.yaml": "notes"}


def test_limits_survive_a_bad_edit_and_a_restart(space):
    cluster = space.cluster
    space.set_policy("require: {models: [A100]}\nlimits: {memory: 2Gi}")
    workspace.until(
        lambda: (
            "2Gi" in space.api.get(f"{workspace.POLICIES}/{last_good.NAME}").get("data", {}).get("test", "")
        ),
        "the policy to be saved",
    )
    query = {"fieldSelector": "reason=InvalidPolicy"}
    try:
        cluster.kill("webhook")
        space.set_policy("require: {models: [T4]}\nstrategy: sprad", wait=False)
        events = workspace.until(
            lambda: space.api.get(f"/api/v1/namespaces/{names.NAMESPACE}/events", query)["items"], "the Event"
        )
        cluster.kill("extender")
        cluster.start("extender")
    finally:
        cluster.start("webhook")
        cluster.wait_ready()
    assert "line 5: strategy: 'sprad' is not valid; did you mean 'spread'?" in events[-1]["message"]
    assert "allows 2Gi" in space.apply(pod("big", container(memory="3Gi")), check=False).stderr
    assert cards_of(space, "a") == {card.uuid for card in cluster.inventory().cards if "A100" in card.model}


def test_a_policy_follows_the_label_of_a_namespace(space):
    space.api.patch(space.root, {"metadata": {"labels": {"tier": "small"}}})
    space.set_policy("match: {namespaceLabels: {tier: small}}\ndefaults: {core: 10}\ncpuOnlyPods: true")
    share, plain = space.run(pod("share", container(memory="1Gi")), pod("plain", container()))
    assert share["spec"]["containers"][0]["resources"]["requests"][names.CORE] == "10"
    assert plain["spec"]["schedulerName"] == names.SCHEDULER


def test_an_edit_that_helps_a_waiting_pod_wakes_it(space):
    space.set_policy("require: {models: [H100]}")
    space.create(pod("waiting", container(memory="1Gi")))
    assert "no card of the required model" in space.why_waiting("waiting")
    space.set_policy("require: {models: [T4]}")
    (live,) = space.wait("waiting")
    assert names.RETRY in live["metadata"]["annotations"]
