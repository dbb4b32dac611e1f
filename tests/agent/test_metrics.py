import msgspec
import pytest

from agent import metrics
from agent.model import cards
from gpuslice.api import names, records, usage_reports
from tests.agent import helpers
from tests.agent.controllers import test_watchdog
from tests.scraping import values

MIB = 2**20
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
