import msgspec
import pytest

from agent import metrics
from agent.model import cards
from extender.framework import pod_info
from gpuslice.api import names, objects, records, usage_reports
from tests.agent import helpers
from tests.agent.controllers import test_watchdog
from tests.scraping import values

MIB, CARD_MIB = 2**20, helpers.CARD.memory_mib
READING = cards.Reading((helpers.CARD, helpers.OTHER_CARD))


class Node:
    def __init__(self):
        self.reading, self.usage = READING, usage_reports.Usage()
        self.pods = helpers.Watched()
        self.pods.follow()
        self.page = metrics.page("n", lambda: self.reading, self.pods.cache, lambda: self.usage)


@pytest.fixture
def node(watches):
    return Node()


def test_grants_are_there_when_usage_is_unknown(node):
    node.pods.put(helpers.pod("a", main=[helpers.share(1000, 30)]))
    assert values(node.page, "container_memory_granted_bytes", "pod", "uuid") == {"a/GPU-a": 1000 * MIB}
    assert values(node.page, "card_compute_granted_ratio", "uuid") == {"GPU-a": 0.3, "GPU-b": 0}
    assert values(node.page, "card_memory_used_bytes") == {}


def test_a_card_counts_strays_and_a_pods_series_end_with_it(node):
    pod = node.pods.put(helpers.pod("a", main=1000))
    use = usage_reports.Use("GPU-a", pod.key, pod.metadata.uid, "main", 1000, 0, 700, 80)
    node.usage = usage_reports.Usage(
        ("GPU-a",), (use,), (usage_reports.Use("GPU-a", used_mib=50, used_core=40),)
    )
    assert values(node.page, "container_memory_used_bytes", "namespace", "pod") == {"default/a": 700 * MIB}
    assert values(node.page, "card_memory_used_bytes", "uuid") == {"GPU-a": 750 * MIB}
    assert values(node.page, "card_compute_used_ratio", "uuid") == {"GPU-a": 1}
    node.pods.finish(pod)
    assert b'pod="a"' not in node.page()


def test_an_ended_init_container_has_no_series_and_its_pod_still_holds_the_room(node):
    live = msgspec.to_builtins(helpers.pod("a", init=3000, main=1000))
    live["status"]["initContainerStatuses"] = [{"name": "init", "state": {"terminated": {}}}]
    node.pods.put(live)
    assert values(node.page, "container_memory_granted_bytes", "container") == {"main": 1000 * MIB}
    assert values(node.page, "card_memory_granted_bytes", "uuid")["GPU-a"] == 3000 * MIB


def test_an_unreadable_placement_costs_only_its_own_series(node):
    broken = helpers.pod("broken")
    broken.metadata.annotations[names.PLACEMENT] = "{"
    node.pods.put(broken)
    node.pods.put(helpers.pod("a"))
    assert values(node.page, "container_memory_granted_bytes", "pod").keys() == {"a"}


def test_health_level_and_left_out_cards(node):
    sick = records.Card("GPU-a", 'odd "name"\n', 4096, False, level="mps")
    nameless = records.LeftOut("", "T4", "why")
    node.reading = cards.Reading(
        (sick, helpers.OTHER_CARD), (nameless, nameless, records.LeftOut("GPU-b", "A10", "why"))
    )
    assert values(node.page, "card_info", "model", "level") == {'odd "name"\n/mps': 1}
    assert values(node.page, "card_healthy", "uuid") == {"GPU-a": 0}
    assert values(node.page, "card_left_out", "uuid") == {"": 2, "GPU-b": 1}


def test_an_eviction_is_counted(node):
    before = values(node.page, "evictions_total", "outcome")
    test_watchdog.Node(test_watchdog.EVICT).use(*[2048] * 20)
    assert values(node.page, "evictions_total", "outcome") == before | {"evicted": before["evicted"] + 1}


def test_holders_add_up_under_their_target_and_a_lingering_one_still_counts(node):
    intent = records.Intent({"main": (records.Ask(1),)}, attach=records.Attachment("book", "uid-book", "lab"))
    for name, phase, in_use in (("a", "Running", True), ("b", "Failed", True), ("c", "Failed", False)):
        attach_pod = helpers.pod(name, phase, main=1000)
        attach_pod.metadata.labels = {names.HOLDER: "uid-book"}
        attach_pod.metadata.annotations[names.INTENT] = records.encode(intent)
        attach_pod.metadata.finalizers = (names.IN_USE,) * in_use
        node.pods.put(attach_pod)
    use = usage_reports.Use("GPU-a", "default/book", "uid-book", "lab", 2000, 0, 700, 0)
    node.usage = usage_reports.Usage(("GPU-a",), (use,))
    assert values(node.page, "container_memory_granted_bytes", "pod", "container") == {"book/lab": 2000 * MIB}
    assert values(node.page, "container_memory_used_bytes", "pod", "container") == {"book/lab": 700 * MIB}
    assert values(node.page, "card_memory_granted_bytes", "uuid")["GPU-a"] == 2000 * MIB
    assert sorted(values(node.page, "pod_granted_cards", "pod", "uid").values()) == [1000 / CARD_MIB] * 2
    assert list(values(node.page, "pod_used_cards", "uid").values()) == [350 / CARD_MIB] * 2


def test_compute_that_the_driver_cannot_measure_is_absent_and_not_zero(node):
    pod = node.pods.put(helpers.pod("a", main=1000))
    use = usage_reports.Use("GPU-a", pod.key, pod.metadata.uid, "main", 1000, 0, 700, core_known=False)
    node.usage = usage_reports.Usage(("GPU-a", "GPU-b"), (use,))
    assert values(node.page, "container_memory_used_bytes", "pod") == {"a": 700 * MIB}
    assert values(node.page, "card_compute_used_ratio", "uuid") == {"GPU-b": 0}
    assert values(node.page, "container_compute_used_ratio") == values(node.page, "pod_used_cards") == {}


@pytest.mark.parametrize("mig", [None, records.Mig("GPU-parent", 2)])
@pytest.mark.parametrize(
    ("containers", "exclusive"),
    [
        ({"main": [helpers.share(1000, 5)]}, ()),
        ({"main": [helpers.share(100, 60)]}, ()),
        ({"main": [helpers.share(100, 60)], "side": [helpers.share(1000)]}, ()),
        ({"init": 3000, "main": 1000}, ()),
        ({"main": 100}, ("GPU-a",)),
    ],
)
def test_a_pod_counts_as_its_queue_counts_it(node, containers, exclusive, mig):
    card, pod = msgspec.structs.replace(helpers.CARD, mig=mig), helpers.pod("a", **containers)
    parts = {card.uuid: card.part} if mig else {}
    placement = msgspec.structs.replace(pod.record(records.Placement), exclusive=exclusive, parts=parts)
    pod.metadata.annotations[names.PLACEMENT] = records.encode(placement)
    node.reading = cards.Reading((card,))
    node.pods.put(pod)
    held = pod_info.of_placed(pod, "n", placement).cards_held({card.uuid: card.memory_mib})
    assert values(node.page, "pod_granted_cards", "model") == {card.model: pytest.approx(held)}


@pytest.mark.parametrize(
    ("state", "measured", "used"), [("waiting", 1, [0]), ("running", 1, []), ("waiting", 0, [])]
)
def test_without_a_reading_only_a_container_that_does_not_run_uses_nothing(node, state, measured, used):
    live = msgspec.to_builtins(helpers.pod("a"))
    live["status"]["containerStatuses"] = [{"name": "main", "state": {state: {}}}]
    node.pods.put(live)
    node.usage = usage_reports.Usage(("GPU-a",) * measured)
    assert list(values(node.page, "pod_used_cards").values()) == used


@pytest.mark.parametrize(
    ("owner", "labels", "wanted"),
    [
        ((), {"b.io/x": "1", "a": "", "z": "v" * 2000}, "Pod/a/a=,b.io/x=1"),
        (("ReplicaSet", "web-5d"), {"pod-template-hash": "5d", "app": "web"}, "Deployment/web/app=web"),
        (("ReplicaSet", "web-5d"), {}, "ReplicaSet/web-5d/"),
        (("StatefulSet", "db"), {"statefulset.kubernetes.io/pod-name": "a"}, "StatefulSet/db/"),
    ],
)
def test_a_share_has_the_workload_and_labels_of_the_pod_that_uses_it(node, owner, labels, wanted):
    target, attach_pod = helpers.pod("a"), helpers.pod("holder")
    target.metadata.labels = labels
    target.metadata.owner_references = (objects.Owner(*owner, controller=True),) if owner else ()
    attachment = records.Attachment("a", target.metadata.uid, "main")
    attach_pod.metadata.labels = {names.HOLDER: attachment.uid}
    intent = records.Intent({"main": (records.Ask(1),)}, attach=attachment)
    attach_pod.metadata.annotations[names.INTENT] = records.encode(intent)
    uids = [node.pods.put(pod).metadata.uid for pod in (target, attach_pod)]
    found = values(node.page, "pod_granted_cards", "uid", "workload", "labels")
    assert found.keys() == {f"{uid}/{wanted}" for uid in uids}
