"""Each cost of least-waste decides one choice, which goes the other way under other demand."""

import pytest

from cli.simulation import clusters, workloads
from extender.framework import pod_requests
from extender.scheduler import cycle
from extender.score import forecasts, least_waste
from tests import builders
from tests.extender import helpers


@pytest.fixture(autouse=True)
def _as_in_a_large_cluster(monkeypatch):
    monkeypatch.setattr(least_waste, "_FULL_NODE", 0)


def machine(name, cards=1, cpus=64, gib=256, model="A10"):
    return workloads.Machine(name, cpus * 1000, gib * 1024, cards, model)


def share(memory, core=None, cards=1, cpus=0, gib=0, models=()):
    core = memory if core is None else core
    return workloads.Shape(cpus * 1000, gib * 1024, cards, memory * 10, core * 10, models)


def chosen(machines, shape, expected=(), running=None):
    """The node for `shape`, after 20 pods of each `expected` shape, with `running` shapes by node."""
    cluster = clusters.Cluster(machines, "least-waste")
    for node, its_shape in (running or {}).items():
        pod = workloads.pod(f"on-{node}", its_shape)
        assert cluster.planner.hold(pod, cluster.planner.demand(pod), node)
    for earlier in list(expected) * 20:
        cluster.planner.learn(workloads.pod("earlier", earlier))
    return cluster.arrive("new", shape).node


@pytest.mark.parametrize(("expected", "node"), [(share(40), "70-free"), (share(20), "50-free")])
def test_the_leftover_is_one_that_later_pods_can_fill(expected, node):
    running = {"50-free": share(50), "70-free": share(30)}
    assert chosen([machine("50-free"), machine("70-free")], share(30), [expected], running) == node


def test_memory_and_compute_are_two_dimensions():
    running = {"alike": share(30, 10), "opposite": share(10, 30)}
    machines = [machine("alike"), machine("opposite")]
    assert chosen(machines, share(30, 10), [share(60)], running) == "opposite"


@pytest.mark.parametrize(("host", "small"), [("cpus", 16), ("gib", 16)])
def test_cards_are_not_left_without_cpu_or_host_memory(host, small):
    machines = [machine("small", cards=2, **{host: small}), machine("large", cards=2)]
    greedy = share(100, **{host: 15})
    assert chosen(machines, greedy, [share(100, **{host: 8})]) == "large"
    assert chosen(machines, share(100), [share(100)]) == "small"


def test_a_sought_after_model_is_left_to_those_who_need_it():
    machines = [machine("rare", model="V100"), machine("plain")]
    assert chosen(machines, share(100), [share(100, models=("V100",))]) == "plain"
    assert chosen(machines, share(100), [share(100)]) == "rare"


def test_room_is_kept_for_pods_of_several_cards():
    machines = [machine("pair", cards=2), machine("three", cards=3)]
    assert chosen(machines, share(100), [share(100, cards=2)]) == "three"
    assert chosen(machines, share(100), [share(100)]) == "pair"


def test_of_equals_the_node_with_the_least_free_gpu_wins():
    assert chosen([machine("large", cards=4), machine("small", cards=2)], share(100)) == "small"


def test_a_small_cluster_keeps_whole_nodes_free(monkeypatch):
    machines = [machine("empty", cards=4), machine("begun", cards=8)]
    running = {"begun": share(100, cards=3)}
    assert chosen(machines, share(100), running=running) == "empty"
    monkeypatch.undo()
    assert chosen(machines, share(100), running=running) == "begun"


def test_old_demand_fades():
    old, new = (pod_requests.of(builders.pod(builders.ask(mib)), helpers.policies()) for mib in (1024, 2048))
    forecast = forecasts.Forecast()
    for demand in [old] * 3000 + [new] * 3000:
        forecast.observe(demand)
        forecast.revise(cards=100)
    assert forecast.weights[old] < forecast.weights[new] / 20


def test_a_restart_learns_the_demand_from_running_pods():
    nodes = [builders.node(f"rare-{n}", builders.card(f"v-{n}", model="V100")) for n in range(2)]
    nodes.append(builders.node("plain", 24 * builders.GI))
    world = helpers.World(*nodes)
    picky = builders.pod(builders.ask(percent=100, core=100, models=("V100",)))
    running = builders.bound(picky, *world.place(picky))

    def after_restart(*pods):
        scheduler = cycle.Scheduler(lambda: world.policies)
        for node in nodes:
            scheduler.put_node(node)
        for pod in pods:
            scheduler.put_pod(pod)
        return scheduler.filter(builders.pod(builders.whole()), ["rare-1", "plain"], 0).nodes

    assert after_restart() == ["rare-1"]
    assert after_restart(running) == ["plain"]


@pytest.mark.parametrize("busy", [0, 1])
def test_a_card_whose_compute_is_all_granted_is_avoided_for_another_that_is_in_use(busy):
    world, size = helpers.World(builders.node("n", *[16 * builders.GI] * 3)), 4 * builders.GI
    world.place(builders.pod(builders.ask(size, core=100, uuids=(f"n-{busy}",))))
    world.place(builders.pod(builders.ask(size, core=10, uuids=(f"n-{1 - busy}",))))
    assert [world.cards_for(builders.pod(builders.ask(size))) for _ in range(3)] == [[f"n-{1 - busy}"]] * 3
    assert world.cards_for(builders.pod(builders.ask(size))) == [f"n-{busy}"]
