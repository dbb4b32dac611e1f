"""What a container is started with, and what the inventory claims."""

import msgspec
import pytest

from agent.controllers import usage_monitor
from agent.model import allocations, cards, limiters
from agent.node import pod_cache
from agent.prepare import enforcement, framework_env
from agent.vendors.nvidia import card_health, mps
from gpuslice.api import names, records
from tests.agent import helpers
from tests.agent.helpers import share

CARDS = [records.Card(uuid, "NVIDIA A10", 20_000, True) for uuid in ("GPU-a", "GPU-b")]
JAX = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2180", "XLA_CLIENT_MEM_FRACTION": ""}
TENSORFLOW = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
NO_GRAB = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
PYTORCH = {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.2180"}


class Limiter:
    def __init__(self, level, *uuids):
        self.level, self.uuids, self.started = level, set(uuids), []

    def covers(self, uuid):
        return uuid in self.uuids

    def starting(self, uuid):
        return False

    def equip(self, shares):
        return limiters.Edits({self.level: "on"}, {"/pipe": "/node"}) if self.covers(shares[0].uuid) else None

    def before_start(self, grant):
        self.started.append(grant)


class Sharing(Limiter):
    shares_exclusive = mps.Mps.shares_exclusive


def equipped(*all_limiters, wanted=None, level="", **fields):
    plain = msgspec.to_builtins(helpers.pod("p", main=5000))
    plain["spec"]["containers"][0] |= fields
    plain["metadata"]["annotations"] = {
        names.INTENT: records.encode(records.Intent({}, frameworks=wanted)),
        names.PLACEMENT: records.encode(records.Placement({"main": (share(5000),)}, level=level)),
    }
    grant = allocations.Grant(uid="u", container="main", shares=(share(5000),))
    return enforcement.Levels(all_limiters, lambda _: True, 0).equip(
        msgspec.convert(plain, pod_cache.Pod), grant, CARDS
    )


@pytest.mark.parametrize(
    ("pod", "variables"),
    [
        ({}, JAX | TENSORFLOW),
        ({"wanted": ()}, {}),
        ({"wanted": ("pytorch",)}, PYTORCH),
        ({"wanted": ("pytorch",), "env": [{"name": "PYTORCH_ALLOC_CONF"}]}, {}),
        ({"env": [{"name": "XLA_CLIENT_MEM_FRACTION"}]}, TENSORFLOW),
        ({"env": [{"name": "XLA_PYTHON_CLIENT_MEM_FRACTION"}]}, TENSORFLOW),
        ({"env": [{"name": "TF_FORCE_GPU_ALLOW_GROWTH"}]}, JAX),
        ({"envFrom": [{"configMapRef": {"name": "x"}}]}, NO_GRAB | TENSORFLOW),
    ],
)
def test_frameworks_are_told_their_share_unless_the_user_has_a_say(pod, variables):
    assert dict(equipped(**pod).variables) == variables | {"GPUSLICE_MEMORY_FRACTION": "0.2180"}


@pytest.mark.parametrize(
    ("mibs", "fraction"),
    [
        ([20_000], None),
        ([20_000, 10_640], "0.5000"),
        ([1000], "0.0250"),
        ([1], "0.0001"),
        ([4640, 2640], "0.1000"),
    ],
)
def test_the_fraction_leaves_room_for_the_context_on_every_card(mibs, fraction):
    shares = [share(mib, uuid=card.uuid) for mib, card in zip(mibs, CARDS, strict=False)]
    assert framework_env.variables(shares, CARDS).get("XLA_PYTHON_CLIENT_MEM_FRACTION") == fraction


def test_under_the_drivers_limit_no_fraction_is_set():
    grant = equipped(Limiter("driver", "GPU-a"), Limiter("mps"), wanted=("jax", "pytorch"))
    of_the_share = {"GPUSLICE_MEMORY_FRACTION": "0.8720"}
    assert (dict(grant.variables), grant.means) == (NO_GRAB | of_the_share | {"driver": "on"}, ("driver",))
    assert allocations.decode(allocations.encode(grant)) == grant


def test_a_card_that_has_lost_the_required_level_is_refused():
    assert equipped(Limiter("mps", "GPU-a"), level="mps").mounts == (("/pipe", "/node"),)
    with pytest.raises(allocations.Refusal, match="requires level mps, which card GPU-a has lost"):
        equipped(Limiter("mps"), level="mps")


def test_a_containers_own_mount_is_not_covered_over():
    own = {"volumeMounts": [{"mountPath": "/pipe/"}]}
    assert equipped(Limiter("mps", "GPU-a"), **own).means == ()
    with pytest.raises(allocations.Refusal, match="mounts its own /pipe"):
        equipped(Limiter("mps", "GPU-a"), level="mps", **own)


def test_allocate_waits_for_a_means_that_is_starting():
    class Slow(Limiter):
        def starting(self, uuid):
            self.started.append(uuid)
            self.uuids = {uuid} if len(self.started) > 2 else set()
            return not self.uuids

    grant = allocations.Grant(container="main", shares=(share(5000),))
    assert enforcement.Levels([Slow("mps")], patience_seconds=60).equip(
        helpers.pod("p"), grant, CARDS
    ).means == ("mps",)


def test_a_card_with_processes_out_of_sight_is_not_watched(monkeypatch):
    class Meter:
        def processes(self, uuids):
            return {"GPU-a": [cards.Process(2**30, 100)], "GPU-b": []}

    monkeypatch.setattr(usage_monitor, "_LAPSE_SECONDS", 0)
    monitor = usage_monitor.UsageMonitor(
        Meter(), lambda: cards.Reading(tuple(CARDS)), pod_cache.NodePods(None, "n"), None, None
    )
    for watched in (True, False):
        monitor.measure()
        assert (monitor.watches("GPU-a"), monitor.watches("GPU-b")) == (watched, True)


def test_only_the_limiters_that_equipped_a_container_see_it_start():
    driver, other = Limiter("driver"), Limiter("mps")
    enforcement.Levels([driver, other]).before_start(allocations.Grant(means=("mps",)))
    assert (len(driver.started), len(other.started)) == (0, 1)


def test_containers_with_one_device_id_start_with_the_larger_share():
    entries = [
        entry._replace(device_ids=frozenset("1"))
        for entry in helpers.served(helpers.pod("p", init=900, main=100))
    ]
    assert allocations.widest(["1"], entries).shares == (share(900),)


def test_an_exclusive_card_is_offered_only_while_mps_serves_it():
    exclusive = tuple(
        records.LeftOut(card.uuid, card.model, card_health.exclusive(card.uuid)) for card in CARDS
    )
    labeller = enforcement.Levels([Limiter("driver", "GPU-b"), Sharing("mps", "GPU-a")])
    assert [card.uuid for card in labeller.label(cards.Reading(tuple(CARDS), exclusive)).offered] == ["GPU-a"]
    taken = records.LeftOut("GPU-a", "", "another device plugin serves it")
    assert not labeller.label(cards.Reading(tuple(CARDS), (*exclusive, taken))).offered


def test_a_card_is_labelled_with_the_strongest_level_and_the_others():
    driver = Limiter("driver", "GPU-a")
    labeller = enforcement.Levels([driver, Limiter("mps", "GPU-a")], lambda uuid: uuid == "GPU-a")
    reading = cards.Reading(tuple(CARDS))
    assert [(card.level, card.also) for card in labeller.label(reading).cards] == [
        ("driver", ("mps", "watched")),
        ("", ()),
    ]
    driver.uuids.clear()
    assert labeller.label(reading).cards[0].level == "mps"


def test_a_card_whose_processes_the_driver_never_lists_is_not_watched():
    class Meter:
        def processes(self, uuids):
            return {"GPU-a": []}

    monitor = usage_monitor.UsageMonitor(
        Meter(), lambda: cards.Reading(tuple(CARDS)), pod_cache.NodePods(None, "n"), None, None
    )
    monitor.measure()
    assert (monitor.watches("GPU-a"), monitor.watches("GPU-b")) == (True, False)


def test_a_grant_of_the_first_release_still_opens():
    text = (
        '{"v":1,"uid":"u","container":"c","shares":[{"uuid":"GPU-a","memoryMiB":5,"core":0}],"compatible":[]}'
    )
    assert allocations.decode(text) == allocations.Grant(1, "u", "c", (share(5),))
