"""The MPS pod's DaemonSet."""

import pytest

DAEMON_SET = ("DaemonSet", "gpuslice-mps")


def template(objects, part="mps"):
    return objects["DaemonSet", f"gpuslice-{part}"]["spec"]["template"]


def mounts(pod, container):
    """The node's path by the container's."""
    paths = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["volumes"]}
    return {mount["mountPath"]: paths[mount["name"]] for mount in container["volumeMounts"]}


def test_an_upgrade_or_a_probe_never_replaces_it(render):
    objects = render()
    assert objects[DAEMON_SET]["spec"]["updateStrategy"] == {"type": "OnDelete"}
    assert not [key for key in template(objects)["spec"]["containers"][0] if key.endswith("Probe")]


def test_values_stored_by_a_release_without_it_give_the_defaults(render):
    assert render("--set=mps=null")[DAEMON_SET] == render()[DAEMON_SET]


def test_it_can_be_turned_off_and_sized(render):
    assert not [kind for kind, name in render(mps={"enabled": False}) if name == "gpuslice-mps"]
    assert "--mount-shm=1Gi" in template(render(mps={"shmSize": "1Gi"}))["spec"]["initContainers"][0]["args"]


@pytest.mark.parametrize(
    "agent",
    [
        {},
        {"driverDir": "/home/kubernetes/bin/nvidia", "gpuNodeLabelKeys": ["a"]},
        {"runtimeClassName": "nvidia", "podAnnotations": {"a": "b"}, "nodeSelector": {"c": "d"}},
    ],
)
def test_it_runs_where_the_agent_does_and_reaches_the_cards_the_same_way(render, agent):
    ours, agents = (template(render(agent=agent), part) for part in ("mps", "agent"))
    assert ours["metadata"]["annotations"] == agents["metadata"]["annotations"]
    for key in ("affinity", "nodeSelector", "tolerations", "runtimeClassName", "hostPID"):
        assert ours["spec"].get(key) == agents["spec"].get(key)
    (container,), (agents_container,) = ours["spec"]["containers"], agents["spec"]["containers"]
    assert container["name"] == "mps"
    assert all(variable in agents_container["env"] for variable in container["env"])
    assert container["securityContext"].get("privileged", False) == ("driverDir" in agent)
    own = mounts(ours["spec"], container)
    assert own.pop("/dev/shm") == "/run/gpuslice/mps/shm"  # which the grants of running containers name
    assert own["/run/gpuslice/mps"] == "/run/gpuslice/mps"
    assert own.items() <= mounts(agents["spec"], agents_container).items()


def test_it_has_no_token_and_only_openshift_gives_it_a_rule(render):
    objects = render()
    pod = template(objects)["spec"]
    assert (pod["serviceAccountName"], pod["automountServiceAccountToken"]) == ("gpuslice-mps", False)
    assert {kind for kind, name in objects if name == "gpuslice-mps"} == {"DaemonSet", "ServiceAccount"}
    (rule,) = render("--api-versions=security.openshift.io/v1")["Role", "gpuslice-mps"]["rules"]
    assert (rule["resourceNames"], rule["verbs"]) == (["privileged"], ["use"])
