"""The chart's cert-manager mode. cert-manager does not run here, so the test plays its part."""

import base64
import sys

import pytest

from certs import authority
from deploy.local.components import helm_release
from gpuslice.api import names
from tests.cluster import test_release, workspace
from tests.cluster.workspace import container, pod

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
OBJECTS = f"/apis/cert-manager.io/v1/namespaces/{names.NAMESPACE}"
SECRETS = f"/api/v1/namespaces/{names.NAMESPACE}/secrets"
KINDS = {"issuers": "Issuer", "certificates": "Certificate"}


def encoded(content):
    return base64.b64encode(content).decode()


class Controller:
    """Does what the objects say, and knows none of their names."""

    def __init__(self, api):
        self.api, self.pairs = api, {}

    def issue(self, name):
        spec = self.api.get(f"{OBJECTS}/certificates/{name}")["spec"]
        issuer = self.api.get(f"{OBJECTS}/issuers/{spec['issuerRef']['name']}")["spec"]
        if "selfSigned" in issuer:
            assert spec["isCA"]
            signer = pair = authority.create_authority(spec["commonName"])
        else:
            signer = self.pairs[issuer["ca"]["secretName"]]
            pair = authority.issue(signer, spec["dnsNames"])
        files = {"tls.crt": pair.certificate, "tls.key": pair.key, "ca.crt": signer.certificate}
        data = {file: encoded(content) for file, content in files.items()}
        if spec["secretName"] in self.pairs:
            self.api.patch(f"{SECRETS}/{spec['secretName']}", {"data": data})
        else:
            secret = {"metadata": {"name": spec["secretName"]}, "type": "kubernetes.io/tls", "data": data}
            self.api.create(SECRETS, secret)
        self.pairs[spec["secretName"]] = pair

    def inject(self):
        """Returns the bundles that it wrote."""
        bundles = set()
        for path in names.WEBHOOK_CONFIGURATIONS:
            configuration = self.api.get(path)
            namespace, name = configuration["metadata"]["annotations"][
                "cert-manager.io/inject-ca-from"
            ].split("/")
            assert namespace == names.NAMESPACE
            secret = self.api.get(f"{OBJECTS}/certificates/{name}")["spec"]["secretName"]
            bundle = self.api.get(f"{SECRETS}/{secret}")["data"]["ca.crt"]
            for rule in configuration["webhooks"]:
                rule["clientConfig"]["caBundle"] = bundle
            self.api.patch(path, {"webhooks": configuration["webhooks"]})
            bundles.add(bundle)
        return bundles


@pytest.fixture
def controller(cluster):
    api, playing = cluster.api, Controller(cluster.api)
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for plural, kind in KINDS.items():
        spec = {
            "group": "cert-manager.io",
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        api.create(DEFINITIONS, {"metadata": {"name": f"{plural}.cert-manager.io"}, "spec": spec})
    try:
        cluster.kubectl(
            "wait",
            "--for=condition=Established",
            f"--timeout={workspace.TIMEOUT_SECONDS}s",
            *(f"crd/{kind}.cert-manager.io" for kind in KINDS),
        )
        yield playing
    finally:
        cluster.release.apply("--set=tls.mode=self-signed")
        for plural in KINDS:
            api.delete(f"{DEFINITIONS}/{plural}.cert-manager.io")
        for secret in playing.pairs:
            api.delete(f"{SECRETS}/{secret}")
        cluster.wait_ready()


def test_the_webhook_serves_the_issued_secret_and_a_renewal_keeps_the_ca(space, controller):
    cluster, api = space.cluster, space.api
    cluster.release.apply()  # tls.mode is auto, which now finds cert-manager
    certificates = api.get(f"{OBJECTS}/certificates")["items"]
    root, leaf = sorted(certificates, key=lambda certificate: not certificate["spec"].get("isCA"))
    controller.issue(root["metadata"]["name"])
    controller.issue(leaf["metadata"]["name"])
    trusted = controller.inject()
    cluster.wait_ready()

    def admit(_):
        admitted = api.create(space.path, pod("probe", container(memory="1Gi")), {"dryRun": "All"})
        assert names.INTENT in admitted["metadata"]["annotations"]

    def has_renewed(name):
        # A change of the pod makes the kubelet refresh its volumes now, and not within a minute.
        api.annotate(f"{helm_release.PODS}/{name}", {"test/refresh": str(len(answered))})
        # The webhook reads the files for each new connection, and the API server keeps its own open.
        address = (api.get(f"{helm_release.PODS}/{name}")["status"]["podIP"], 10250)
        connect = f"import ssl; ssl.get_server_certificate({address})"
        assert cluster.processes.succeeds("handshake", [sys.executable, "-c", connect])
        return "serving the renewed certificate" in api.text(f"{helm_release.PODS}/{name}/log")

    replicas = [replica["metadata"]["name"] for replica in cluster.release.pods("webhook")]
    workspace.until(
        lambda: (
            len(api.get(helm_release.PODS, {"labelSelector": "app.kubernetes.io/component=webhook"})["items"])
            == len(replicas)
        ),
        "the self-signed replicas to end",
    )
    with test_release.repeating(admit, 0.02) as answered:
        controller.issue(leaf["metadata"]["name"])
        assert controller.inject() == trusted
        workspace.until(lambda: all(map(has_renewed, replicas)), "every replica to serve the new leaf")
        so_far = len(answered)
        workspace.until(lambda: len(answered) > so_far + 20, "more requests")
