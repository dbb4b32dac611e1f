"""The local cluster as tests, the demo and benchmarks use it: `with cluster.running() as c`."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from deploy.local import layout, messages, preflight
from deploy.local.artifacts import images, tools
from deploy.local.components import as_processes, charts, containerd, control_plane, helm_release, nodes
from deploy.local.gpu_node import card_files, kinds, provision
from deploy.local.sandbox import runner, teardown
from gpuslice.api import names, records
from gpuslice.k8s import kube

DEFAULT_VERSION = "1.34"
CLAIMS_GATE = "--feature-gates=DRAConsumableCapacity=true"
STANDIN_ENVIRONMENT = "standin.gpuslice.io/env"
_ADMITTED = "Starting kubelet main sync loop"
_AGENT_POD_SECONDS = 2  # the least that the agent's pod takes to start


def _cards_from_environment() -> card_files.Cards:
    return card_files.load(Path(path)) if (path := os.environ.get("CARDS")) else card_files.DEFAULT


def _kept_logs_from_environment() -> Path | None:
    return Path(path) if (path := os.environ.get("KEEP_LOGS")) else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What is left out comes from KUBERNETES_VERSION, CARDS, KUBELET, NODE, CLAIMS and KEEP_LOGS."""

    version: str = dataclasses.field(
        default_factory=lambda: os.environ.get("KUBERNETES_VERSION") or DEFAULT_VERSION
    )
    cards: card_files.Cards = dataclasses.field(default_factory=_cards_from_environment)
    kubelet: str = dataclasses.field(default_factory=lambda: os.environ.get("KUBELET") or "auto")
    node_kind: str = dataclasses.field(default_factory=lambda: os.environ.get("NODE", ""))
    keep_logs: Path | None = dataclasses.field(default_factory=_kept_logs_from_environment)
    claims: bool = dataclasses.field(default_factory=lambda: os.environ.get("CLAIMS") == "true")
    claims_gate: bool = True  # With `claims`, DRAConsumableCapacity is on too, unless this is off.
    bare: bool = False  # Kubernetes alone, without gpuslice.
    chart: bool = True  # Without it the components are always plain processes, which restart sooner.
    node: bool = True  # Without a node there is no kubelet, and so no need for root or namespaces.


class Cluster:
    """A `part` names a component: webhook, extender, scheduler, agent, kubelet or another in `processes`."""

    def __init__(
        self, options: Options, processes: runner.Runner, prefix: Path, runtime: tools.Runtime | None
    ) -> None:
        self.processes = processes
        self.real_kubelet = runtime is not None
        self.kubeconfig = processes.state.kubeconfig
        self._programs = prefix / "bin"
        self.provisioner = provision.Provisioner(processes, options.node_kind) if runtime else None
        kind = self.provisioner.kind if self.provisioner else None
        if runtime:
            containerd.start(processes, prefix, kind, self.provisioner.runtime if self.provisioner else None)
        gates = [CLAIMS_GATE] if options.claims and options.claims_gate else []
        self.api = control_plane.start(processes, gates)
        if kind and kind.has_operator:
            runtime_class = {"metadata": {"name": kinds.HANDLER}, "handler": kinds.HANDLER}
            self.api.create("/apis/node.k8s.io/v1/runtimeclasses", runtime_class)
        self._components = (
            None
            if options.bare
            else as_processes.Components(processes, self.api, claims=options.claims, gates=gates)
        )
        self._nodes = nodes.Nodes(processes, self.api, self._components, gates)
        self.release: helm_release.Release | None = None  # set where gpuslice runs as the chart's pods
        as_pods = options.chart and runtime is not None
        if self._components and not as_pods:
            self._components.install(self.shell_environment())
        node = (
            self._nodes.add(
                layout.NODE, options.cards, runtime, own_agent=not as_pods, provisioner=self.provisioner
            )
            if options.node
            else None
        )
        if self._components and as_pods and node:
            self.release = helm_release.Release(processes, self.api, self.shell_environment(), self._programs)
            self.release.install(node, kind, claims=options.claims)

    def wait_ready(self) -> None:
        """Wait until a GPU pod would run."""
        control_plane.wait_ready(self.processes, self.api)
        if self.release:
            self.release.wait_ready()
        elif self._components:
            self._components.wait_ready()
        self._nodes.wait_ready()
        if self._components:
            self.processes.wait("the webhook to admit a GPU pod", self._admits_gpu_pods)

    def shell_environment(self) -> dict[str, str]:
        """The caller's variables, changed so that kubectl, helm and gpuslice reach this cluster."""
        unproxied = ",".join(
            filter(None, ["127.0.0.1", os.environ.get("NO_PROXY") or os.environ.get("no_proxy")])
        )
        return {
            **os.environ,
            "PATH": layout.search_path(self._programs),
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.processes.state.directory / "kubectl"),
            "NO_PROXY": unproxied,
            "no_proxy": unproxied,
        }

    def kubectl(
        self, *args: str | Path, input: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            ["kubectl", *args],
            input=input or "",
            env=self.shell_environment(),
            capture_output=True,
            text=True,
        )
        if check and result.returncode != 0:
            raise messages.ClusterError(f"kubectl {' '.join(map(str, args))}: {result.stderr.strip()}")
        return result

    def render_chart(self, *options: str) -> list[dict[str, Any]]:
        """The chart's objects for this cluster's Kubernetes version. The options go to `helm template`."""
        return charts.render(self.shell_environment(), self.api.get("/version")["gitVersion"], *options)

    def environment(self, namespace: str, pod: str, container: str) -> dict[str, str]:
        """The variables that a container sees. One that has finished must have printed `env`."""
        found = self.api.get(f"/api/v1/namespaces/{namespace}/pods/{pod}")
        place = f"container {container} of pod {namespace}/{pod}"
        if recorded := found["metadata"].get("annotations", {}).get(STANDIN_ENVIRONMENT):
            if container not in (containers := json.loads(recorded)):
                raise messages.ClusterError(f"the stand-in kubelet has not started {place}")
            return dict(containers[container])
        if not self.real_kubelet:
            raise messages.ClusterError(f"the stand-in kubelet has not started {place}: wait until it runs")
        target = (f"--namespace={namespace}", pod, f"--container={container}")
        inside = self.kubectl("exec", *target, "--", "env", check=False)
        if inside.returncode == 0:
            return parse_variables(inside.stdout)
        if printed := parse_variables(self.kubectl("logs", *target, check=False).stdout):
            return printed
        raise messages.ClusterError(
            f"{place} is not running, and its log has no output of `env`: {inside.stderr.strip()}"
        )

    def card_nodes(self, namespace: str, pod: str, container: str) -> set[str]:
        """The /dev/nvidiaN that a container can open. One that has finished must have printed them."""
        target = (f"--namespace={namespace}", pod, f"--container={container}")
        script = "for node in /dev/nvidia*; do (: <$node) && echo $node; done; true"
        inside = self.kubectl("exec", *target, "--", "sh", "-c", script, check=False)
        printed = inside if inside.returncode == 0 else self.kubectl("logs", *target)
        return set(re.findall(r"/dev/nvidia\d+", printed.stdout))

    def kill(self, part: str) -> None:
        """SIGKILL all of the component's processes, and keep it down until `start`."""
        self._manager_of(part).kill(part)

    def stop(self, part: str) -> None:
        self._manager_of(part).stop(part)

    def start(self, part: str) -> None:
        """Start the component again unless it runs. Follow with `wait_ready`."""
        if not self.processes.is_running(part):
            self._manager_of(part).start(part)

    def reboot(self, while_down: Callable[[], object] = lambda: None) -> None:
        """Ends all that runs on the real node, and starts it again. Follow with `wait_ready`.

        An agent that is a plain process starts only after the kubelet has admitted its pods, as a pod would.
        """
        plain = self._components is not None and not self.release
        for part in ("kubelet", *["agent"] * plain):
            self.processes.kill(part)
        tasks = shlex.join([*teardown.CTR, "tasks"])
        self.processes.succeeds(
            "reboot", ["sh", "-c", f"{tasks} list -q | xargs -r -P8 -n1 {tasks} kill -a -s KILL"]
        )
        self.processes.wait(
            "the containers to end",
            lambda: self.processes.succeeds("tasks", ["sh", "-c", f"! {tasks} list | grep RUNNING"]),
        )
        while_down()
        before = self.processes.log("kubelet").count(_ADMITTED)
        self.processes.start("kubelet")
        self.processes.wait(
            "the kubelet", lambda: self.processes.log("kubelet").count(_ADMITTED) > before, "kubelet"
        )
        if plain:
            time.sleep(_AGENT_POD_SECONDS)
            self.processes.start("agent")

    def log(self, part: str) -> str:
        return self._manager_of(part).log(part)

    def get(self, part: str, path: str) -> str:
        """GET this path on the component's health port. Any answer but 200 is a ClusterError."""
        if not self._components:
            raise messages.ClusterError(f"a bare cluster has no {part}: start it without bare=True")
        return (self.release if self.release and part in helm_release.COMPONENTS else self._components).get(
            part, path
        )

    def is_ready(self, part: str) -> bool:
        try:
            return bool(self.get(part, "/readyz"))
        except messages.ClusterError:
            return False

    def inventory(self, node: str = layout.NODE) -> records.Inventory:
        if (inventory := self._nodes.inventory(node)) is None:
            raise messages.ClusterError(f"node {node} has no inventory: is its agent running?")
        return inventory

    def set_cards(self, cards: card_files.Cards, node: str = layout.NODE) -> None:
        """Give a node other cards, as [{"model": ..., "memory": ...}], and wait for its inventory."""
        self._nodes.set_cards(node, cards)

    def add_node(self, name: str, cards: card_files.Cards) -> None:
        """Add a stand-in node and wait until it is ready. It runs as agent-NAME and kubelet-NAME."""
        self._nodes.add(name, cards)
        self._nodes.wait_ready(name)

    def remove_node(self, name: str) -> None:
        """Remove a node that `add_node` added, with its pods."""
        if name == layout.NODE:
            raise messages.ClusterError(f"{name} stays: only a node from add_node can be removed")
        self._nodes.remove(name)

    def _manager_of(self, part: str) -> helm_release.Release | runner.Runner:
        return self.release if self.release and part in helm_release.COMPONENTS else self.processes

    def _admits_gpu_pods(self) -> bool:
        container = {"name": "main", "image": images.NAME, "resources": {"limits": {names.PERCENT: 1}}}
        body = {"metadata": {"generateName": "ready-"}, "spec": {"containers": [container]}}
        try:
            pod = self.api.create("/api/v1/namespaces/default/pods", body, {"dryRun": "All"})
        except kube.ApiError as error:
            return "denied the request" in str(error)  # By a policy's limits, so the webhook did answer.
        return names.INTENT in pod["metadata"].get("annotations", {})


@contextlib.contextmanager
def running(options: Options | None = None) -> Iterator[Cluster]:
    """A ready cluster. It stops and leaves nothing behind, however the block or this process ends."""
    options = options or Options()
    preflight.check_host()
    real = options.node and preflight.use_real_kubelet(options.kubelet)
    if options.node and options.node_kind:
        _check_node_kind(options, real=real)
    prefix = tools.kubernetes(options.version)
    runtime = tools.runtime() if real else None
    path = layout.search_path(prefix / "bin", *([runtime.containerd_dir] if runtime else []))
    with contextlib.closing(
        runner.Runner(path=path, isolated=real, keep_logs=options.keep_logs)
    ) as processes:
        if options.keep_logs:
            messages.say(f"its logs will be kept in {options.keep_logs / processes.state.directory.name}")
        started = Cluster(options, processes, prefix, runtime)
        started.wait_ready()
        yield started


def _check_node_kind(options: Options, *, real: bool) -> None:
    kinds.named(options.node_kind)
    if not real:
        raise messages.Unavailable(f"NODE={options.node_kind} needs the real kubelet: leave NODE out")
    if not (options.chart or options.bare):
        raise messages.ClusterError(
            f"NODE={options.node_kind} needs the chart: leave out NODE or chart=False"
        )


def parse_variables(text: str) -> dict[str, str]:
    return dict(re.findall(r"^([A-Za-z_][\w.-]*)=(.*)$", text, re.MULTILINE))
