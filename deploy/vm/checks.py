"""What must hold on the guest. Each check says what it saw, or raises a ClusterError."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from deploy.local import cluster, demo, messages
from deploy.local.artifacts import images
from deploy.local.components import control_plane
from deploy.local.gpu_node import devices
from deploy.vm import guest, node
from gpuslice.api import names

_SCOPE = re.compile(r"0::/kubepods\.slice(/kubepods-[\w-]+\.slice)+/cri-containerd-[0-9a-f]{64}\.scope")
_POD = "subject"  # Its container `owner` asks for a card, and `borrower` for none.
_CONTROL = "/dev/nvidiactl"
_TIMEOUT = f"--timeout={node.SLOWDOWN}m"


def expect(claim: str, seen: object, wanted: object) -> None:
    if seen != wanted:
        raise messages.ClusterError(f"it does not hold that {claim}: found {seen!r}, and not {wanted!r}")
    print(f"ok: {claim}", flush=True)


def is_container_scope(membership: str) -> bool:
    """Whether this /proc/PID/cgroup is that of a container on cgroup v2, under the systemd driver."""
    return bool(_SCOPE.fullmatch(membership))


class Checks:
    def __init__(self, local: cluster.Cluster, shell: guest.Shell) -> None:
        self._local = local
        self._shell = shell

    def run(self) -> None:
        self.check_node()
        self.check_demo()
        own = self.check_own_card()
        self.check_attaching(own)

    def check_node(self) -> None:
        run = self._shell.run
        versions = run(
            "for program in systemctl containerd runc kubelet; do $program --version | head -n 1; done"
        )
        print(f"\nLinux {run('uname -r')}\n{versions}\n")
        expect("systemd is PID 1", run("cat /proc/1/comm"), "systemd")
        expect("the node has cgroup v2", run("stat --file-system --format=%T /sys/fs/cgroup"), "cgroup2fs")
        group = run(f"systemctl show --value --property=ControlGroup {self._agent_scope()}")
        expect(
            "the agent is in a systemd scope, below its pod's slice", is_container_scope(f"0::{group}"), True
        )

    def check_demo(self) -> None:
        demo.run(self._local)
        self._local.processes.wait("pod greedy to go", lambda: not self._pod("greedy"))
        expect("pod greedy is gone, and pod modest runs", self._pod("modest")["status"]["phase"], "Running")
        self._local.kubectl("delete", "deployments,pods", "--all", "--grace-period=1")

    def check_own_card(self) -> set[str]:
        """Returns what `owner` can open."""
        limits = {"cpu": "1", "memory": "64Mi", names.MEMORY: "1Gi"}
        containers = [
            {"name": "borrower", "image": images.NAME},
            {
                "name": "owner",
                "image": images.NAME,
                "resources": {"limits": limits, "requests": {"cpu": "10m"}},
            },
        ]
        metadata = {"name": _POD, "annotations": {names.ATTACHABLE: "true"}}
        self._local.api.create(_pods(), {"metadata": metadata, "spec": {"containers": containers}})
        self._local.processes.wait(
            f"pod {_POD} to run", lambda: self._pod(_POD)["status"]["phase"] == "Running"
        )
        uuid = self._local.environment(demo.NAMESPACE, _POD, "owner")[names.CARDS_VARIABLE]
        (minor,) = (card.minor for card in self._local.inventory().cards if card.uuid == uuid)
        own = _both_ways(f"/dev/nvidia{minor}")
        expect("a container opens its own card and no other", self._opens("owner"), own)
        with self._agent_frozen():
            self._shell.run("systemctl daemon-reload")
            expect("it still does after systemctl daemon-reload", self._opens("owner"), own)
        return own

    def check_attaching(self, own: set[str]) -> None:
        driver_only = {_CONTROL}
        expect("an attachable container opens no card", self._opens("borrower"), driver_only)
        lent = self._attach("borrower", "--memory=1Gi")
        expect("after attach it opens that card and no other", self._opens("borrower"), lent)

        with self._agent_frozen():
            self._shell.run("systemctl daemon-reload")
            expect(
                "a reload takes that away while the agent is stopped", self._opens("borrower"), driver_only
            )
        self._regains("the agent gives it back", "borrower", lent)

        self._inside("borrower", f"sleep 9999 <{max(lent - driver_only)} >/dev/null 2>&1 &")
        refusal = self._local.kubectl("gpuslice", "detach", _POD, _TIMEOUT, check=False).stderr
        expect("detach names a process that has it open", re.findall(r"in use by (\w+)", refusal), ["sleep"])
        self._local.kubectl("gpuslice", "detach", _POD, _TIMEOUT, "--force")
        expect("after detach --force it opens no card", self._opens("borrower"), driver_only)

        both = own | self._attach("owner", "--cards=1")
        expect("a container with a card of its own gets a second", self._opens("owner"), both)
        self._resize()
        self._regains("it has both after the kubelet resized it", "owner", both)
        self._local.kubectl("gpuslice", "detach", _POD, _TIMEOUT)
        expect("after detach it has only its own", self._opens("owner"), own)

        self._shell.run("systemctl daemon-reload")
        after = (self._opens("borrower"), self._opens("owner"))
        expect("another reload changes nothing for either", after, (driver_only, own))
        statuses = self._pod(_POD)["status"]["containerStatuses"]
        expect("neither container restarted", [status["restartCount"] for status in statuses], [0, 0])

    def _attach(self, container: str, share: str) -> set[str]:
        said = self._local.kubectl("gpuslice", "attach", _POD, "-c", container, share, _TIMEOUT).stdout
        (path,) = re.findall(r"/dev/nvidia\d+", said)
        return _both_ways(path)

    def _regains(self, claim: str, container: str, wanted: set[str]) -> None:
        self._local.processes.wait(f"{container} to open {wanted}", lambda: self._opens(container) >= wanted)
        expect(claim, self._opens(container), wanted)

    def _resize(self) -> None:
        """That is a `runc update`, which may write the device rules anew."""
        resized = {"name": "owner", "resources": {"limits": {"cpu": "2"}}}
        patch = json.dumps({"spec": {"containers": [resized]}})
        self._local.kubectl("patch", "pod", _POD, "--subresource=resize", "--patch", patch)
        quota = f"systemctl show --value --property=CPUQuotaPerSecUSec {_scope(self._pod(_POD), 'owner')}"
        self._local.processes.wait("the new CPU limit", lambda: self._shell.run(quota) == "2s")

    def _inside(self, container: str, script: str) -> str:
        return self._local.kubectl("exec", _POD, "-c", container, "--", "sh", "-ec", script).stdout

    def _opens(self, container: str) -> set[str]:
        """Also through nodes that it makes in /dev/made, which only its cgroup can stop."""
        cards = [devices.card(card["minor"]) for card in node.CARDS]
        make = "; ".join(
            f"mknod /dev/made/{card} c {devices.MAJOR} {devices.CONSOLES[card]}" for card in cards
        )
        script = f"""
            [ -d /dev/made ] || {{ mkdir /dev/made; {make}; }}
            for path in {_CONTROL} /dev/nvidia[0-9]* /dev/made/*; do if true <$path; then echo $path; fi; done
        """
        return set(self._inside(container, script).split())

    @contextlib.contextmanager
    def _agent_frozen(self) -> Iterator[None]:
        scope = self._agent_scope()
        self._shell.run(f"systemctl kill --signal=STOP {scope}")
        yield
        self._shell.run(f"systemctl kill --signal=CONT {scope}")

    def _agent_scope(self) -> str:
        query = {"labelSelector": "app.kubernetes.io/component=agent"}
        (pod,) = self._local.api.get(_pods(names.NAMESPACE), query)["items"]
        return _scope(pod, "agent")

    def _pod(self, name: str) -> dict[str, Any]:
        return control_plane.find(self._local.api, f"{_pods()}/{name}")


def _pods(namespace: str = demo.NAMESPACE) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


def _both_ways(path: str) -> set[str]:
    return {_CONTROL, path, path.replace("/dev/", "/dev/made/")}


def _scope(pod: dict[str, Any], container: str) -> str:
    (found,) = (
        status["containerID"] for status in pod["status"]["containerStatuses"] if status["name"] == container
    )
    return f"cri-containerd-{found.removeprefix('containerd://')}.scope"
