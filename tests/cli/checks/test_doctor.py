"""Each fault that `gpuslice doctor` names, from the facts of a sound install with one thing changed."""

import base64
import datetime

import pytest
from click import testing

from certs import authority
from cli import main
from cli.checks import facts, report
from gpuslice.api import names, records

NOW = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)
HOST = f"gpuslice-webhook.{names.NAMESPACE}.svc"
CA = authority.create_authority("test", NOW - datetime.timedelta(days=400))
ABSENT = facts.Failed(404, "not found")
CARD = {"uuid": "GPU-1", "model": "A10", "memory_mib": 1024}
POLICY = "apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: one\n"


def items(*objects):
    return {"items": list(objects)}


def rules(issuer=CA, namespace=names.NAMESPACE, **client):
    client = client or {"service": {"namespace": namespace}}
    bundle = {"caBundle": base64.b64encode(issuer.certificate).decode()} if issuer else {}
    return {"metadata": {}, "webhooks": [{"name": "pods.gpuslice.io", "clientConfig": client | bundle}]}


def secret(issuer=CA, host=HOST, age=0):
    leaf = authority.issue(issuer, [host], NOW - datetime.timedelta(days=age))
    return {"leaf": base64.b64encode(leaf.certificate).decode()}


def pods(**states):
    """One pod for each component, which is ready unless its container's status is given."""

    def pod(component):
        status = {"conditions": [{"type": "Ready", "status": str(component not in states)}]}
        if component in states:
            status |= {"phase": "Pending", "containerStatuses": [{"name": component, **states[component]}]}
        metadata = {"name": component, "uid": component, "labels": {"app.kubernetes.io/component": component}}
        return {"metadata": metadata, "spec": {"nodeName": "n1"}, "status": status}

    return items(*map(pod, ("webhook", "scheduler", "agent", "mps")))


def crashed(message):
    return {"lastState": {"terminated": {"exitCode": 1, "message": f"starting\n{message}\n"}}}


def node(name="n1", slots="1k", text=None, cards=None, taints=(), **fields):
    inventory = records.Inventory(cards or (records.Card(**CARD, healthy=True),), **fields)
    metadata = {"name": name, "annotations": {names.INVENTORY: text or records.encode(inventory)}}
    return {"metadata": metadata, "spec": {"taints": taints}, "status": {"allocatable": {names.SLOT: slots}}}


def second(**fields):
    return {"nodes": items(node(), node("n2", **fields))}


def lease(holder="scheduler_1", age=1):
    renewed = (NOW - datetime.timedelta(seconds=age)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {"spec": {"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 12}}


def deployment(*arguments, **spec):
    return {"spec": {"template": {"spec": {"containers": [{"args": list(arguments)}], **spec}}}}


def config_map(name="team", text=POLICY, field="data"):
    return {"metadata": {"name": name}, field: {"p.yaml": text}}


def admitted(scheduler=names.SCHEDULER):
    spec = {"schedulerName": scheduler, "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
    return {"metadata": {"annotations": {names.INTENT: "{}"}}, "spec": spec}


def taint(key, effect="NoSchedule"):
    return {"key": key, "value": "present", "effect": effect}


HEALTHY = {
    "version": {"gitVersion": "v1.33.4-eks-1"},
    "mutating": rules(),
    "validating": rules(),
    "endpoints": items({"endpoints": [{"addresses": ["10.0.0.1"], "conditions": {"ready": True}}]}),
    "webhook": deployment(),
    "scheduler": deployment(),
    "agent": deployment(),
    "lease": lease(),
    "pods": pods(),
    "events": items(),
    "policies": items(config_map()),
    "nodes": items(node()),
    "runtime classes": items(),
    "slices": items(),
    "self-signed": secret(),
    "cert-manager": ABSENT,
    "probe": admitted(),
}
ISSUED = rules() | {"metadata": {"annotations": {"cert-manager.io/inject-ca-from": "a/b"}}}
OLD_CA = authority.create_authority("old", NOW - datetime.timedelta(days=4000))
NO_SOCKET = {"pods": pods(agent=crashed("Error: the kubelet's pod-resources socket /x is missing"))}
UNMOUNTED = {
    "pods": pods(agent={"state": {"waiting": {"reason": "ContainerCreating"}}}),
    "events": items(
        {"involvedObject": {"uid": "agent"}, "message": '"pod-resources": hostPath check failed'}
    ),
}
NVIDIA_CLASS = {"runtime classes": items({"metadata": {"name": "nvidia"}})}
AGENT_CLASS = {"agent": deployment(runtimeClassName="nvidia")}
UNPULLED = {"state": {"waiting": {"reason": "ImagePullBackOff"}}}
UNHEALTHY = (records.Card(**CARD, healthy=False, problem="Xid 79"),)
LEFT_OUT = '{"v":1,"cards":[],"leftOut":[{"uuid":"GPU-2","model":"A100","reason":"MIG is on"}]}'

FAULTS = [
    ("kubernetes", "relies on matchConditions", {"version": {"gitVersion": "v1.32.9"}}),
    ("webhook", "mutating webhook configuration gpuslice is missing", {"mutating": ABSENT}),
    ("webhook", "validating webhook configuration gpuslice is missing", {"validating": ABSENT}),
    ("webhook", "--namespace cards", {"mutating": rules(namespace="cards")}),
    ("webhook", "no ready endpoint", {"endpoints": items({"endpoints": None})}),
    ("certificate", "no readable caBundle", {"validating": rules(None)}),
    ("certificate", "CA expired", {"mutating": rules(OLD_CA)}),
    ("certificate", "holds no certificate", {"self-signed": {"leaf": None}}),
    ("certificate", "cainjector", {"mutating": ISSUED}),
    ("certificate", "certificate expired", {"self-signed": secret(age=366)}),
    ("certificate", "does not trust", {"self-signed": secret(authority.create_authority("test", NOW))}),
    ("certificate", f"is for other, not {HOST}", {"self-signed": secret(host="other")}),
    ("scheduler", "gpuslice-scheduler is missing", {"scheduler": ABSENT}),
    ("scheduler", "No scheduler pod is ready", {"pods": pods(scheduler=UNPULLED)}),
    ("scheduler", "no scheduler holds", {"lease": ABSENT}),
    ("scheduler", "no scheduler holds", {"lease": lease("")}),
    ("scheduler", "300 s ago", {"lease": lease(age=300)}),
    ("scheduler", "gone is the leader, but it is not ready", {"lease": lease("gone_1")}),
    ("agents", "n1 is not ready: container agent exited with status 1: Error: the kubelet's", NO_SOCKET),
    ("agents", "nvidia-smi", {"pods": pods(agent=crashed("cannot use the NVIDIA driver"))}),
    ("agents", "ImagePullBackOff", {"pods": pods(agent=UNPULLED)}),
    ("agents", "No node offers", {"nodes": items({"metadata": {"name": "plain"}})}),
    ("agents", "No node offers", {"nodes": items(node(cards=UNHEALTHY))}),
    ("agents", "n2, the inventory record is unreadable", second(text="{")),
    ("sockets", "agent.kubeletDir", NO_SOCKET),
    ("sockets", "agent.kubeletDir", UNMOUNTED),
    ("sockets", "n2: gpuslice.io/slot is not allocatable", second(slots="0")),
    ("runtime class", "nvidia does not exist", {"webhook": deployment("--runtime-class=nvidia")}),
    ("runtime class", 'agent.runtimeClassName to ""', AGENT_CLASS),
    ("policies", "ConfigMap team, key p.yaml", {"policies": items(config_map(text=POLICY + "prioity: 1"))}),
    ("policies", "already used", {"policies": items(config_map(), config_map("other"))}),
    ("policies", "binaryData", {"policies": items(config_map(field="binaryData"))}),
    ("admission", "without being handled", {"probe": {"metadata": {}}}),
    ("admission", "the scheduler volcano", {"probe": admitted("volcano")}),
    ("admission", "port 8443", {"probe": facts.Failed(500, 'failed calling webhook "gpu-pods.gpuslice.io"')}),
    ("admission", "`runtime class`", {"probe": facts.Failed(403, 'RuntimeClass "nvidia" not found')}),
    ("admission", "not gpuslice's", {"probe": facts.Failed(500, 'failed calling webhook "example.com"')}),
]
WARNINGS = [
    ("webhook", "ImagePullBackOff", {"pods": pods(webhook=UNPULLED)}),
    ("certificate", "has not been renewed", {"self-signed": secret(age=362)}),
    ("agents", "n2 takes no GPU pods", second(draining=True, slots="0")),
    ("agents", "GPU-1 is unhealthy: Xid 79", second(cards=UNHEALTHY)),
    ("agents", "GPU-2 is left out: MIG is on", second(text=LEFT_OUT)),
    ("agents", "Pod mps is not ready", {"pods": pods(mps=UNPULLED)}),
    ("hand-over", "n2, the mode is forced to gke", second(handover="gke", detected_handover="cdi")),
    ("taints", "do not tolerate the taint team on n2", second(taints=[taint("team")])),
    ("runtime class", "do not use RuntimeClass nvidia", NVIDIA_CLASS),
    (
        "runtime class",
        "do not use RuntimeClass nvidia",
        NVIDIA_CLASS | AGENT_CLASS | {"nodes": items(node(handover="envvar"))},
    ),
    ("admission", "too small", {"probe": facts.Failed(403, '"a.gpuslice.io" denied the request: too small')}),
]


def run_checks(changes):
    return report.run_checks(facts.Facts(names.NAMESPACE, NOW, HEALTHY | changes))


@pytest.mark.parametrize(
    "changes", [{}, {"mutating": ISSUED, "cert-manager": secret(), "self-signed": ABSENT}]
)
def test_a_sound_install_has_one_line_for_each_check(changes):
    *checks, verdict = report.lines(run_checks(changes))
    assert [line.split()[0] for line in checks] == ["ok"] * len(
        report.CHECKS.keys() - {"autoscaler", "other tools", "quotas"}
    )
    assert verdict == "No fault was found."


@pytest.mark.parametrize(
    ("level", "check", "words", "changes"),
    [*(("FAULT", *case) for case in FAULTS), *(("warning", *case) for case in WARNINGS)],
)
def test_it_is_named_with_a_fix(level, check, words, changes):
    results = run_checks(changes)
    worst = results[check][0]
    assert worst.level == level
    assert worst.fix
    assert words in worst.text + worst.fix
    assert report.exit_status(results) == (1 if level == "FAULT" else 0)


@pytest.mark.parametrize("mode", ["cdi", "operator", "gke"])
def test_only_the_variable_needs_a_class_on_gpu_pods(mode):
    results = run_checks(NVIDIA_CLASS | AGENT_CLASS | {"nodes": items(node(handover=mode))})
    assert results["runtime class"] == [facts.Finding("ok", "GPU pods need no class. The agent uses nvidia.")]


def test_the_class_is_not_advised_for_a_mode_that_is_forced_wrong():
    forced = {"nodes": items(node(handover="envvar", detected_handover="operator"))}
    assert [
        finding.level for finding in run_checks(NVIDIA_CLASS | AGENT_CLASS | forced)["runtime class"]
    ] == ["ok"]


def test_each_mode_is_named_with_its_nodes():
    every = items(node("a", handover="cdi"), node("b", handover="cdi"), node("c", handover="gke"), node("d"))
    (found,) = run_checks({"nodes": every})["hand-over"]
    assert found.level == "ok"
    assert found.text.endswith(" mode cdi on a and 1 more; envvar (an older agent) on d; gke on c.")


def test_a_taint_that_is_tolerated_soft_or_a_cordon_is_no_warning():
    harmless = [
        taint("nvidia.com/gpu"),
        taint("a", "PreferNoSchedule"),
        taint("node.kubernetes.io/unschedulable"),
    ]
    assert [finding.level for finding in run_checks(second(taints=harmless))["taints"]] == ["ok"]


def test_components_that_run_as_plain_processes_are_no_fault():
    by_url = dict.fromkeys(("mutating", "validating"), rules(url="https://127.0.0.1:1/mutate"))
    absent = dict.fromkeys(("webhook", "scheduler", "lease", "self-signed", "pods", "endpoints"), ABSENT)
    assert report.exit_status(run_checks(by_url | absent)) == 0
    assert report.exit_status(run_checks(by_url | absent | {"probe": {"metadata": {}}})) == 1


@pytest.mark.parametrize("fact", sorted(HEALTHY.keys() - {"events", "cert-manager"}))
def test_a_missing_right_is_said(fact):
    results = run_checks({fact: facts.Failed(403, f"user ann cannot read {fact}")})
    assert report.exit_status(results) == 3
    assert f"user ann cannot read {fact}" in "\n".join(report.lines(results))


def test_text_from_the_cluster_stays_text():
    card = records.Card(**CARD, healthy=False, problem="[red]\x1b[2J\nok forged")
    assert any(r"[red]\x1b[2J ok forged" in line for line in report.lines(run_checks(second(cards=(card,)))))


def test_a_fault_of_many_nodes_is_cut_short():
    lines = list(report.lines(run_checks({"nodes": items(*(node(f"n{n}", "0") for n in range(500)))})))
    assert len(lines) < 50
    assert any(line.endswith("more") for line in lines)


def test_an_unusable_kubeconfig_is_one_line(tmp_path):
    result = testing.CliRunner().invoke(main.main, ["doctor", f"--kubeconfig={tmp_path / 'absent'}"])
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert str(tmp_path / "absent") in result.output


@pytest.mark.parametrize(("cards", "level"), [(1, "ok"), (2, "warning")])
def test_guarantees_beyond_the_cluster_are_warned_of(cards, level):
    text = f"apiVersion: gpuslice.io/v1\nkind: Queue\nname: a\nguarantee: {{cards: {cards}}}"
    known = facts.Facts(names.NAMESPACE, NOW, HEALTHY | {"policies": items(config_map(text=text))})
    (finding,) = report.CHECKS["policies"](known)
    assert (finding.level, "200% of the cluster" in finding.text) == (level, level == "warning")
