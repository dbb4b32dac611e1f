"""A real Prometheus discovers and scrapes the chart's pods, and the logs follow a pod by its UID."""

import json
import math

import pytest

from deploy.local import prometheus
from deploy.local.components import charts
from tests.cluster.workspace import container, pod, until

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

GI = 2**30
DASHBOARD = json.loads((charts.CHART / "dashboard.json").read_text())
VARIABLES = {"$__rate_interval": "5m", "$node": ".*", "$namespace": ".*"}
# A preference and a second node with room make the scheduler call prioritize.
NODE_1 = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-1"]}]}
PREFERENCE = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": NODE_1}]}


@pytest.fixture
def server(space):
    with prometheus.running(space.cluster) as running:
        space.cluster.add_node("spare", [{"model": "NVIDIA T4", "memory": "2Gi"}])
        yield running
        space.cluster.remove_node("spare")


def by(server, label, expression):
    found = server.query(expression)
    values = {labels.get(label): value for labels, value in found}
    assert len(values) == len(found), found
    return values


def expect(server, label, expression, wanted):
    def seen():
        return by(server, label, expression)

    until(lambda: seen() == wanted, lambda: f"{expression} to be {wanted}, not {seen()}")


def without_data(server):
    found = []
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            expression = target["expr"]
            for name, value in VARIABLES.items():
                expression = expression.replace(name, value)
            if not any(math.isfinite(value) for _, value in server.query(expression)):
                found.append(expression)
    return found


def logged(space, part, live):
    lines = [
        json.loads(line) for line in space.cluster.log(part).splitlines() if live["metadata"]["uid"] in line
    ]
    about = (part, f"{space.name}/{live['metadata']['name']}")
    return " ".join(line["message"] for line in lines if (line["part"], line.get("pod")) == about)


def check_report(space, server):
    ours = f'{{namespace="{space.name}", workload="Pod/busy"}}'
    used = f"sum(sum_over_time(gpuslice:workload_used:card_seconds{ours}[1h])) > 1"
    until(lambda: server.query(used), "the rules to record some use")
    expect(server, "workload", f"gpuslice:workload_memory_used_bytes:max{ours}", {"Pod/busy": 3 * GI})
    report = json.loads(
        space.cluster.kubectl("gpuslice", "report", "-ojson", "--prometheus", server.url).stdout
    )
    (hours,) = (row for row in report["cardHours"] if row["group"] == space.name)
    assert 0 < hours["usedCardHours"] < hours["grantedCardHours"]
    (busy,) = (
        row for row in report["workloads"] if (row["namespace"], row["workload"]) == (space.name, "Pod/busy")
    )
    assert (busy["memoryRequestMiB"], busy["memoryPeakMiB"], busy["computeRequestPercent"]) == (
        4096,
        3072,
        100,
    )


def test_prometheus_and_the_logs_follow_pods_from_creation_to_deletion(space, server):
    space.use_cards("8Gi")
    space.run(pod("busy", container(script="exec use-gpu 3072 9999 40", memory="4Gi", core=100)))
    _, large = space.create(
        pod("greedy", container(limits={"cpu": "4000"}, memory="1Gi")), pod("large", container(memory="6Gi"))
    )
    expect(server, "container", "sum by (container) (up)", {"webhook": 2, "extender": 2, "agent": 1})
    # Only now, since a rate needs a scrape before the event.
    (late,) = space.run(pod("late", container(memory="1Gi"), affinity={"nodeAffinity": PREFERENCE}))

    ours = f'{{namespace="{space.name}", container="main", node="node-1"}}'
    expect(server, "pod", f"gpuslice_container_memory_granted_bytes{ours}", {"busy": 4 * GI, "late": GI})
    expect(server, "pod", f"gpuslice_container_memory_used_bytes{ours}", {"busy": 3 * GI, "late": 0})
    expect(server, "pod", f"gpuslice_container_compute_used_ratio{ours}", {"busy": 0.4, "late": 0})
    expect(server, "node", "gpuslice_card_memory_granted_bytes", {"node-1": 5 * GI})
    # With two extenders scraped, each of these is there once.
    expect(server, "reason", "gpuslice_waiting_pods > 0", {"no_memory": 1, "kube_scheduler": 1})
    expect(server, "cause", "gpuslice_fleet_memory_stranded_bytes > 0", {"no_compute": 3 * GI})
    expect(
        server,
        "pod",
        "gpuslice_extender_leader == 1",
        {space.cluster.release.leader()["metadata"]["name"]: 1},
    )
    until(lambda: not without_data(server), lambda: f"data for {without_data(server)}")
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = variable["query"].removeprefix("label_values(").removesuffix(")").split(", ")
        assert all(labels[label] for labels, _ in server.query(metric)), variable
        assert server.query(metric), variable

    def health():
        return {rule["health"] for group in server.get("rules")["groups"] for rule in group["rules"]}

    until(lambda: "unknown" not in health(), "each rule's first evaluation")
    assert health() == {"ok"}
    check_report(space, server)

    until(lambda: "admitted with" in logged(space, "extender", late), "the extender to log the admission")
    assert "bound to node-1" in logged(space, "extender", late)
    assert "container main gets" in logged(space, "agent", late)
    assert "waits: " in logged(space, "extender", large)

    for name in ("greedy", "large", "late"):
        space.delete(name, force=True)
    expect(server, "pod", f"count by (pod) ({ours})", {"busy": 4})
    expect(server, "reason", "gpuslice_waiting_pods > 0", {})
