"""The stand-in for NVIDIA's runtime. Each expectation is from the toolkit's source."""

import dataclasses

import pytest
import yaml

from deploy.local import cluster, messages
from deploy.local.gpu_node import cdi_specs, kinds, nvidia_runtime

CARDS = {"GPU-a": 1, "GPU-b": 0}
A, B, DRIVER = {"/dev/nvidia1"}, {"/dev/nvidia0"}, set()


@pytest.fixture
def start(tmp_path):
    """Returns the cards' nodes and the variable of a container, or None if it was left as it was."""
    (tmp_path / "dev/nvidia-caps").mkdir(parents=True)
    for name in ("0", "1", "ctl", "-uvm", "-uvm-tools", "-modeset", "-caps/nvidia-cap1", "-caps/nvidia-cap2"):
        (tmp_path / f"dev/nvidia{name}").symlink_to("/dev/null")

    def started(node, variable, *, mounts=(), capabilities=(), annotations=None):
        kind = dataclasses.replace(kinds.KINDS[node], dev_root=tmp_path)
        generate = cdi_specs.of_management if kind.has_operator else cdi_specs.of_cards
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(generate(kind, kind.toolkit.default_kind, CARDS)))
        settings = dataclasses.asdict(kind.toolkit) | {"present": cdi_specs.of_cards(kind, "any/kind", CARDS)}
        config = bundle(variable, mounts, capabilities) | {"annotations": annotations or {}}
        nvidia_runtime.modify(config, settings, [tmp_path])
        if not config["linux"]:
            return None
        nodes = {device["path"] for device in config["linux"]["devices"]}
        assert "/dev/nvidiactl" in nodes
        assert any("libcuda.so" in mount["destination"] for mount in config["mounts"])
        return nodes & (A | B), cluster.parse_variables("\n".join(config["process"]["env"]))[
            "NVIDIA_VISIBLE_DEVICES"
        ]

    return started


def bundle(variable, mounts=(), capabilities=()):
    requests = [f"/var/run/nvidia-container-devices/{name}" for name in mounts]
    return {
        "process": {
            "env": [f"NVIDIA_VISIBLE_DEVICES={variable}"],
            "capabilities": {"bounding": capabilities},
        },
        "mounts": [{"source": "/dev/null", "destination": request} for request in requests],
        "linux": {},
    }


@pytest.mark.parametrize(
    ("node", "variable", "more", "expected"),
    [
        ("legacy", "GPU-a", {}, (A, "GPU-a")),
        ("legacy", "0", {}, (A, "0")),
        ("legacy", "none", {}, (DRIVER, "none")),
        ("legacy", "GPU-a,all", {}, (A | B, "GPU-a,all")),
        ("legacy", "all,void", {}, None),
        ("legacy", "", {"mounts": ["all"]}, None),
        ("cdi", "GPU-b", {}, (B, "void")),
        ("cdi", "none", {}, (DRIVER, "void")),
        ("cdi", "nvidia.com/gpu=GPU-a", {}, (A, "void")),
        ("cdi", "void", {"annotations": {"cdi.k8s.io/x": "nvidia.com/gpu=all"}}, (A | B, "void")),
        ("hardened", "all", {}, None),
        ("hardened", "all", {"capabilities": ["CAP_SYS_ADMIN"]}, (A | B, "void")),
        ("hardened", "all", {"capabilities": ["CAP_SYS_ADMIN"], "mounts": ["GPU-b"]}, (B, "void")),
        ("hardened", "void", {"mounts": ["cdi/nvidia.com/gpu/GPU-a"]}, (A, "void")),
        ("operator", "all", {}, (A | B, "void")),
        ("operator", "runtime.nvidia.com/gpu=GPU-a", {}, (A, "void")),
    ],
)
def test_what_a_container_gets(start, node, variable, more, expected):
    assert start(node, variable, **more) == expected


@pytest.mark.parametrize(
    ("node", "variable", "problem"),
    [
        ("operator", "GPU-a", "unresolvable CDI devices management.nvidia.com/gpu=GPU-a"),
        ("operator", "none", "unresolvable CDI devices management.nvidia.com/gpu=none"),
        ("operator", "GPU-b,runtime.nvidia.com/gpu=GPU-a", "with other CDI devices"),
        ("legacy", "GPU-c", "GPU-c: unknown device"),
    ],
)
def test_what_fails(start, node, variable, problem):
    with pytest.raises(nvidia_runtime.Failure, match=problem):
        start(node, variable)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"node_kind": "eks"}, "NODE is 'eks': use one of operator, cdi, hardened, gke, legacy"),
        ({"node_kind": "gke"}, "NODE=gke needs the real kubelet"),
    ],
)
def test_a_node_that_cannot_be_made_is_refused(options, problem):
    with (
        pytest.raises(messages.ClusterError, match=problem),
        cluster.running(cluster.Options(kubelet="standin", **options)),
    ):
        pass
