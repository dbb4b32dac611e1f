"""Runs gpuslice on the cluster. This module alone knows that its parts are plain processes."""

import base64
import functools
import http.client
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from certs import authority
from deploy.local import image, kubelets, layout, messages, runner
from gpuslice import kube, names

MANIFESTS = layout.CHECKOUT / "deploy" / "manifests"
SERVERS = ("webhook", "extender")
SCHEDULER_FLAGS = ("--secure-port=0", "--pod-max-in-unschedulable-pods-duration=20s")
HTTP_SECONDS = 10
GPU_POD = {
    "metadata": {"generateName": "ready-"},
    "spec": {
        "containers": [{"name": "main", "image": image.NAME, "resources": {"limits": {names.PERCENT: 1}}}]
    },
}


class Parts:
    def __init__(self, processes: runner.Runner, api: kube.Client) -> None:
        self._processes = processes
        self._api = api
        self._health_ports: dict[str, int] = {}

    def install(self) -> None:
        self._api.create("/api/v1/namespaces", {"metadata": {"name": names.NAMESPACE}})
        self._start_webhook()
        self._start_scheduler()

    def start_agent(self, node: kubelets.Node) -> None:
        self._launch(
            node.process("agent"),
            "agent",
            *("--node", node.name),
            *("--kubelet-dir", node.kubelet_dir),
            *("--cards", node.cards_file),
            *("--state-dir", node.files / "agent"),
        )

    def wait_ready(self) -> None:
        for part in SERVERS:
            self.wait_for(part)
        self._processes.wait("the webhook to admit a GPU pod", self._admits_gpu_pods, "webhook", "scheduler")

    def wait_for(self, part: str) -> None:
        self._processes.wait(f"{part} to be ready", functools.partial(self._is_ready, part), part)

    def get(self, part: str, path: str) -> str:
        if part not in self._health_ports:
            raise messages.ClusterError(f"{part!r} has no health port: try {', '.join(self._health_ports)}")
        connection = http.client.HTTPConnection("127.0.0.1", self._health_ports[part], timeout=HTTP_SECONDS)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            body = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            raise messages.ClusterError(f"{part} did not answer GET {path}: {error}") from error
        finally:
            connection.close()
        if response.status != http.client.OK:
            raise messages.ClusterError(f"{part} answered GET {path} with {response.status}: {body.strip()}")
        return body

    def _launch(self, name: str, *arguments: str | Path) -> None:
        self._health_ports[name] = self._processes.port()
        self._processes.launch(
            name,
            [
                Path(sys.executable).with_name("gpuslice"),
                *arguments,
                *("--health-listen", f"127.0.0.1:{self._health_ports[name]}"),
                *("--kubeconfig", self._processes.state.kubeconfig),
            ],
        )

    def _start_webhook(self) -> None:
        state, address = self._processes.state, f"127.0.0.1:{self._processes.port()}"
        issuer = authority.create_authority("gpuslice local cluster")
        leaf = authority.issue(issuer, ["127.0.0.1"])
        state.write("webhook/tls.key", leaf.key)
        tls_dir = state.write("webhook/tls.crt", leaf.certificate).parent
        self._launch("webhook", "webhook", "--listen", address, "--tls-dir", tls_dir)
        for document in filter(None, yaml.safe_load_all((MANIFESTS / "webhook.yaml").read_text())):
            self._api.create(_collection(document), call_by_url(document, address, issuer.certificate))

    def _start_scheduler(self) -> None:
        state, address = self._processes.state, f"127.0.0.1:{self._processes.port()}"
        self._launch("extender", "extender", "--listen", address)
        config = yaml.safe_load((MANIFESTS / "scheduler.yaml").read_text())
        config.setdefault("clientConnection", {})["kubeconfig"] = str(state.kubeconfig)
        config["extenders"][0]["urlPrefix"] = f"http://{address}"
        config["leaderElection"] = {"leaderElect": False}
        config_file = state.write("scheduler.yaml", yaml.safe_dump(config))
        self._processes.launch("scheduler", ["kube-scheduler", f"--config={config_file}", *SCHEDULER_FLAGS])

    def _is_ready(self, part: str) -> bool:
        try:
            self.get(part, "/readyz")
        except messages.ClusterError:
            return False
        return True

    def _admits_gpu_pods(self) -> bool:
        try:
            pod = self._api.create("/api/v1/namespaces/default/pods", GPU_POD, {"dryRun": "All"})
        except kube.ApiError as error:
            return "denied the request" in str(error)  # By a policy's limits, so the webhook did answer.
        return names.INTENT in pod["metadata"].get("annotations", {})


def call_by_url(configuration: dict[str, Any], address: str, certificate: bytes) -> dict[str, Any]:
    """Point a webhook configuration at a process instead of a Service."""
    if "webhooks" not in configuration:
        return configuration
    bundle = base64.b64encode(certificate).decode()
    webhooks = []
    for webhook in configuration["webhooks"]:
        url = f"https://{address}{webhook['clientConfig']['service'].get('path', '')}"
        webhooks.append({**webhook, "clientConfig": {"url": url, "caBundle": bundle}})
    return {**configuration, "webhooks": webhooks}


def _collection(document: dict[str, Any]) -> str:
    plural = re.sub("y$", "ie", document["kind"].lower()) + "s"
    return f"/apis/{document['apiVersion']}/{plural}"
