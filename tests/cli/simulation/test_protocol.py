import pytest

from cli.simulation import clusters, experiment, workloads

MACHINES = [workloads.Machine(f"n{n}", 8000, 8192, 2, model) for n, model in enumerate(("T4", "A10"))]


def shape(share, cards=1, cpu=0, models=()):
    return workloads.Shape(cpu, 0, cards, share, share, models)


@pytest.mark.parametrize("copies", [1, 500])
def test_pods_are_topped_up_or_thinned_to_the_load(copies):
    workload = workloads.Workload(MACHINES, [shape(100), shape(50)] * copies)
    short, long = experiment.draw(workload, 1), experiment.draw(workload, 1, experiment.OVERLOAD)
    assert 5100 < sum(pod.gpu for pod in long.pods) <= 5200
    assert short.pods == long.pods[: len(short.pods)]
    assert short == experiment.draw(workload, 1) != experiment.draw(workload, 2)


def test_the_figures_count_what_was_refused_up_to_their_load():
    idle = shape(0, cards=0)
    pods = [shape(400), idle, idle, shape(1000, cards=2), shape(600), shape(500, cards=2), shape(1000)]
    placed = [False, True, False, True, True, False, True]
    figures = experiment.measure(workloads.Workload(MACHINES, pods), placed).figures
    assert experiment.as_json(figures) == {
        "allocatedAt100": 65,
        "lostAt90": 10,
        "multiGpuRefused": 33.333,
        "cpuOnlyRefused": 50,
    }


def test_a_load_that_skips_100_counts_the_last_arrival_below():
    drawn = experiment.draw(workloads.Workload(MACHINES, [shape(700)]), 1)
    assert experiment.run(drawn, "binpack").figures.allocated_at_100 == 70


@pytest.mark.parametrize("strategy", ["least-waste", "binpack", "spread"])
def test_a_pod_needs_cpu_and_its_model_and_leaves_its_room(strategy):
    cluster = clusters.Cluster(MACHINES, strategy)
    hungry = shape(100, cpu=5000, models=("A10",))
    assert cluster.arrive("first", hungry).node == "n1"
    assert cluster.arrive("second", hungry) is None
    assert cluster.arrive("cpu-only", shape(0, cards=0, cpu=5000)).node == "n0"
    cluster.leave("first")
    assert cluster.arrive("third", hungry).node == "n1"
