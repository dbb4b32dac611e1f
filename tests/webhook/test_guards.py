import jsonpatch
import pytest

from gpuslice import names
from policies import policyset, schema
from tests import builders
from tests.webhook import helpers
from webhook import catalogs

ALL = {"name": names.VISIBLE_DEVICES, "value": "all"}
PIN = {"key": "metadata.name", "operator": "In", "values": ["node-7"]}


def with_spec(pod, **fields):
    return pod | {"spec": pod["spec"] | fields}


def terms(pod):
    affinity = pod["spec"]["affinity"]["nodeAffinity"]
    return affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]


@pytest.mark.parametrize(
    ("path", "kept"),
    [
        ("/var/run/nvidia-container-devices/GPU-1", False),
        ("//var/run/./x/../nvidia-container-devices/cdi/nvidia.com/gpu/all", False),
        ("var/run/nvidia-container-devices/all", False),
        ("/run/nvidia-container-devices", False),
        ("/var/run/nvidia-container-devices-notes", True),
    ],
)
def test_the_toolkits_mount_form_is_removed_however_it_is_spelt(path, kept):
    mounts = [{"name": "a", "mountPath": path}, {"name": "b", "mountPath": "/data"}]
    admitted = helpers.admit(helpers.pod(helpers.container() | {"volumeMounts": mounts}))
    assert admitted["spec"]["containers"][0]["volumeMounts"] == mounts[not kept :]


def test_only_cdi_annotations_for_nvidia_devices_are_removed():
    pod = helpers.pod(helpers.container())
    kept = {"cdi.k8s.io/nic": "example.com/net=1", "note": "nvidia.com/gpu=0"}
    removed = {
        "cdi.k8s.io/a": "x.io/y=1,nvidia.com/gpu=0",
        "nvidia.cdi.k8s.io/pod": "management.nvidia.com/gpu=all",
    }
    pod["metadata"]["annotations"] = kept | removed
    assert helpers.admit(pod)["metadata"]["annotations"] == kept


def test_node_name_narrows_every_term_of_the_pods_own_affinity():
    own = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": own}}
    }
    admitted = helpers.admit(
        with_spec(helpers.pod(helpers.container(core=5)), nodeName="node-7", affinity=affinity)
    )
    assert "nodeName" not in admitted["spec"]
    assert terms(admitted) == [term | {"matchFields": [PIN]} for term in own]
    assert admitted["spec"]["tolerations"] == [{"operator": "Exists", "effect": "NoSchedule"}]
    assert helpers.admit(with_spec(admitted, nodeName="node-7")) == admitted


def test_a_pod_for_nvidias_plugin_cannot_skip_the_scheduler_or_name_its_own_cards():
    asked = helpers.pod(helpers.container(other={"nvidia.com/gpu": "1"}, env=[ALL]))
    admitted = helpers.admit(with_spec(asked, nodeName="node-7"))
    assert terms(admitted) == [{"matchFields": [PIN]}]
    assert (admitted["spec"]["schedulerName"], admitted["spec"]["containers"][0]["env"]) == (
        "default-scheduler",
        [],
    )


def test_a_plain_pod_keeps_its_node_name():
    assert helpers.admit(with_spec(helpers.pod(helpers.container()), nodeName="n"))["spec"]["nodeName"] == "n"


@pytest.mark.parametrize(
    ("namespaces", "labels", "value"),
    [(("team",), {"app": "dcgm"}, "all"), (("team",), {}, "void"), (("other",), {"app": "dcgm"}, "void")],
)
def test_an_exemption_needs_both_its_namespace_and_its_labels(namespaces, labels, value):
    settings = schema.Settings(exempt=(schema.Exemption(namespaces=namespaces, pod_labels={"app": "dcgm"}),))
    pod = helpers.pod(helpers.container(env=[ALL], other={names.SLOT: "1"}), labels=labels, placement="{}")
    admitted = helpers.admit(pod, policyset.PolicySet([settings]))
    assert admitted["spec"]["containers"][0]["env"][0]["value"] == value
    assert names.PREFIX not in str(admitted)


def test_only_the_newly_added_ephemeral_container_is_changed():
    before = with_spec(helpers.pod(helpers.container(core=5)), ephemeralContainers=[{"name": "old"}])
    after = with_spec(before, ephemeralContainers=[{"name": "old"}, {"name": "new", "env": [ALL]}])
    response = helpers.respond(after, operation="UPDATE", subResource="ephemeralcontainers", oldObject=before)
    patched = jsonpatch.apply_patch(after, helpers.patch_of(response))
    assert patched == with_spec(
        before, ephemeralContainers=[{"name": "old"}, {"name": "new", "env": [helpers.VOID]}]
    )


def test_a_workload_with_a_bad_template_can_still_be_scaled():
    bad = {"spec": {"replicas": 1, "template": helpers.pod(helpers.container(memory=5))}}
    kind = {"kind": "Deployment"}
    assert not helpers.respond(bad, kind=kind)["allowed"]
    assert helpers.respond(
        {"spec": bad["spec"] | {"replicas": 0}}, kind=kind, operation="UPDATE", oldObject=bad
    )["allowed"]


@pytest.mark.parametrize(
    ("pod", "warning"),
    [
        (helpers.pod(helpers.container(memory="24Gi")), None),
        (helpers.pod(helpers.container(memory="25Gi")), "the largest card is NVIDIA A10 with 24Gi"),
        (
            helpers.pod(helpers.container(memory="20Gi"), models="T4"),
            "card that it may use is Tesla T4 with 16Gi",
        ),
        (helpers.pod(helpers.container(core=1), models="H100"), "the cluster has NVIDIA A10, Tesla T4"),
        (helpers.pod(helpers.container(cards=3)), "no node has more than 2"),
    ],
)
def test_a_request_that_no_card_could_ever_hold_is_warned_of(pod, warning):
    catalog = catalogs.Catalog()
    catalog.put(builders.node("gone", 80 * 1024))
    catalog.put(builders.node("n", 24 * 1024, builders.card("t", 16 * 1024, "Tesla T4")))
    catalog.remove(builders.node("gone"))
    warnings = list(catalog.warnings(helpers.intent_of(helpers.admit(pod)), schema.Require().selector))
    assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    "nodes", [7, {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [0.5]}}]
)
def test_a_malformed_affinity_beside_node_name_is_refused_by_name(nodes):
    pod = with_spec(helpers.pod(helpers.container(core=5)), nodeName="n", affinity={"nodeAffinity": nodes})
    assert "spec.affinity.nodeAffinity is not valid" in helpers.refusal(pod)
