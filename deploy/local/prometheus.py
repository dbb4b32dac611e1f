"""Runs a real Prometheus in the local cluster, set up from the chart's objects as the Operator would."""

import contextlib
import json
import re
import shutil
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from deploy.local import cluster, messages
from deploy.local.artifacts import tools
from deploy.local.sandbox import http_client

NAME = "prometheus"
_HTTP_SECONDS = 30
_META = "__meta_kubernetes_"
_RENAMED = {"sourceLabels": "source_labels", "targetLabel": "target_label"}


class Server:
    def __init__(self, port: int) -> None:
        self._port = port
        self.url = f"http://127.0.0.1:{port}"

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        found = self.get(f"query?{urllib.parse.urlencode({'query': expression})}")["result"]
        return [(sample["metric"], float(sample["value"][1])) for sample in found]

    def get(self, path: str) -> Any:
        """`path` is under /api/v1."""
        body = http_client.get(self._port, f"/api/v1/{path}", _HTTP_SECONDS, server="Prometheus", asked=path)
        return json.loads(body)["data"]

    def is_ready(self) -> bool:
        try:
            return bool(self.query("vector(1)"))
        except messages.ClusterError:
            return False


@contextlib.contextmanager
def running(local: cluster.Cluster, interval: str = "1s") -> Iterator[Server]:
    """It finds gpuslice only where that runs as the chart's pods."""
    processes, state = local.processes, local.processes.state
    values = f"podMonitor.enabled=true,podMonitor.interval={interval},alerts.enabled=true".split(",")
    rendered = local.render_chart(*(f"--set=monitoring.{value}" for value in values))
    by_kind = {document["kind"]: document for document in rendered}
    groups = [group | {"interval": interval} for group in by_kind["PrometheusRule"]["spec"]["groups"]]
    rules = state.write("prometheus/rules.yaml", yaml.safe_dump({"groups": groups}))
    config = {
        "rule_files": [str(rules)],
        "scrape_configs": [_scrape_config(by_kind["PodMonitor"], str(state.inner_kubeconfig))],
    }
    port = processes.port()
    command = [
        str(tools.prometheus()),
        f"--config.file={state.write('prometheus/config.yaml', yaml.safe_dump(config))}",
        f"--storage.tsdb.path={rules.parent / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    processes.launch(NAME, command)
    try:
        server = Server(port)
        processes.wait("Prometheus to be ready", server.is_ready, NAME)
        yield server
    finally:
        processes.kill(NAME)
        shutil.rmtree(rules.parent)


def _scrape_config(monitor: Mapping[str, Any], kubeconfig: str) -> dict[str, Any]:
    def keep(label: str, value: str) -> dict[str, Any]:
        return {"action": "keep", "source_labels": [_META + re.sub(r"\W", "_", label)], "regex": value}

    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    selector = monitor["spec"]["selector"]["matchLabels"]
    copied = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
    namespaces = {"names": [monitor["metadata"]["namespace"]]}
    return {
        "job_name": f"podMonitor/{monitor['metadata']['namespace']}/{monitor['metadata']['name']}/0",
        "honor_labels": endpoint["honorLabels"],
        "metrics_path": endpoint["path"],
        "scrape_interval": endpoint["interval"],
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": kubeconfig, "namespaces": namespaces}],
        "relabel_configs": [
            {"action": "drop", "source_labels": [f"{_META}pod_phase"], "regex": "Failed|Succeeded"},
            *(keep(f"pod_label_{key}", value) for key, value in selector.items()),
            keep("pod_container_port_name", endpoint["port"]),
            *({"source_labels": [_META + source], "target_label": label} for label, source in copied.items()),
            *({_RENAMED.get(key, key): rule[key] for key in rule} for rule in endpoint["relabelings"]),
        ],
    }
