"""What a model server needs, on the real kubelet: a hard limit, its fraction, MIG and replicas apart."""

import pathlib
import re
import shutil
import subprocess

import pytest

from gpuslice.api import names
from tests.cluster import workspace
from tests.cluster.workspace import container, pod, until

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

A100 = {"model": "NVIDIA A100", "memory": "80Gi"}
SERVE = f'#!/bin/sh\n/programs/run\necho "ARGS=$*"\n{workspace.RUN}\n'


@pytest.fixture
def programs(cluster):
    """A directory of the node, with a dynamically linked program and its own glibc."""
    write = cluster.processes.state.write
    root = write("programs/serve", SERVE).parent
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", root / "libvgpu.so", pathlib.Path(__file__).with_name("libvgpu.c")],
        check=True,
    )
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", "/bin/true"], text=True))
    copies = [pathlib.Path(shutil.copy(path, root)).name for path in ("/bin/true", *libraries)]
    loader = next(name for name in copies if name.startswith("ld-"))
    write("programs/run", f"#!/bin/sh\nexec /programs/{loader} --library-path /programs /programs/true\n")
    for path in (root, root / "serve", root / "run"):
        path.chmod(0o755)
    return root


def server(name, programs, *memories):
    extra = {
        "command": ["/programs/serve"],
        "args": ["vllm serve"],
        "volumeMounts": [{"name": "p", "mountPath": "/programs"}],
    }
    containers = (
        container(f"c{n}", memory=memory, core=25, extra=extra) for n, memory in enumerate(memories)
    )
    volumes = [{"name": "p", "hostPath": {"path": str(programs)}}]
    user = {"runAsUser": 1234}
    return pod(
        name, *containers, annotations={names.FRAMEWORKS: "vllm"}, volumes=volumes, securityContext=user
    )


def test_a_watched_server_is_told_its_part_of_the_card(space, programs):
    space.use_cards(A100)
    space.run(server("watched", programs, "20Gi"))
    seen = space.environment("watched", "c0")
    assert (seen["ARGS"], "LIMITS" in seen) == ("vllm serve --gpu-memory-utilization=0.2421", False)


@pytest.fixture
def preloading(space, programs):
    cluster = space.cluster
    space.use_cards(A100)
    cluster.release.apply(f"--set=preload.hostPath={programs}/libvgpu.so", "--set=attach.enabled=false")
    cluster.wait_ready()
    until(lambda: cluster.inventory().cards[0].level == "preload", "the level")
    yield
    cluster.release.apply()
    cluster.wait_ready()


@pytest.mark.usefixtures("preloading")
def test_the_library_is_loaded_with_each_containers_own_limits_and_leaves_nothing(space, programs):
    def homes():
        (agent,) = space.cluster.release.pods("agent")
        script = "import glob; print(*glob.glob('/var/lib/gpuslice/preload/containers/*'))"
        inside = (
            "-n",
            names.NAMESPACE,
            agent["metadata"]["name"],
            "-c",
            "agent",
            "--",
            "python3",
            "-c",
            script,
        )
        return space.cluster.kubectl("exec", *inside).stdout.split()

    space.set_policy("require: {level: hard}")
    space.run(
        server("limited", programs, "20Gi", "1Gi"),
        pod("static", container(script="exec use-gpu 100", memory="1Gi")),
    )
    large, small = (space.environment("limited", name) for name in ("c0", "c1"))
    assert (large["LIMITS"], small["LIMITS"]) == (f"{20 * 2**30},25", f"{2**30},25")
    assert large["ARGS"] == "vllm serve --gpu-memory-utilization=0.9687"
    (event,) = until(lambda: space.events(reason="LibraryNotLoaded"), "the Event")
    assert event["involvedObject"]["name"] == "static"

    assert len(homes()) == 2
    script = "rm -f /tmp/vgpulock/* && test -s $CUDA_DEVICE_MEMORY_SHARED_CACHE && "
    script += "mkdir -m 700 /tmp/vgpulock/own && touch /tmp/vgpulock/own/file && ! (: >/etc/ld.so.preload)"
    space.cluster.kubectl("exec", "-n", space.name, "limited", "-c", "c0", "--", "sh", "-c", script)
    for name in ("limited", "static"):
        space.delete(name)
    until(lambda: not homes(), "the containers' files to go")


def test_two_pods_share_a_mig_instance_and_nothing_stale_is_granted(space):
    large, middle, _ = space.use_cards(A100 | {"mig": ["3g.40gb", "2g.20gb", "1g.10gb"]})

    def asking(name):
        return pod(name, container(memory="8Gi"), annotations={names.MODELS: "2g.20gb"})

    space.run(asking("one"), asking("two"))
    assert space.sees("one") == space.sees("two") == [(middle, 8192, 0)]
    space.create(asking("three"))
    assert "not enough free memory" in space.why_waiting("three")
    assert "NVIDIA A100 MIG 2g.20gb" in space.cluster.kubectl("gpuslice", "nodes").stdout
    assert "has 4Gi free" in space.cluster.kubectl("gpuslice", "why", "three", "-n", space.name).stdout

    fresh, _ = space.use_cards(A100 | {"mig": ["2g.20gb", "4g.40gb"]})
    space.wait("three")
    assert space.sees("three") == [(fresh, 8192, 0)]
    assert fresh not in (large, middle)
    until(lambda: len(space.events(reason="CardUnhealthy")) == 2, "the first two to be told")


def test_replicas_stay_on_different_cards_across_a_rollout(space):
    space.use_cards("8Gi", "8Gi", "8Gi")
    manifest = workspace.workload(
        "Deployment", pod("web", container(memory="1Gi"), annotations={names.REPLICAS: "apart"})
    )
    manifest["spec"] |= {"replicas": 2, "strategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}}}

    def rolled_out(revision):
        pods = [live for live in space.pods().values() if "deletionTimestamp" not in live["metadata"]]
        placed = [live for live in pods if live["spec"].get("nodeName")]
        cards = [workspace.record(live, names.PLACEMENT)["containers"]["main"][0]["uuid"] for live in placed]
        assert len(set(cards)) == len(cards)
        states = [(live["metadata"]["annotations"]["revision"], workspace.phase(live)) for live in pods]
        return states == [(revision, "Running")] * 2

    for revision in "12":
        manifest["spec"]["template"]["metadata"]["annotations"]["revision"] = revision
        space.apply(manifest)
        until(lambda revision=revision: rolled_out(revision), "the rollout")
