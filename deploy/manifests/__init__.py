"""The chart as plain manifests, for clusters without Helm."""

import os
from pathlib import Path

from deploy.local import cluster, layout
from deploy.local.artifacts import tools
from deploy.local.components import charts
from gpuslice.api import names

DIRECTORY = Path(__file__).parent
TLS_MODES = {"gpuslice.yaml": "self-signed", "gpuslice-cert-manager.yaml": "cert-manager"}
_KUBERNETES = "1.33.0"  # the oldest supported, since a scheduler that is newer than its cluster never starts
_START = f"""\
# Rendered from deploy/chart by `make manifests`. Before you apply it, set gpuslice's image,
# and the tag of kube-scheduler to your cluster's version.
apiVersion: v1
kind: Namespace
metadata:
  name: {names.NAMESPACE}
  # The agent mounts the kubelet's directories.
  labels: {{pod-security.kubernetes.io/enforce: privileged}}
"""


def helm_environment() -> dict[str, str]:
    programs = tools.kubernetes(os.environ.get("KUBERNETES_VERSION") or cluster.DEFAULT_VERSION) / "bin"
    return {**os.environ, "PATH": layout.search_path(programs)}


def render(tls_mode: str) -> str:
    options = (f"--kube-version={_KUBERNETES}", f"--set=tls.mode={tls_mode}")
    text = charts.helm(helm_environment(), "template", charts.RELEASE, charts.CHART, *options)
    # Releases of Helm differ in the blank lines that they keep.
    return _START + "".join(f"{line.rstrip()}\n" for line in text.splitlines() if line.strip())
