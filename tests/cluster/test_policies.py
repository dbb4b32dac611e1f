"""Policy edits take effect on a running cluster."""

from gpuslice import names
from tests.cluster import workspace
from tests.cluster.workspace import container, pod


def cards_of(space, *pod_names):
    running = space.run(*(pod(name, container(memory="1Gi")) for name in pod_names))
    return {space.check_placement(each)["main"][0][0] for each in running}


def test_an_edit_from_binpack_to_spread_moves_the_next_pods(space):
    space.set_policy("strategy: binpack")
    packed = cards_of(space, "a", "b", "c")
    space.set_policy("strategy: spread")
    spread = cards_of(space, "d", "e", "f")
    assert len(packed) == 1
    assert len(spread - packed) == 3


def test_a_bad_edit_raises_an_event_and_the_last_good_policy_stays(space):
    space.set_policy("require: {models: [A100]}")
    space.set_policy("require: {models: [T4]}\nstrategy: sprad")
    query = {"fieldSelector": "reason=InvalidPolicy"}
    events = workspace.until(
        lambda: space.api.get(f"/api/v1/namespaces/{names.NAMESPACE}/events", query)["items"], "the Event"
    )
    assert "line 5: strategy: 'sprad' is not valid; did you mean 'spread'?" in events[-1]["message"]
    assert cards_of(space, "a") == {
        each.uuid for each in space.cluster.inventory().cards if "A100" in each.model
    }


def test_an_edit_that_helps_a_waiting_pod_wakes_it(space):
    space.set_policy("require: {models: [H100]}")
    space.create(pod("waiting", container(memory="1Gi")))
    assert "no card of the required model" in space.why_waiting("waiting")
    space.set_policy("require: {models: [T4]}")
    (live,) = space.wait("waiting")
    assert names.RETRY in live["metadata"]["annotations"]
