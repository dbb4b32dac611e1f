import json

import pytest

from cli.checks import facts, report
from gpuslice.api import names
from tests.cli.checks.test_doctor import HEALTHY, NOW, deployment, items, node

AUTOSCALER = {"autoscaler status": {"metadata": {}}}


def nodes(labels, capacity=None):
    found = node()
    found["metadata"]["labels"] = labels
    found["status"]["capacity"] = capacity or {}
    return {"nodes": items(found)}


def group(**changes):
    fields = {"nodeSelector": {"pool": "a"}, "cards": 1, "model": "A10", "memory": "1Gi"} | changes
    return {"scheduler": deployment(f"--node-groups={json.dumps([fields])}")}


def scheduler(tag):
    containers = [{"name": "scheduler", "image": f"registry.test:5000/kube-scheduler:{tag}"}]
    return {"scheduler": {"spec": {"template": {"spec": {"containers": containers}}}}}


@pytest.mark.parametrize(
    ("changes", "level", "text"),
    [
        (AUTOSCALER, "warning", "Cluster Autoscaler runs, but it will add no node"),
        (nodes({"karpenter.sh/nodepool": "a"}), "warning", "Karpenter runs, but"),
        (AUTOSCALER | nodes({}, {names.MEMORY: "1Gi"}), "warning", "With agent.nodeTotals"),
        (
            AUTOSCALER | group() | nodes({"cloud.google.com/gke-accelerator": "l4"}),
            "FAULT",
            "n1 as not ready",
        ),
        (group(memory="2Gi") | nodes({"pool": "a"}), "FAULT", "promises 1 of A10 with 2Gi, but n1 has 1 of"),
        (group(cards=2) | nodes({"pool": "a"}), "FAULT", "promises 2 of A10"),
        (AUTOSCALER | group() | nodes({"pool": "a"}), "ok", "Waiting GPU pods ask for nodes"),
        ({"version": {"gitVersion": "v1.99.0"}}, "warning", "the newest tested version"),
        (scheduler("v1.34.0"), "FAULT", "kube-scheduler 1.34, and the cluster is 1.33"),
        (scheduler("v1.32.9"), "warning", "kube-scheduler 1.32"),
    ],
)
def test_a_set_up_that_would_go_wrong_is_named(changes, level, text):
    results = report.run_checks(facts.Facts(names.NAMESPACE, NOW, HEALTHY | changes))
    findings = [finding for found in results.values() for finding in found]
    assert [finding.level for finding in findings if text in finding.text] == [level]
    assert sum(finding.level != "ok" for finding in findings) == (level != "ok")
