"""Each container gets the share written for it, checked from inside the container."""

import collections

import pytest

from gpuslice.api import names
from tests.cluster import workspace
from tests.cluster.workspace import FINISH, container, pod


def test_forty_equal_pods_at_once_each_hold_their_own_placement(space):
    # A card each, so that any two pods that were mixed up would show.
    uuids = space.use_cards(*["1Gi"] * 40)
    running = space.run(*(pod(f"p{n}", container(memory="1Gi")) for n in range(40)))
    seen = [space.check_placement(live)["main"] for live in running]
    assert sorted(seen) == sorted([(uuid, 1024, 0)] for uuid in uuids)


@pytest.mark.long
def test_ten_pods_of_an_init_container_a_sidecar_and_two_app_containers(space):
    def sizes(n):
        return {"init": 100 + n, "side": 200 + n, "a": 300 + n, "b": 400 + n}

    def build(n):
        mib = {name: f"{size}Mi" for name, size in sizes(n).items()}
        first = [
            container("init", FINISH, memory=mib["init"]),
            container("side", memory=mib["side"], extra={"restartPolicy": "Always"}),
        ]
        return pod(
            f"p{n}", container("a", memory=mib["a"]), container("b", memory=mib["b"]), initContainers=first
        )

    for n, live in enumerate(space.run(*map(build, range(10)))):
        assert {name: cards[0][1] for name, cards in space.check_placement(live).items()} == sizes(n)


@pytest.mark.parametrize(
    ("arrangement", "strategy", "cards"),
    [("any", "binpack", 1), ("together", "spread", 1), ("apart", "binpack", 2)],
)
def test_a_1gi_and_a_2gi_container(space, arrangement, strategy, cards):
    annotations = {names.CONTAINERS: arrangement, names.STRATEGY: strategy}
    both = pod(
        "both", container("one", memory="1Gi"), container("two", memory="2Gi"), annotations=annotations
    )
    seen = space.check_placement(*space.run(both))
    assert (seen["one"][0][1], seen["two"][0][1]) == (1024, 2048)
    assert len({seen["one"][0][0], seen["two"][0][0]}) == cards


def test_300mi_is_300_mib_and_a_container_that_asks_for_nothing_sees_no_card(space):
    space.run(pod("small", container(memory="300Mi"), container("proxy")))
    assert [mib for _, mib, _ in space.sees("small")] == [300]
    assert space.sees("small", "proxy") == []


def test_two_pods_of_one_and_a_half_cards_leave_none_of_three_idle(space):
    uuids = space.use_cards("24Gi", "24Gi", "16Gi")
    core = collections.Counter()
    for live in space.run(pod("a", container(core=150)), pod("b", container(core=150))):
        for uuid, _, percent in space.check_placement(live)["main"]:
            core[uuid] += percent
    assert core == dict.fromkeys(uuids, 100)


def test_pods_of_every_workload_get_the_intent_of_a_bare_pod(space):
    kinds = ("Deployment", "StatefulSet", "Job", "CronJob")
    spec = container(memory="1536Mi", core=10)
    (bare,) = space.run(pod("bare", spec))
    for kind in kinds:
        space.apply(workspace.workload(kind, pod(kind.lower(), spec)))
    space.cluster.kubectl("-n", space.name, "create", "job", "now", "--from=cronjob/cronjob")
    made = workspace.until(lambda: len(found := space.pods(labelSelector="app")) == 4 and found, "four pods")
    for live in space.wait(*made):
        assert workspace.record(live, names.INTENT) == workspace.record(bare, names.INTENT)
        assert space.check_placement(live)["main"][0][1:] == (1536, 10)


def test_a_bad_request_is_refused_at_apply_with_container_value_and_fix(space):
    answer = space.apply(pod("bytes", container("trainer", memory=4096)), check=False)
    assert answer.returncode == 1
    assert "trainer" in answer.stderr
    assert "4096Mi" in answer.stderr


def test_a_pod_that_cannot_fit_says_why_and_runs_when_room_is_made(space):
    space.use_cards("4Gi")
    space.run(pod("first", container(memory="3Gi")))
    space.create(pod("second", container(memory="3Gi")))
    assert "not enough free memory on any one card" in space.why_waiting("second")
    space.delete("first")
    space.check_placement(*space.wait("second"))
