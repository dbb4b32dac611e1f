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
    return {"metadata": {}, "webhooks": [{"clientConfig": client | bundle}]}


def secret(issuer=CA, host=HOST, age=0):
    leaf = authority.issue(issuer, [host], NOW - datetime.timedelta(days=age))
    return {"leaf": base64.b64encode(leaf.certificate).decode()}


def pods(**states):
    """One pod for each part, which is ready unless its container's status is given."""

    def pod(part):
        status = {"conditions": [{"type": "Ready", "status": str(part not in states)}]}
        if part in states:
            status |= {"phase": "Pending", "containerStatuses": [{"name": part, **states[part]}]}
        metadata = {"name": part, "uid": part, "labels": {"app.kubernetes.io/component": part}}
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


SOUND = {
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
SICK = (records.Card(**CARD, healthy=False, problem="Xid 79"),)
LEFT_OUT = '{"v":1,"cards":[],"leftOut":[{"uuid":"GPU-2","model":"A100","reason":"MIG is on"}]}'

FAULTS = [
    ("kubernetes", "relies on matchConditions", {"version": {"gitVersion": "v1.32.9"}}),
    ("webhook", "mutating webhook configuration gpuslice is missing", {"mutating": ABSENT}),
    ("webhook", "validating webhook configuration gpuslice is missing", {"validating": ABSENT}),
    ("webhook", "--namespace cards", {"mutating": rules(namespace="cards")}),
    ("webhook", "no ready endpoint", {"endpoints": items({"endpoints": None})}),
    ("certificate", "no readable caBundle", {"validating": rules(None)}),
    ("certificate", "the CA expired", {"mutating": rules(OLD_CA)}),
    ("certificate", "holds no certificate", {"self-signed": {"leaf": None}}),
    ("certificate", "cainjector", {"mutating": ISSUED}),
    ("certificate", "the certificate expired", {"self-signed": secret(age=366)}),
    ("certificate", "does not trust", {"self-signed": secret(authority.create_authority("test", NOW))}),
    ("certificate", f"is for other, not {HOST}", {"self-signed": secret(host="other")}),
    ("scheduler", "gpuslice-scheduler is missing", {"scheduler": ABSENT}),
    ("scheduler", "no scheduler pod is ready", {"pods": pods(scheduler=UNPULLED)}),
    ("scheduler", "no scheduler holds", {"lease": ABSENT}),
    ("scheduler", "no scheduler holds", {"lease": lease("")}),
    ("scheduler", "300 s ago", {"lease": lease(age=300)}),
    ("scheduler", "gone holds the lease, and is not ready", {"lease": lease("gone_1")}),
    ("agents", "n1: agent agent is not ready: agent exited with 1: Error: the kubelet's", NO_SOCKET),
    ("agents", "nvidia-smi", {"pods": pods(agent=crashed("cannot use the NVIDIA driver"))}),
    ("agents", "ImagePullBackOff", {"pods": pods(agent=UNPULLED)}),
    ("agents", "no node offers", {"nodes": items({"metadata": {"name": "plain"}})}),
    ("agents", "no node offers", {"nodes": items(node(cards=SICK))}),
    ("agents", "n2: the inventory record is unreadable", second(text="{")),
    ("sockets", "agent.kubeletDir", NO_SOCKET),
    ("sockets", "agent.kubeletDir", UNMOUNTED),
    ("sockets", "n2: gpuslice.io/slot is not allocatable", second(slots="0")),
    ("runtime class", "nvidia does not exist", {"webhook": deployment("--runtime-class=nvidia")}),
    ("runtime class", "agent.runtimeClassName to nothing", AGENT_CLASS),
    ("policies", "ConfigMap team, key p.yaml", {"policies": items(config_map(text=POLICY + "prioity: 1"))}),
    ("policies", "already used", {"policies": items(config_map(), config_map("other"))}),
    ("policies", "binaryData", {"policies": items(config_map(field="binaryData"))}),
    ("admission", "got past the webhook", {"probe": {"metadata": {}}}),
    ("admission", "the scheduler volcano", {"probe": admitted("volcano")}),
    ("admission", "port 8443", {"probe": facts.Failed(500, 'failed calling webhook "gpu-pods.gpuslice.io"')}),
    ("admission", "mend the runtime class", {"probe": facts.Failed(403, 'RuntimeClass "nvidia" not found')}),
    ("admission", "not gpuslice's", {"probe": facts.Failed(500, 'failed calling webhook "example.com"')}),
]
WARNINGS = [
    ("webhook", "ImagePullBackOff", {"pods": pods(webhook=UNPULLED)}),
    ("certificate", "has not been renewed", {"self-signed": secret(age=362)}),
    ("agents", "n2 is draining", second(draining=True, slots="0")),
    ("agents", "GPU-1 is unhealthy: Xid 79", second(cards=SICK)),
    ("agents", "GPU-2 is left out: MIG is on", second(text=LEFT_OUT)),
    ("agents", "pod mps is not ready", {"pods": pods(mps=UNPULLED)}),
    ("hand-over", "n2: the mode is forced to gke", second(handover="gke", detected_handover="cdi")),
    ("taints", "n2: GPU pods do not tolerate the taint team", second(taints=[taint("team")])),
    ("runtime class", "does not use it", NVIDIA_CLASS),
    (
        "runtime class",
        "does not use it",
        NVIDIA_CLASS | AGENT_CLASS | {"nodes": items(node(handover="envvar"))},
    ),
    ("admission", "too small", {"probe": facts.Failed(403, '"a.gpuslice.io" denied the request: too small')}),
]


def judge(changes):
    return report.judge(facts.Facts(names.NAMESPACE, NOW, SOUND | changes))


@pytest.mark.parametrize(
    "changes", [{}, {"mutating": ISSUED, "cert-manager": secret(), "self-signed": ABSENT}]
)
def test_a_sound_install_has_one_line_for_each_check(changes):
    *checks, verdict = report.lines(judge(changes))
    assert [line.split()[0] for line in checks] == ["ok"] * len(report.CHECKS)
    assert verdict == "No fault found."


@pytest.mark.parametrize(
    ("level", "check", "words", "changes"),
    [*(("FAULT", *each) for each in FAULTS), *(("warning", *each) for each in WARNINGS)],
)
def test_it_is_named_with_a_fix(level, check, words, changes):
    results = judge(changes)
    worst = results[check][0]
    assert worst.level == level
    assert worst.fix
    assert words in worst.text + worst.fix
    assert report.exit_status(results) == (1 if level == "FAULT" else 0)


@pytest.mark.parametrize("mode", ["cdi", "operator", "gke"])
def test_only_the_variable_needs_a_class_on_gpu_pods(mode):
    results = judge(NVIDIA_CLASS | AGENT_CLASS | {"nodes": items(node(handover=mode))})
    assert results["runtime class"] == [facts.Finding("ok", "GPU pods need none; the agent has nvidia")]


def test_the_class_is_not_advised_for_a_mode_that_is_forced_wrong():
    forced = {"nodes": items(node(handover="envvar", detected_handover="operator"))}
    assert [each.level for each in judge(NVIDIA_CLASS | AGENT_CLASS | forced)["runtime class"]] == ["ok"]


def test_each_mode_is_named_with_its_nodes():
    every = items(node("a", handover="cdi"), node("b", handover="cdi"), node("c", handover="gke"), node("d"))
    (found,) = judge({"nodes": every})["hand-over"]
    assert found == facts.Finding("ok", "cdi on a and 1 more; envvar (an older agent) on d; gke on c")


def test_a_taint_that_is_tolerated_soft_or_a_cordon_is_no_warning():
    harmless = [
        taint("nvidia.com/gpu"),
        taint("a", "PreferNoSchedule"),
        taint("node.kubernetes.io/unschedulable"),
    ]
    assert [each.level for each in judge(second(taints=harmless))["taints"]] == ["ok"]


def test_parts_that_run_as_plain_processes_are_no_fault():
    by_url = dict.fromkeys(("mutating", "validating"), rules(url="https://127.0.0.1:1/mutate"))
    absent = dict.fromkeys(("webhook", "scheduler", "lease", "self-signed", "pods", "endpoints"), ABSENT)
    assert report.exit_status(judge(by_url | absent)) == 0
    assert report.exit_status(judge(by_url | absent | {"probe": {"metadata": {}}})) == 1


@pytest.mark.parametrize("fact", sorted(SOUND.keys() - {"events", "cert-manager"}))
def test_a_missing_right_is_said(fact):
    results = judge({fact: facts.Failed(403, f"user ann cannot read {fact}")})
    assert report.exit_status(results) == 3
    assert f"user ann cannot read {fact}" in "\n".join(report.lines(results))


def test_text_from_the_cluster_stays_text():
    card = records.Card(**CARD, healthy=False, problem="[red]\x1b[2J\nok forged")
    assert any(r"[red]\x1b[2J\nok forged" in line for line in report.lines(judge(second(cards=(card,)))))


def test_a_fault_of_many_nodes_is_cut_short():
    lines = list(report.lines(judge({"nodes": items(*(node(f"n{n}", "0") for n in range(500)))})))
    assert len(lines) < 50
    assert any(line.endswith("more") for line in lines)


def test_an_unusable_kubeconfig_is_one_line(tmp_path):
    result = testing.CliRunner().invoke(main.main, ["doctor", f"--kubeconfig={tmp_path / 'absent'}"])
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert str(tmp_path / "absent") in result.output
