"""A renewed certificate is served with no restart and no failed request."""

import concurrent.futures
import contextlib
import http.client
import json
import ssl
import threading

import pytest

from certs import authority, rotation
from tests.certs import mounts
from tests.webhook import helpers, servers

AUTHORITY = authority.create_authority("test authority")
REVIEW = helpers.review(helpers.pod(helpers.container(core=5)))


def fresh() -> authority.Pair:
    return authority.issue(AUTHORITY, ["webhook.example.svc", "127.0.0.1"])


def der(pair: authority.Pair) -> bytes:
    return ssl.PEM_cert_to_DER_cert(pair.certificate.decode())


DAMAGE = {
    "another key": lambda pair: pair._replace(key=fresh().key),
    "half a certificate": lambda pair: pair._replace(certificate=pair.certificate[:200]),
    "half a key": lambda pair: pair._replace(key=pair.key[:100]),
    "empty files": lambda pair: authority.Pair(b"", b""),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_pair_is_reported_once_and_the_last_good_one_kept(tmp_path, caplog, damage):
    mounts.write(tmp_path, fresh())
    certificates = rotation.Rotation(tmp_path)
    good = certificates.context()
    mounts.write(tmp_path, damage(fresh()))
    assert certificates.context() is good
    assert certificates.context() is good
    assert caplog.text.count("keeping the last good certificate") == 1
    mounts.write(tmp_path, fresh())
    assert certificates.context() is not good


def test_missing_files_keep_the_last_good_pair(tmp_path):
    mounts.write(tmp_path, fresh())
    certificates = rotation.Rotation(tmp_path)
    good = certificates.context()
    (tmp_path / "..data").unlink()
    assert certificates.context() is good


def test_there_must_be_a_good_pair_to_start_with(tmp_path):
    with pytest.raises(rotation.CertificateError, match=r"cannot read .*tls\.crt"):
        rotation.Rotation(tmp_path)
    mounts.write(tmp_path, DAMAGE["another key"](fresh()))
    with pytest.raises(rotation.CertificateError, match="not a matching pair"):
        rotation.Rotation(tmp_path)


def test_a_certificate_needs_a_host():
    with pytest.raises(ValueError, match="at least one"):
        authority.issue(AUTHORITY, [])


@pytest.fixture
def connect(tmp_path):
    """Opens verified connections to a real webhook that serves from `tmp_path/tls`."""
    mounts.write(tmp_path / "tls", fresh())
    port, health_port = servers.free_ports(2)
    trust = ssl.create_default_context(cadata=AUTHORITY.certificate.decode())
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    with servers.absent_cluster(tmp_path) as kubeconfig:
        options = ["--listen", f"127.0.0.1:{port}", "--tls-dir", tmp_path / "tls", "--kubeconfig", kubeconfig]
        command = [*servers.GPUSLICE, "webhook", *options]
        with servers.running(command, health_port=health_port, log=tmp_path / "log"):
            yield lambda: contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=trust))


def admit(connection: http.client.HTTPSConnection) -> bytes:
    """Has a pod admitted, and gives the certificate of the connection."""
    connection.request("POST", "/mutate", REVIEW)
    assert json.load(connection.getresponse())["response"]["allowed"]
    return connection.sock.getpeercert(binary_form=True)


@pytest.mark.long
def test_no_request_fails_during_many_renewals(tmp_path, connect):
    done = threading.Event()

    def served_now() -> bytes:
        with connect() as connection:
            return admit(connection)

    def client() -> set[bytes]:
        seen = set()
        while not done.is_set():
            seen.add(served_now())
        return seen

    with connect() as kept_open, concurrent.futures.ThreadPoolExecutor() as pool:
        first = admit(kept_open)
        good = {first}
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for damage in [*DAMAGE.values()] * 8:
                # The first of these is swapped away while connections are reading it.
                for pair in (fresh(), fresh()):
                    good.add(der(pair))
                    mounts.write(tmp_path / "tls", pair)
                assert served_now() == der(pair)
                mounts.write(tmp_path / "tls", damage(fresh()))
                assert served_now() == der(pair)
        finally:
            done.set()
        seen = set().union(*(client.result() for client in clients))
        assert admit(kept_open) == first
    assert len(seen) > 1
    assert seen <= good
