"""Several replicas keep one self-signed CA through twelve years, against an API that checks versions."""

import base64
import datetime
import random

from cryptography import x509
from cryptography.x509 import verification

from certs import controller
from gpuslice.api import names
from gpuslice.k8s import kube
from tests import fake_api

SECRET = f"/api/v1/namespaces/ns/secrets/{names.SELF_SIGNED_SECRET}"
HOST = x509.DNSName("gpuslice-webhook.ns.svc")


def installed():
    api = fake_api.Server()
    fresh = {path: {"webhooks": [{"clientConfig": {}}]} for path in names.WEBHOOK_CONFIGURATIONS}
    for path, fields in (fresh | {SECRET: {}}).items():
        collection, _, name = path.rpartition("/")
        api.put(collection, {"metadata": {"name": name}, **fields})
    return api


def trusted(api):
    rules = (api.get(path)["webhooks"][0]["clientConfig"] for path in names.WEBHOOK_CONFIGURATIONS)
    return [x509.load_pem_x509_certificates(base64.b64decode(rule["caBundle"])) for rule in rules]


def test_every_replica_is_trusted_at_every_moment_through_renewals_of_leaf_and_ca(tmp_path):
    rng, api = random.Random(1), installed()
    directories = [tmp_path / name for name in "abc"]
    replicas = [
        controller.Controller(api.client, "ns", directory)
        for directory in directories
        if directory.mkdir() is None
    ]
    now = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)
    idle, leaves, issuers = list(replicas), set(), set()

    def check():
        for path in (directory / "tls.crt" for directory in directories):
            if path.exists():
                leaf = x509.load_pem_x509_certificate(path.read_bytes())
                leaves.add(leaf), issuers.add(leaf.issuer)
                for bundle in trusted(api):
                    policy = verification.PolicyBuilder().store(verification.Store(bundle)).time(now)
                    policy.build_server_verifier(HOST).verify(leaf, [])

    def step(replica):
        idle.remove(replica)
        try:
            replica.step(now)
        except kube.ApiError as error:
            assert error.status == 409  # noqa: PT017
        idle.append(replica)
        check()

    api.before = lambda _: idle and rng.random() < 0.15 and step(rng.choice(idle))
    for _ in range(48):
        for _ in range(4):
            for replica in rng.sample(replicas, 3):
                step(replica)
            now += datetime.timedelta(seconds=controller.POLL_SECONDS)
        now += datetime.timedelta(days=90)
    assert len(issuers) == 2
    assert len(leaves) >= 16
    assert [len(bundle) for bundle in trusted(api)] == [1, 1]
    assert all(request.body["metadata"]["resourceVersion"] for request in api.sent("patch"))
