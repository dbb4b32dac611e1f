"""What the stand-in kubelet makes of a pod's spec."""

import json

import msgspec
import pytest

from agent.node import kubelet
from deploy.local.standin import devices, workloads
from gpuslice.api import names
from tests.agent import helpers


def pod(policy, *commands, init=(), env=()):
    def containers(lines):
        return [{"name": f"c{n}", "command": line.split(" ", 2), "env": env} for n, line in enumerate(lines)]

    spec = {"restartPolicy": policy, "containers": containers(commands), "initContainers": containers(init)}
    return msgspec.convert(
        {"metadata": {"name": "p", "annotations": {"a/b": "x"}}, "spec": spec}, workloads.Pod
    )


@pytest.mark.parametrize(
    ("built", "phase"),
    [
        (pod("Never", "true"), "Succeeded"),
        (pod("Never", "/bin/false"), "Failed"),
        (pod("Never", "sh -c env; exit 3"), "Failed"),
        (pod("Never", "true", "sleep 9"), "Running"),
        (pod("Never", "sleep 9", init=["false"]), "Failed"),
        (pod("OnFailure", "sh -c exit 0"), "Succeeded"),
        (pod("OnFailure", "false"), "Running"),
        (pod("Always", "true"), "Running"),
        (pod("Always", "sleep 9", init=["false"]), "Pending"),
    ],
)
def test_a_pod_ends_as_its_commands_would(built, phase):
    assert workloads.status(built)["phase"] == phase


def test_the_spec_overrides_the_plugins_variables():
    reference = {"fieldRef": {"fieldPath": "metadata.annotations['a/b']"}}
    built = pod("Always", "env", env=[{"name": "A", "value": "spec"}, {"name": "B", "valueFrom": reference}])
    variables = workloads.environment(built, built.spec.containers[0], {"A": "plugin", "C": "plugin"})
    assert variables == {"A": "spec", "B": "x", "C": "plugin"}


def test_after_a_restart_on_an_empty_node_a_gpu_pod_does_not_start_without_its_plugin(tmp_path):
    """As the kubelet, it remembers the resources that were registered, and not only those in use."""
    paths = kubelet.Paths(tmp_path)
    paths.plugins.mkdir()
    saved = {"PodDeviceEntries": None, "RegisteredDevices": {names.SLOT: ["slot-0"]}}
    paths.checkpoint.write_text(json.dumps({"Data": saved}))
    with pytest.raises(devices.DeviceError, match="0 are free and healthy"):
        devices.Manager(paths).admit(helpers.pod("p"))
