"""Runs gpuslice's components as plain processes, when there is no real kubelet or `chart` is off."""

import base64
import functools
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from certs import authority
from deploy.local import messages
from deploy.local.components import charts, kubelets
from deploy.local.sandbox import http_client, runner
from gpuslice.api import names
from gpuslice.k8s import kube

SERVERS = ("webhook", "extender")
HTTP_SECONDS = 10
# Of the chart's objects, those that mean the same without its pods.
_APPLIED = re.compile(r"ConfigMap|DeviceClass|.*WebhookConfiguration|ValidatingAdmissionPolicy(Binding)?")


class Components:
    def __init__(
        self, processes: runner.Runner, api: kube.Client, *, claims: bool = False, gates: Sequence[str] = ()
    ) -> None:
        self._claims, self._gates = claims, gates
        self._processes = processes
        self._api = api
        self._health_ports: dict[str, int] = {}
        state = processes.state
        state.write(state.parts_kubeconfig.name, state.inner_kubeconfig.read_bytes())

    def install(self, environment: Mapping[str, str]) -> None:
        self._api.create("/api/v1/namespaces", {"metadata": {"name": names.NAMESPACE}})
        rendered = charts.render(
            environment,
            self._api.get("/version")["gitVersion"],
            *["--set=claims.enabled=true"] * self._claims,
        )
        address, certificate = self._start_webhook()
        for document in rendered:
            if _APPLIED.fullmatch(document["kind"]):
                self._api.create(_collection(document), call_by_url(document, address, certificate))
        self._start_scheduler(rendered)

    def start_agent(self, node: kubelets.Node) -> None:
        self._launch(
            node.process("agent"),
            "agent",
            *("--node", node.name),
            *("--kubelet-dir", node.kubelet_dir),
            *("--cards", node.cards_file),
            *("--state-dir", node.files / "agent"),
            *("--mps-dir", node.files / "mps"),
            *("--cdi-dir", node.files / "cdi"),  # Not the host's.
        )

    def wait_ready(self) -> None:
        for server in SERVERS:
            self.wait_for(server)

    def wait_for(self, part: str) -> None:
        self._processes.wait(f"{part} to be ready", functools.partial(self.is_ready, part), part)

    def get(self, part: str, path: str) -> str:
        if part not in self._health_ports:
            raise messages.ClusterError(f"{part!r} has no health port: try {', '.join(self._health_ports)}")
        return http_client.get(self._health_ports[part], path, HTTP_SECONDS, server=part, asked=f"GET {path}")

    def _launch(self, name: str, *arguments: str | Path) -> None:
        self._health_ports[name] = self._processes.port()
        self._processes.launch(
            name,
            [
                Path(sys.executable).with_name("gpuslice"),
                *arguments,
                *["--claims"] * self._claims,
                *("--health-listen", f"127.0.0.1:{self._health_ports[name]}"),
                *("--kubeconfig", self._processes.state.parts_kubeconfig),
            ],
        )

    def _start_webhook(self) -> tuple[str, bytes]:
        state, address = self._processes.state, f"127.0.0.1:{self._processes.port()}"
        issuer = authority.create_authority("gpuslice local cluster")
        leaf = authority.issue(issuer, ["127.0.0.1"])
        state.write("webhook/tls.key", leaf.key)
        tls_dir = state.write("webhook/tls.crt", leaf.certificate).parent
        self._launch("webhook", "webhook", "--listen", address, "--tls-dir", tls_dir)
        return address, issuer.certificate

    def _start_scheduler(self, rendered: list[dict[str, Any]]) -> None:
        state, address = self._processes.state, f"127.0.0.1:{self._processes.port()}"
        self._launch("extender", "extender", "--listen", address)
        (text,) = (
            document["data"]["config.yaml"]
            for document in rendered
            if "config.yaml" in document.get("data", ())
        )
        config = yaml.safe_load(text)
        (pod,) = (
            document["spec"]["template"]["spec"]
            for document in rendered
            if (document["kind"], document["metadata"]["name"]) == ("Deployment", "gpuslice-scheduler")
        )
        config.setdefault("clientConnection", {})["kubeconfig"] = str(state.inner_kubeconfig)
        config["extenders"][0]["urlPrefix"] = f"http://{address}"
        config["leaderElection"] = {"leaderElect": False}
        config_file = state.write("scheduler.yaml", yaml.safe_dump(config))
        self._processes.launch(
            "scheduler",
            [*pod["containers"][0]["command"], f"--config={config_file}", "--secure-port=0", *self._gates],
        )

    def is_ready(self, part: str) -> bool:
        try:
            self.get(part, "/readyz")
        except messages.ClusterError:
            return False
        return True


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
    plural = re.sub("s$", "se", re.sub("y$", "ie", document["kind"].lower())) + "s"
    if namespace := document["metadata"].get("namespace"):
        return f"/api/v1/namespaces/{namespace}/{plural}"
    return f"/apis/{document['apiVersion']}/{plural}"
