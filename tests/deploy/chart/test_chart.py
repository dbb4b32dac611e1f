"""What `helm template` makes of the values."""

import json
import subprocess

import pytest
import yaml

from cli.checks import control_plane
from deploy import manifests
from deploy.local import messages
from deploy.local.components import charts
from extender.scheduler import coscheduling, scheduling_queue
from gpuslice.api import names
from policies.api import schema
from policies.codec import loader
from webhook.mutate import isolation

MUTATING = ("MutatingWebhookConfiguration", "gpuslice")
VALIDATING = ("ValidatingWebhookConfiguration", "gpuslice")
SECRET = ("Secret", names.SELF_SIGNED_SECRET)


def pod_of(objects, part):
    kind = "DaemonSet" if part == "agent" else "Deployment"
    return objects[kind, f"gpuslice-{part}"]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("option", "named"),
    [("agent.kubletDir=/k", "kubletDir"), ("tls.mode=certmanager", "mode"), ("imgae.tag=x", "imgae")],
)
def test_a_typo_in_the_values_is_refused(render, option, named):
    with pytest.raises(messages.ClusterError, match=f"(?s)specifications of the schema.*{named}"):
        render(f"--set={option}")


def test_room_is_kept_for_longer_than_a_pod_backs_off_and_no_bind_waits_until_it_times_out(render):
    config = yaml.safe_load(render()["ConfigMap", "gpuslice-scheduler"]["data"]["config.yaml"])
    timeout = int(config["extenders"][0]["httpTimeout"].removesuffix("s"))
    waits = scheduling_queue.TURN_SECONDS, coscheduling.WAIT_SECONDS
    assert config["podMaxBackoffSeconds"] + 2 < min(waits) <= max(waits) < timeout - 5


def test_the_chart_and_doctor_have_one_floor_and_the_chart_says_why(render):
    major, minor = control_plane.OLDEST
    assert render(version=f"{major}.{minor}.0")
    with pytest.raises(messages.ClusterError, match=f"needs Kubernetes {major}.{minor} .* matchConditions"):
        render(version=f"{major}.{minor - 1}.9")


@pytest.mark.parametrize(
    ("version", "tag"), [("1.34.2", "v1.34.2"), ("v1.33.4-eks-1", "v1.33.4"), ("v1.33.0+k3s1", "v1.33.0")]
)
def test_the_schedulers_tag_follows_the_cluster(render, version, tag):
    (scheduler,) = pod_of(render(version=version), "scheduler")["containers"]
    assert scheduler["image"].endswith(f"/kube-scheduler:{tag}")


def test_aliases_and_a_takeover_fail_closed(render):
    def condition(**values):
        rules = render(**values)[MUTATING]["webhooks"]
        (closed,) = (rule for rule in rules if rule["failurePolicy"] == "Fail")
        return closed["matchConditions"][0]["expression"]

    plain = condition()
    assert "startsWith('nvidia.com/mig-')" in condition(settings={"takeOverNvidiaGpu": True})
    extended = condition(settings={"aliases": [{"resource": "example.com/a10"}], "takeOverNvidiaGpu": True})
    for name in ("'example.com/a10',", "'nvidia.com/gpu',"):
        assert name in extended
        assert name not in plain


@pytest.mark.parametrize("mode", manifests.TLS_MODES.values())
def test_another_namespace_is_used_everywhere(render, mode):
    objects = render("--namespace=cards", tls={"mode": mode})
    assert names.NAMESPACE not in json.dumps(list(objects.values()))
    assert {document["metadata"].get("namespace") for document in objects.values()} == {"cards", None}
    for part, group in (("agent", "containers"), ("webhook", "containers"), ("scheduler", "initContainers")):
        assert "--namespace=cards" in pod_of(objects, part)[group][0]["args"]


def test_another_kubelet_directory_is_mounted(render):
    def mounted(**agent):
        return {
            volume.get("hostPath", {}).get("path")
            for volume in pod_of(render(agent=agent), "agent")["volumes"]
        }

    assert mounted(kubeletDir="/k0s/") >= {"/k0s/device-plugins", "/k0s/pod-resources"}
    assert mounted(kubeletDir="/k0s", devicePluginsDir="/plugins") >= {"/plugins", "/k0s/pod-resources"}


@pytest.mark.parametrize("part", ["webhook", "scheduler"])
def test_the_servers_are_not_root_and_cannot_write(render, part):
    pod = pod_of(render(), part)
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        context = pod["securityContext"] | container["securityContext"]
        assert context["runAsNonRoot"]
        assert context["runAsUser"] != 0
        assert context["readOnlyRootFilesystem"]
        assert context["capabilities"] == {"drop": ["ALL"]}


def test_settings_and_policies_load(render):
    objects = render(
        settings={"takeOverNvidiaGpu": True, "aliases": [{"resource": "example.com/a10", "models": ["A10"]}]},
        policies=[{"kind": "PlacementPolicy", "name": "team", "priority": 1_000_000}],
    )
    placement, settings = loader.load(
        yaml.safe_dump(objects["ConfigMap", "gpuslice-default-policy"]), "chart"
    )
    assert (placement.name, placement.priority) == ("team", 1_000_000)
    assert isinstance(settings, schema.Settings)
    assert settings.take_over_nvidia_gpu


@pytest.mark.parametrize(("values", "expected"), [({}, ["default"]), ({"policies": []}, [])])
def test_the_default_policy_loads_and_can_be_left_out(render, values, expected):
    data = render(**values)["ConfigMap", "gpuslice-default-policy"]["data"]
    assert [located.policy.name for located in loader.locate(data, "chart")] == expected


def test_self_signed_leaves_the_secret_and_the_bundles_to_the_webhook(render):
    objects = render()
    assert "--self-signed" in pod_of(objects, "webhook")["containers"][0]["args"]
    assert not any(kind == "Certificate" for kind, _ in objects)
    # Helm would reset at each upgrade any field that the chart names.
    assert not objects[SECRET].keys() & {"data", "stringData"}
    for key in (MUTATING, VALIDATING):
        assert all("caBundle" not in rule["clientConfig"] for rule in objects[key]["webhooks"])


@pytest.mark.parametrize("option", ["--set=tls.mode=cert-manager", "--api-versions=cert-manager.io/v1"])
def test_cert_manager_issues_the_mounted_secret(render, option):
    objects = render(option)
    pod, leaf = pod_of(objects, "webhook"), objects["Certificate", "gpuslice-webhook"]["spec"]
    assert {"name": "tls", "secret": {"secretName": leaf["secretName"]}} in pod["volumes"]
    assert "--self-signed" not in pod["containers"][0]["args"]
    assert SECRET not in objects
    assert "secrets" not in json.dumps(objects["Role", "gpuslice-webhook"])


@pytest.mark.parametrize(("name", "mode"), manifests.TLS_MODES.items())
def test_the_manifests_are_current(name, mode):
    assert (manifests.DIRECTORY / name).read_text() == manifests.render(mode), "run `make manifests`"


@pytest.mark.parametrize(
    ("option", "on"), [("attach=null", False), ("attach.image=", False), ("attach.enabled=true", True)]
)
def test_the_agent_is_privileged_only_to_attach(render, option, on):
    objects = render(f"--set={option}")
    (agent,), (webhook,) = (pod_of(objects, part)["containers"] for part in ("agent", "webhook"))
    found = (
        agent["securityContext"].get("privileged", False),
        "--attach" in agent["args"],
        "--holder-arg=hold" in webhook["args"],
    )
    assert found == (on, on, on)


def test_the_admission_policy_knows_the_same_annotations_as_the_webhook(render):
    rules = render()["ValidatingAdmissionPolicy", "gpuslice-records"]["spec"]["validations"]
    for pattern in (isolation.DEVICE_ANNOTATION, isolation.NAMES_A_CARD):
        assert f".matches(r'{pattern.pattern}')" in rules[-1]["expression"]


@pytest.mark.parametrize(
    ("platform", "own_class", "pods_class", "privileged"),
    [
        ("gpu-operator", "nvidia", False, False),
        ("gpu-operator-nri", None, False, False),
        ("gke", None, False, True),
        ("eks", None, False, False),
        ("bottlerocket", None, False, False),
        ("aks", None, False, False),
        ("k3s", "nvidia", True, False),
        ("openshift", "nvidia", False, False),
    ],
)
def test_each_platform_gets_its_class_and_no_more_rights_than_it_needs(
    render, platform, own_class, pods_class, privileged
):
    objects = render(f"--values={charts.CHART / 'platforms' / platform}.yaml")
    agent, (webhook,) = pod_of(objects, "agent"), pod_of(objects, "webhook")["containers"]
    assert agent.get("runtimeClassName") == own_class
    assert ("--runtime-class=nvidia" in webhook["args"]) == pods_class
    assert agent["containers"][0]["securityContext"].get("privileged", False) == privileged
    assert loader.load(yaml.safe_dump(objects["ConfigMap", "gpuslice-default-policy"]), "chart")


def test_the_nri_annotations_name_the_containers_that_need_the_cards(render):
    objects = render(f"--values={charts.CHART}/platforms/gpu-operator-nri.yaml")
    for template in (
        document["spec"]["template"] for (kind, _), document in objects.items() if kind == "DaemonSet"
    ):
        for container in template["spec"]["containers"]:
            assert f"nvidia.cdi.k8s.io/container.{container['name']}" in template["metadata"]["annotations"]


@pytest.mark.parametrize("openshift", [False, True])
def test_openshift_gets_the_scc_and_chooses_the_user_ids(render, openshift):
    objects = render(*["--api-versions=security.openshift.io/v1"] * openshift)
    assert ("securitycontextconstraints" in json.dumps(objects["Role", "gpuslice-agent"])) == openshift
    for part in ("webhook", "scheduler"):
        context = pod_of(objects, part)["securityContext"]
        assert (context["runAsNonRoot"], "runAsUser" in context) == (True, not openshift)


def test_values_stored_by_the_first_release_give_the_default_hand_over(render):
    added = ("handover", "cdiDirs", "driverDir", "runtimeClassName", "podAnnotations", "gpuNodeLabelKeys")
    assert pod_of(render(*(f"--set=agent.{key}=null" for key in added)), "agent") == pod_of(render(), "agent")


def test_a_webhook_on_the_host_network_needs_free_ports_and_does_not_surge(render):
    with pytest.raises(messages.ClusterError, match="the kubelet has port 10250"):
        render(webhook={"hostNetwork": True})
    objects = render(webhook={"hostNetwork": True, "port": 10260, "statusPort": 10261})
    (container,) = pod_of(objects, "webhook")["containers"]
    assert pod_of(objects, "webhook")["hostNetwork"]
    assert [port["containerPort"] for port in container["ports"]] == [10260, 10261]
    assert {"--listen=:10260", "--health-listen=:10261"} <= set(container["args"])
    assert objects["Deployment", "gpuslice-webhook"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_the_usual_values_reach_every_pod_and_cannot_break_its_selector(render):
    proxy, labels = {"name": "NO_PROXY", "value": "10.0.0.0/8"}, {"a": "1", "app.kubernetes.io/name": "x"}
    objects = render(enabled=True, podAnnotations={"b": "2"}, podLabels=labels, extraEnv=[proxy])
    for (kind, name), found in objects.items():
        if kind in ("Deployment", "DaemonSet"):
            template = found["spec"]["template"]
            wanted = found["spec"]["selector"]["matchLabels"] | {"a": "1"}
            assert (template["metadata"]["labels"], template["metadata"]["annotations"]["b"]) == (wanted, "2")
            assert name == "gpuslice-mps" or proxy in template["spec"]["containers"][0]["env"]


def test_aks_is_told_to_leave_the_rules_alone_and_the_scheduler_has_a_readiness_probe(render):
    objects = render()
    for rules in (MUTATING, VALIDATING):
        assert objects[rules]["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true"
    assert pod_of(objects, "scheduler")["containers"][0]["readinessProbe"]["httpGet"]["path"] == "/readyz"


def test_node_totals_block_scale_down_and_exclude_node_groups(render):
    totals = {"nodeTotals": True}
    assert "--block-scale-down" in pod_of(render(agent=totals), "webhook")["containers"][0]["args"]
    group = {"nodeSelector": {"a": "b"}, "cards": 1, "model": "T4", "memory": "15Gi"}
    with pytest.raises(messages.ClusterError, match="two nodes for one pod"):
        render(agent=totals, autoscaling={"nodeGroups": [group]})


@pytest.mark.parametrize("name", ["libvgpu.so", "libvgpu.so.v2.10.0", "other.so"])
def test_the_library_is_copied_out_of_its_image_whatever_release_follows_its_name(render, tmp_path, name):
    (tmp_path / name).write_text("library")
    (tmp_path / "out").mkdir()
    pod = pod_of(render(preload={"image": "hami", "pathInImage": str(tmp_path / "libvgpu.so")}), "agent")
    assert "--preload-library=/run/gpuslice-preload/libvgpu.so" in pod["containers"][0]["args"]
    shell, option, script, path = pod["initContainers"][0]["command"]
    script = script.replace("/preload/", "out/").replace("/dev/termination-log", "log")
    result = subprocess.run([shell, option, script, path], cwd=tmp_path, capture_output=True, text=True)
    if name == "other.so":
        assert (result.returncode, "set preload.pathInImage" in result.stdout) == (1, True)
    else:
        assert (tmp_path / "out/libvgpu.so").read_text() == "library"


def test_two_sources_of_the_library_are_refused(render):
    with pytest.raises(messages.ClusterError, match="both name the library; keep one"):
        render(preload={"image": "hami", "hostPath": "/libvgpu.so"})


def test_the_agent_sees_mig_instances_only_with_the_capability_that_the_toolkit_demands(render):
    (agent,) = pod_of(render(agent={"mig": True, "driverLimits": False}), "agent")["containers"]
    assert {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"} in agent["env"]
    assert agent["securityContext"]["capabilities"]["add"] == ["SYS_ADMIN"]


def test_the_tenants_role_only_reads_and_gives_a_group_nothing_but_nodes_in_the_whole_cluster(render):
    def added(*options, **values):
        return {key: each for key, each in render(*options, **values).items() if "-view-" in key[1]}

    assert added() == added("--set=tenantRole=null") == {}  # the values of an earlier release lack the key
    roles = added(tenantRole={"enabled": True})
    assert {kind for kind, _ in roles} == {"ClusterRole"}
    for role in roles.values():
        assert role["metadata"]["labels"] == {"rbac.authorization.k8s.io/aggregate-to-view": "true"}
        assert {verb for rule in role["rules"] for verb in rule["verbs"]} == {"get", "list", "watch"}
    bound = added(tenantRole={"enabled": True, "groups": ["a: b"]})
    (everywhere,) = (each for (kind, _), each in bound.items() if kind == "ClusterRoleBinding")
    assert [subject["name"] for subject in everywhere["subjects"]] == ["a: b"]
    assert [rule["resources"] for rule in roles["ClusterRole", everywhere["roleRef"]["name"]]["rules"]] == [
        ["nodes"]
    ]
