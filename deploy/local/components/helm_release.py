"""Runs gpuslice as users do: `helm install`, with its components as pods on the real kubelet."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from deploy.local import messages
from deploy.local.artifacts import component_images
from deploy.local.components import charts, containerd, control_plane, kubelets
from deploy.local.gpu_node import kinds
from deploy.local.sandbox import runner, teardown
from gpuslice.api import names
from gpuslice.k8s import kube

PODS = f"/api/v1/namespaces/{names.NAMESPACE}/pods"
_APPS = f"/apis/apps/v1/namespaces/{names.NAMESPACE}"
_LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{names.NAMESPACE}/leases/gpuslice-scheduler"
# For each container, the `app.kubernetes.io/component` label of the pods that have it.
COMPONENTS = {"webhook": "webhook", "scheduler": "scheduler", "extender": "scheduler", "agent": "agent"}
_STATUS_PORTS = {"webhook": 8080, "extender": 8081, "agent": 8082}
_STOPPED_LABEL = "local.gpuslice.io/stopped"  # No node has it, so a DaemonSet that selects it has no pod.
_TAG = "local"
_MOST_RESTARTS = 2
_ROLLOUT_POLL_SECONDS = 0.25  # Listing the pods more often takes the CPU that they need to start.


class Release:
    def __init__(
        self, processes: runner.Runner, api: kube.Client, environment: Mapping[str, str], programs: Path
    ) -> None:
        self._processes = processes
        self._api = api
        self._environment = environment
        self._replicas: dict[str, int] = {}
        self._values = processes.state.directory / "values.yaml"
        self._platform: list[str] = []
        version = api.get("/version")["gitVersion"].partition("+")[0].partition("-")[0]
        containerd.load_image(processes, functools.partial(component_images.write_gpuslice, tag=_TAG))
        scheduler = programs / "kube-scheduler"
        containerd.load_image(
            processes, lambda target: component_images.write_scheduler(target, scheduler, version)
        )

    def install(self, node: kubelets.Node, kind: kinds.Kind | None = None, *, claims: bool = False) -> None:
        self.cards_file = node.cards_file
        # The only node that runs containers.
        here: dict[str, object] = {"nodeSelector": {"kubernetes.io/hostname": node.name}}
        if kind:
            here["tolerations"] = [kinds.TAINT]
            self._platform = [f"--values={charts.CHART / 'platforms' / kind.values}"] if kind.values else []
        values = {
            "image": {"repository": component_images.GPUSLICE, "tag": _TAG},
            "attach": {"enabled": True},
            **({"claims": {"enabled": True}} if claims else {}),
            "webhook": here,
            "scheduler": {**here, "image": {"repository": component_images.SCHEDULER}},
            # On a platform's node, the chart has to find it by the platform's labels.
            "agent": {**({} if kind else here), "simulatedCardsDir": str(node.files)},
        }
        self._processes.state.write(self._values.name, yaml.safe_dump(values))
        self.apply()

    def apply(self, *options: str) -> None:
        """Installs, or upgrades to the local values with these options. It does not wait."""
        installed = control_plane.find(self._api, f"{_APPS}/daemonsets/gpuslice-agent")
        arguments = (
            charts.RELEASE,
            str(charts.CHART),
            *self._platform,
            f"--values={self._values}",
            "--create-namespace",
            *options,
        )
        charts.helm(self._environment, "upgrade" if installed else "install", *arguments)

    def install_from(self, checkout: Path, tag: str) -> None:
        """Installs another commit's chart and image. `apply` then upgrades to this checkout's."""
        image = functools.partial(component_images.write_gpuslice, tag=tag, checkout=checkout)
        containerd.load_image(self._processes, image)
        values = (*self._platform, f"--values={self._values}", f"--set=image.tag={tag}")
        charts.helm(self._environment, "install", charts.RELEASE, str(checkout / "deploy/chart"), *values)

    def uninstall(self) -> None:
        charts.helm(self._environment, "uninstall", charts.RELEASE)
        self._processes.wait("gpuslice's pods to end", lambda: not self._api.get(PODS)["items"], "kubelet")

    def wait_ready(self) -> None:
        try:
            for component in set(COMPONENTS.values()):
                rolled_out = runner.slowed(
                    functools.partial(self._is_rolled_out, component), _ROLLOUT_POLL_SECONDS
                )
                self._processes.wait(f"gpuslice-{component} to be ready", rolled_out, "kubelet", "containerd")
            self._processes.wait("a scheduler to lead", self.leader, "kubelet")
        except messages.ClusterError as error:
            logs = (f"--- {name} ---\n{self.log(name)[-1500:]}" for name in COMPONENTS)
            raise messages.ClusterError("\n".join([str(error), *logs])) from error

    def pods(self, part: str) -> list[dict[str, Any]]:
        query = {"labelSelector": f"app.kubernetes.io/component={COMPONENTS[part]}"}
        return [
            pod for pod in self._api.get(PODS, query)["items"] if "deletionTimestamp" not in pod["metadata"]
        ]

    def leader(self) -> dict[str, Any] | None:
        holder = control_plane.find(self._api, _LEASE).get("spec", {}).get("holderIdentity") or ""
        return next(
            (pod for pod in self.pods("scheduler") if holder.startswith(f"{pod['metadata']['name']}_")),
            None,
        )

    def signal(self, pod: Mapping[str, Any], name: str, *containers: str) -> None:
        """Sends a signal such as SIGKILL to all processes of these containers, or of all of the pod's."""
        for status in _statuses(pod):
            if "running" in status["state"] and (not containers or status["name"] in containers):
                task = status["containerID"].rpartition("/")[2]
                self._processes.succeeds(
                    "signal", [*teardown.CTR, "tasks", "kill", "--all", f"--signal={name}", task]
                )

    def kill(self, part: str) -> None:
        """The scheduler and the extender share their pods, so they go down together."""
        for pod in self.pods(part):
            self.signal(pod, "SIGKILL")
        self.stop(part, grace_seconds=0)

    def stop(self, part: str, *, grace_seconds: int | None = None) -> None:
        component = COMPONENTS[part]
        self._set_running(component, on=False)
        query = {"labelSelector": f"app.kubernetes.io/component={component}"}
        grace = {} if grace_seconds is None else {"gracePeriodSeconds": str(grace_seconds)}
        self._processes.wait(f"{part} to end", lambda: not self._api.delete(PODS, query | grace)["items"])

    def start(self, part: str) -> None:
        self._set_running(COMPONENTS[part], on=True)

    def log(self, part: str) -> str:
        """Return the logs of the containers that run now."""
        return "".join(
            self._text(f"{PODS}/{pod['metadata']['name']}/log", {"container": part}, "")
            for pod in self.pods(part)
        )

    def get(self, part: str, path: str) -> str:
        pod = self.leader() if part == "extender" else next(iter(self.pods(part)), None)
        if not pod:
            raise messages.ClusterError(f"no pod of {part} runs")
        return self._text(f"{PODS}/{pod['metadata']['name']}:{_STATUS_PORTS[part]}/proxy{path}", {})

    def _text(self, path: str, query: kube.Query, otherwise: str | None = None) -> str:
        try:
            return self._api.text(path, query)
        except kube.ApiError as error:
            if otherwise is None:
                raise messages.ClusterError(f"GET {path}: {error}") from error
            return otherwise

    def _set_running(self, component: str, *, on: bool) -> None:
        path = _workload(component)
        if component == "agent":
            selector = {_STOPPED_LABEL: None if on else "true"}
            self._api.patch(path, {"spec": {"template": {"spec": {"nodeSelector": selector}}}})
            return
        replicas = self._replicas.setdefault(component, self._api.get(path)["spec"]["replicas"])
        self._api.patch(path, {"spec": {"replicas": replicas if on else 0}})

    def _is_rolled_out(self, component: str) -> bool:
        workload = control_plane.find(self._api, _workload(component))
        status = workload.get("status", {})
        if not workload or status.get("observedGeneration") != workload["metadata"]["generation"]:
            return False
        wanted = workload["spec"].get("replicas", 1)
        pods = self.pods(component)
        for pod in pods:
            if any(status["restartCount"] > _MOST_RESTARTS for status in _statuses(pod)):
                raise messages.ClusterError(f"pod {pod['metadata']['name']} keeps failing")
        updated = status.get("updatedReplicas", status.get("updatedNumberScheduled"))
        return len(pods) == wanted == updated and all(map(control_plane.is_ready, pods))


def _statuses(pod: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _workload(component: str) -> str:
    return f"{_APPS}/{'daemonsets' if component == 'agent' else 'deployments'}/gpuslice-{component}"
