import jsonpatch
import pytest

from gpuslice.api import names
from policies.api import policy_set, schema
from tests import builders
from tests.webhook import helpers
from webhook.serve import card_cache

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
        ("/var/run/nvidia-container-devicesall", False),
        ("/var/run/nvidia-container-devices0", False),
        ("/var/run/nvidia-container", True),
    ],
)
def test_the_toolkits_mount_form_is_removed_however_it_is_spelt(path, kept):
    mounts = [{"name": "a", "mountPath": path}, {"name": "b", "mountPath": "/data"}]
    admitted = helpers.admit(helpers.pod(helpers.container() | {"volumeMounts": mounts}))
    assert admitted["spec"]["containers"][0]["volumeMounts"] == mounts[not kept :]


def test_only_annotations_that_would_add_a_card_are_removed():
    pod = helpers.pod(helpers.container())
    kept = {"cdi.k8s.io/nic": "example.com/net=1", "note": "nvidia.com/gpu=0"}
    kept |= {"devices.gke.io/container.a": "- path: /dev/dmabuf_import_helper", "cdi.k8s.io.x/a": "nvidia0"}
    removed = {
        "cdi.k8s.io/a": "x.io/y=1,nvidia.com/gpu=0",
        "nvidia.cdi.k8s.io/pod": "management.nvidia.com/gpu=all",
        "nvidia.cdi.k8s.io": "nvidia.com/gpu=GPU-a",
        "cdi.k8s.io/ours": "gpuslice.io/gpu=GPU-a",
        "nvidia.cdi.k8s.io/container.app": "gpuslice.io/gpu=GPU-a",
        "devices.gke.io": "- path: /dev/nvidia0",
        "devices.gke.io/pod": '- path: "/dev/nvidi\\x610"',
        "devices.gke.io/container.app": "- path: !!binary L2Rldi9udmlkaWEw",
    }
    pod["metadata"]["annotations"] = kept | removed
    assert helpers.admit(pod)["metadata"]["annotations"] == kept


def test_an_exempt_container_that_asks_reads_its_cards_from_the_binding_too():
    settings = schema.Settings(exempt=(schema.Exemption(namespaces=("team",)),))
    admitted = helpers.admit(helpers.pod(helpers.container(core=5)), policy_set.PolicySet([settings]))
    assert admitted["spec"]["containers"][0]["env"] == [helpers.bound()]


def tolerating(key):
    return {"key": key, "operator": "Exists", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("own", "added"),
    [
        (None, True),
        ([tolerating("other")], True),
        ([{"key": "nvidia.com/gpu", "value": "present"}], True),
        ([{"operator": "Exists", "effect": "NoExecute"}], True),
        ([{"key": "nvidia.com/gpu", "operator": "Exists"}], False),
        ([{"operator": "Exists"}], False),
    ],
)
def test_a_gpu_pod_tolerates_the_gpu_taint_once(own, added):
    admitted = helpers.admit(with_spec(helpers.pod(helpers.container(core=5)), tolerations=own))
    assert admitted["spec"]["tolerations"] == (own or []) + [tolerating("nvidia.com/gpu")] * added
    assert helpers.admit(admitted) == admitted


@pytest.mark.parametrize("keys", [(), ("sku", "example.com/gpu")])
def test_the_settings_choose_the_taints_and_a_plain_pod_tolerates_none(keys):
    chosen = policy_set.PolicySet([schema.Settings(tolerate_taints=keys)])
    for pod in (helpers.pod(helpers.container(core=5)), helpers.pod(helpers.container(), attachable="true")):
        assert helpers.admit(pod, chosen)["spec"].get("tolerations", []) == [*map(tolerating, keys)]
    assert "tolerations" not in helpers.admit(helpers.pod(helpers.container()), chosen)["spec"]


@pytest.mark.parametrize("key", ["sku=gpu:NoSchedule", "nvidia.com/gpu:NoSchedule", "x" * 64])
def test_a_taint_that_no_pod_could_tolerate_is_refused(key):
    with pytest.raises(ValueError, match=r"tolerateTaints: .* write the key alone"):
        schema.Settings(tolerate_taints=(key,))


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
    admitted = helpers.admit(pod, policy_set.PolicySet([settings]))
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
    catalog = card_cache.CardCache()
    catalog.put(builders.node("gone", 80 * 1024))
    catalog.put(builders.node("n", 24 * 1024, builders.card("t", 16 * 1024, "Tesla T4")))
    catalog.remove(builders.node("gone"))
    warnings = list(catalog.warnings(helpers.intent_of(helpers.admit(pod)), schema.Require().selector))
    assert [warning in given for given in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    "nodes", [7, {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [0.5]}}]
)
def test_a_malformed_affinity_beside_node_name_is_refused_by_name(nodes):
    pod = with_spec(helpers.pod(helpers.container(core=5)), nodeName="n", affinity={"nodeAffinity": nodes})
    assert "spec.affinity.nodeAffinity is not valid" in helpers.refusal(pod)
