"""What the stand-in kubelet makes of a pod's spec."""

import msgspec
import pytest

from deploy.local.standin import workloads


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
