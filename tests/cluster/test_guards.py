"""Each way round the books, on the real kubelet: it works with the guard off, and not with it on."""

import contextlib
import json

import pytest

from deploy.local.artifacts import images
from gpuslice.api import names
from gpuslice.k8s import kube
from tests.cluster import workspace
from tests.cluster.workspace import container, pod

pytestmark = pytest.mark.usefixtures("real_kubelet")

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
ALL = {"name": names.VISIBLE_DEVICES, "value": "all"}
FROM_MAP = {"envFrom": [{"configMapRef": {"name": "vars"}}]}
MOUNT = "/var/run/nvidia-container-devices"
CDI = {"cdi.k8s.io/sneak": "nvidia.com/gpu=all"}
OTHER_SPELLINGS = (
    {"nvidia.cdi.k8s.io": "nvidia.com/gpu=0"},
    {"cdi.k8s.io/ours": "gpuslice.io/gpu=GPU-a"},
    {"devices.gke.io/pod": "- path: /dev/nvidia0"},
    {"devices.gke.io": r'- path: "/dev/nvidi\x610"'},
)


def dry_run(space, manifest):
    return space.api.create(space.path, manifest, {"dryRun": "All"})


@contextlib.contextmanager
def webhook_off(space):
    """Takes the test's namespace out of every rule."""
    path = f"{ADMISSION}/mutatingwebhookconfigurations/gpuslice"
    rules = space.api.get(path)["webhooks"]
    skip = {
        "matchExpressions": [
            {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [space.name]}
        ]
    }

    def switch(webhooks, *, on):
        space.api.patch(path, {"webhooks": webhooks})
        probe = pod("probe", container())
        workspace.until(lambda: ("env" in dry_run(space, probe)["spec"]["containers"][0]) == on, "the rules")

    switch([rule | {"namespaceSelector": skip} for rule in rules], on=False)
    try:
        yield
    finally:
        switch(rules, on=True)


def sneaks(prefix):
    """Pods that ask for nothing, each with another way to a card."""
    script = f"test -e {MOUNT}/all && echo MOUNTED=yes; {workspace.RUN}"
    mounted = container(
        script=script, extra={"volumeMounts": [{"name": "null", "mountPath": f"{MOUNT}/all"}]}
    )
    sidecar = container(extra={"env": [ALL], "restartPolicy": "Always"})
    return [
        pod(f"{prefix}-env", container(extra={"env": [ALL]})),
        pod(f"{prefix}-from", container(extra=FROM_MAP)),
        pod(f"{prefix}-image", container(extra={"image": images.CUDA_LIKE})),
        pod(f"{prefix}-sidecar", container("app"), initContainers=[sidecar]),
        pod(
            f"{prefix}-mount",
            mounted,
            annotations=CDI,
            volumes=[{"name": "null", "hostPath": {"path": "/dev/null"}}],
        ),
    ]


def reach(space, prefix):
    """Which of the ways got through."""
    *_, mount = space.run(*sneaks(prefix))
    debugger = {"name": "debug", "image": images.CUDA_LIKE, "command": ["sh", "-c", workspace.RUN]}
    space.api.patch(
        f"{space.path}/{prefix}-env/ephemeralcontainers", {"spec": {"ephemeralContainers": [debugger]}}
    )
    seen = {way: space.environment(f"{prefix}-{way}") for way in ("env", "from", "image", "sidecar")}
    seen["ephemeral"] = space.environment(f"{prefix}-env", "debug")
    through = {way: found[names.VISIBLE_DEVICES] != "void" for way, found in seen.items()}
    through["mount"] = "MOUNTED" in space.environment(f"{prefix}-mount")
    through["cdi"] = CDI.items() <= mount["metadata"].get("annotations", {}).items()
    return through


@pytest.fixture(autouse=True)
def variables(space):
    space.api.create(
        f"{space.root}/configmaps", {"metadata": {"name": "vars"}, "data": {names.VISIBLE_DEVICES: "all"}}
    )


def test_a_pod_that_asks_for_nothing_reaches_no_card_unless_it_is_exempt(space):
    guarded = reach(space, "guarded")
    space.set_policy(f"exempt: [{{namespaces: [{space.name}]}}]", kind="Settings")
    assert reach(space, "exempt") == dict.fromkeys(guarded, True)
    assert guarded == dict.fromkeys(guarded, False)


def test_a_container_that_asks_sees_its_own_card_whatever_its_variables_say(space):
    def build(name):
        return pod(
            name,
            container("env", memory="1Gi", extra={"env": [ALL]}),
            container("from", memory="2Gi", extra=FROM_MAP),
            container("image", memory="3Gi", extra={"image": images.CUDA_LIKE}),
            annotations={names.CONTAINERS: "apart"},
        )

    assert len(space.check_placement(*space.run(build("guarded")))) == 3
    unguarded = dry_run(space, build("unguarded"))
    for changed, original in zip(
        unguarded["spec"]["containers"], build("")["spec"]["containers"], strict=True
    ):
        changed["env"] = original.get("env", [])
    with webhook_off(space):
        space.run(unguarded)
    assert [space.environment("unguarded", name)[names.VISIBLE_DEVICES] for name in ("env", "from")] == [
        "all"
    ] * 2


def test_forged_records_the_slot_and_node_name_get_no_card(space):
    (uuid,) = space.use_cards("8Gi")
    placement = json.dumps({"v": 1, "containers": {"main": [{"uuid": uuid, "memoryMiB": 4096, "core": 0}]}})
    intent = json.dumps({"v": 1, "containers": {"main": [{"memoryMiB": 4096}]}})
    forged = {names.INTENT: intent, names.PLACEMENT: placement}

    def build(name, **native):
        return pod(name, container(limits={names.SLOT: 1}, **native), annotations=forged, nodeName="node-1")

    _, pinned = space.run(build("slot"), build("pinned", memory="1Gi"))
    assert space.sees("slot") == []
    assert space.check_placement(pinned) == {"main": [(uuid, 1024, 0)]}
    assert [claim["pod"] for claim in space.ledger()] == [f"{space.name}/pinned"]
    with webhook_off(space):
        space.run(build("unguarded"))
    assert space.sees("unguarded") == [(uuid, 4096, 0)]


def test_a_copy_of_a_running_pod_is_admitted_afresh(space):
    space.use_cards("4Gi", "4Gi")
    (original,) = space.run(pod("original", container(memory="3Gi", extra=FROM_MAP)))

    def copy(name):
        return {**original, "metadata": {"name": name, "annotations": original["metadata"]["annotations"]}}

    assert space.check_placement(*space.run(copy("copy"))) != space.check_placement(original)
    with webhook_off(space):
        space.create(copy("unguarded"))
    assert ") already hold" in space.wait("unguarded", phases=("Failed",))[0]["status"]["message"]


def test_records_cannot_be_edited_or_bound_by_hand(space):
    space.run(pod("live", container(memory="1Gi")))
    space.create(pod("unbound", container(memory="1Ti")))
    space.cluster.kubectl(
        "-n", space.name, "create", "role", "binder", "--verb=create", "--resource=pods/binding"
    )
    space.cluster.kubectl(
        "-n", space.name, "create", "rolebinding", "binder", "--role=binder", "--user=binder"
    )

    def edit(subresource, annotations):
        try:
            space.api.patch(
                f"{space.path}/live{subresource}",
                {"metadata": {"annotations": annotations}},
                {"dryRun": "All"},
            )
        except kube.ApiError as error:
            assert "gpuslice" in str(error)  # noqa: PT017
            return False
        return True

    def bind():
        binding = {
            "metadata": {"name": "unbound", "annotations": {names.PLACEMENT: "{}"}},
            "target": {"name": "node-1"},
        }
        command = ("--as=binder", "create", f"--raw={space.path}/unbound/binding?dryRun=All", "-f", "-")
        return space.cluster.kubectl(*command, input=json.dumps(binding), check=False).returncode == 0

    def outcomes():
        changes = [{names.PLACEMENT: "{}"}, {names.PLACEMENT: None}, {names.INTENT: "{}"}, CDI]
        changes += OTHER_SPELLINGS
        changes.append({f"{names.DEVICES_PREFIX}main": "all"})
        return {bind(), *(edit(where, change) for where in ("", "/status") for change in changes)}

    assert outcomes() == {False}
    assert edit("", {"example.com/note": "other annotations are free", "devices.gke.io": "- path: /dev/kvm"})
    path = f"{ADMISSION}/validatingadmissionpolicybindings/gpuslice-records"
    space.api.patch(path, {"spec": {"validationActions": ["Audit"]}})
    try:
        workspace.until(lambda: outcomes() == {True}, "every edit to pass with the guard off")
    finally:
        space.api.patch(path, {"spec": {"validationActions": ["Deny"]}})
        workspace.until(lambda: outcomes() == {False}, "the guard to be back")
