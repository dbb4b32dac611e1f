"""Starts the real etcd, API server, controller manager and default scheduler."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from certs import authority
from deploy.local import layout
from deploy.local.sandbox import runner
from gpuslice.api import names
from gpuslice.k8s import kube

API_SERVER_HOSTS = ("127.0.0.1", layout.NODE_ADDRESS, layout.API_SERVICE_ADDRESS, "kubernetes.default.svc")
# There is no kube-proxy. Pods find the API server because it has its Service's address and port itself.
API_SERVICE_PORT = 443
ETCD_QUOTA_BYTES = 8 << 30  # Benchmarks store 100,000 pods.
AUDIT_LOG = "audit.jsonl"  # in the state directory: what the chart's accounts asked for
ACCOUNTS = {
    component: f"system:serviceaccount:{names.NAMESPACE}:gpuslice-{component}"
    for component in ("webhook", "scheduler", "agent")
}


def start(processes: runner.Runner, gates: Sequence[str] = ()) -> kube.Client:
    """Return once the API server is ready."""
    state = processes.state
    signing_key = state.write("service-accounts.key", _new_key())
    issuer = authority.create_authority("local cluster")
    serving = authority.issue(issuer, API_SERVER_HOSTS)
    certificate = state.write("authority.crt", issuer.certificate)
    token, port = secrets.token_hex(16), processes.port(inside=API_SERVICE_PORT)
    state.write(state.kubeconfig.name, _kubeconfig(port, certificate, token))
    inside = API_SERVICE_PORT if processes.isolated else port
    state.write(state.inner_kubeconfig.name, _kubeconfig(inside, certificate, token))
    processes.launch(
        "apiserver",
        [
            "kube-apiserver",
            *gates,
            f"--etcd-servers={_start_etcd(processes)}",
            f"--secure-port={inside}",
            *_address_flags(isolated=processes.isolated),
            f"--tls-cert-file={state.write('apiserver.crt', serving.certificate)}",
            f"--tls-private-key-file={state.write('apiserver.key', serving.key)}",
            f"--token-auth-file={state.write('tokens.csv', f'{token},admin,admin,system:masters')}",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            f"--service-cluster-ip-range={layout.SERVICE_NETWORK}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={signing_key}",
            f"--service-account-signing-key-file={signing_key}",
            "--kubelet-preferred-address-types=InternalIP",
            # Only the node lifecycle controller lifts this plugin's taint, and that is off.
            "--disable-admission-plugins=TaintNodesByCondition",
            "--shutdown-watch-termination-grace-period=1s",
            f"--audit-policy-file={state.write('audit-policy.yaml', _audit_policy())}",
            f"--audit-log-path={state.directory / AUDIT_LOG}",
            "--audit-log-maxsize=100",
            "--audit-log-maxbackup=1",
        ],
    )
    api = kube.connect(state.kubeconfig)
    _wait_for_api_server(processes, api)
    _start_controllers(processes, signing_key, certificate, gates)
    return api


def wait_ready(processes: runner.Runner, api: kube.Client) -> None:
    _wait_for_api_server(processes, api)
    # A pod is refused until the first exists, and cannot start until the second does.
    for needed in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
        path = f"/api/v1/namespaces/default/{needed}"
        processes.wait(path, functools.partial(find, api, path), "controller-manager")


def find(api: kube.Client, path: str) -> dict[str, Any]:
    """The object, or an empty one while it or the API server is not there."""
    try:
        return dict(api.get(path))
    except kube.ApiError:
        return {}


def is_ready(found: Mapping[str, Any]) -> bool:
    """Whether this pod or node has the condition Ready."""
    conditions = found.get("status", {}).get("conditions", ())
    return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)


def _wait_for_api_server(processes: runner.Runner, api: kube.Client) -> None:
    def answers() -> bool:
        try:
            list(api.lines("/readyz", {}, silence_seconds=5))  # Not `get`: the answer is not JSON.
        except kube.ApiError:
            return False
        return True

    processes.wait("the API server to be ready", answers, "etcd", "apiserver")


def _start_etcd(processes: runner.Runner) -> str:
    clients, peers = (f"http://127.0.0.1:{processes.port()}" for _ in range(2))
    processes.launch(
        "etcd",
        [
            "etcd",
            f"--data-dir={processes.state.directory / 'etcd'}",
            "--unsafe-no-fsync",
            f"--quota-backend-bytes={ETCD_QUOTA_BYTES}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            # A lone member still waits for an election before it serves.
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ],
    )
    return clients


def _address_flags(*, isolated: bool) -> list[str]:
    if isolated:
        # With the second flag it calls a webhook at the Service's endpoints, as on managed clusters.
        return [f"--advertise-address={layout.NODE_ADDRESS}", "--enable-aggregator-routing"]
    return ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]


def _start_controllers(
    processes: runner.Runner, signing_key: Path, certificate: Path, gates: Sequence[str]
) -> None:
    common = [
        *gates,
        f"--kubeconfig={processes.state.inner_kubeconfig}",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=1000",
        "--kube-api-burst=2000",
    ]
    processes.launch(
        "controller-manager",
        [
            "kube-controller-manager",
            *common,
            f"--service-account-private-key-file={signing_key}",
            f"--root-ca-file={certificate}",
            # It would evict from the nodes that benchmarks make, which have no kubelet.
            "--controllers=*,-node-lifecycle-controller",
            # By default it makes a directory under /usr.
            f"--flex-volume-plugin-dir={processes.state.directory / 'volume-plugins'}",
        ],
    )
    processes.launch("default-scheduler", ["kube-scheduler", *common])


def _audit_policy() -> str:
    rule = {"level": "Metadata", "users": list(ACCOUNTS.values()), "omitStages": ["RequestReceived"]}
    return yaml.safe_dump({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]})


def _new_key() -> bytes:
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )


def _kubeconfig(port: int, certificate: Path, token: str) -> str:
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
            "current-context": "local",
        }
    )
